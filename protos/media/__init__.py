"""Pictures as callers give them, which the request layer and its gRPC client both read."""

# All the picture files of one request. It is also the most that a body or a message may hold.
MAX_REQUEST_BYTES = 64 * 2**20
MAX_PICTURES = 4096  # the highest that --limit-mm-per-prompt may be
