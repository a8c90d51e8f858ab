"""W3C trace context, as it travels in HTTP headers and gRPC metadata."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_NAMES = ("traceparent", "tracestate")
_CARRIABLE = re.compile(r"[ -~]{1,512}")


def trace_headers_in(headers: Mapping[str, Any] | Iterable[Any] | None) -> dict[str, str]:
    """The trace headers in a mapping or among (name, value) pairs, under lower-case names.

    One that is too long or is not printable ASCII is left out: tracing never fails a request.
    """
    found: dict[str, list[str]] = {}
    pairs: Iterable[Any] = headers.items() if isinstance(headers, Mapping) else headers or ()
    for name, value in pairs:
        if isinstance(name, str) and name.lower() in _NAMES and isinstance(value, str):
            found.setdefault(name.lower(), []).append(value)
    joined = {name: ",".join(values) for name, values in found.items()}
    return {name: value for name, value in joined.items() if _CARRIABLE.fullmatch(value)}
