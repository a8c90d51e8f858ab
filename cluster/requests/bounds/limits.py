"""Limits on a request's size. Those on sampling options are in `protos/text/sampling.py`."""

MAX_REQUEST_ID_CHARS = 256
MAX_CACHE_SALT_CHARS = 1024
MAX_TIMEOUT_S = 1e9

MAX_PROMPT_CHARS = 4 * 1024 * 1024  # also the most ids in a token prompt
MAX_MESSAGES = 8192
MAX_ROLE_CHARS = 128
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARS = 128
MAX_FORCED_CALLS = 16  # in one reply under tool_choice="required"

MAX_LOGPROBS = 2**22  # entries in one reply, each of which the router holds as an object

MAX_JSON_VALUES = 262_144  # in a schema, all messages, all tools or the template's arguments
MAX_GRAMMAR_CHARS = 262_144  # of a schema, a regex, a grammar or all choices together
MAX_GRAMMAR_CPU_S = 5.0  # to compile one

MAX_POOLED_INPUTS = 10_000  # in one request
MAX_POOLED_CHARS = 32 * 1024 * 1024  # in all of them
MAX_POOLED_VALUES = 2**24  # in all of their vectors
MAX_INSTRUCTION_CHARS = 65_536
MAX_TIKTOKEN_CHARS = 131_072  # in an input that comes as tiktoken's ids; also the most such ids
