"""Limits on pictures. docs/images.md states each. All but those on time apply before decoding."""

MAX_FILE_BYTES = 32 * 2**20
MAX_PIXELS = 2**26  # a camera's 64 megapixels
MAX_SIDE = 65_535  # which is also JPEG's and GIF's own
MAX_REQUEST_PIXELS = 2**30
MAX_JPEG_SCANS = 1000  # each is a pass over the whole picture, and a camera writes up to ten

MAX_HEADER_CPU_S = 2.0
MAX_DECODE_CPU_S = 20.0

MAX_URL_CHARS = 8192
MAX_REDIRECTS = 5
FETCH_TIMEOUT_S = 15.0  # for all the URLs of one request

# These bound the memory that all requests take together.
MAX_PREPARING_BYTES = 512 * 2**20  # of the files that came in requests which are not admitted yet
MAX_READING_REQUESTS = 16  # that hold files from URLs or paths
SMALL_PIXELS, SMALL_SIDE = 2**24, 8192  # a larger picture is decoded one at a time
SMALL_DECODERS = 4
ROOM_TIMEOUT_S = 60.0
CACHE_BYTES = 256 * 2**20
