"""Errors in OpenAI's shape."""

import logging

import msgspec
from aiohttp import web

from lockstep.protos import errors

logger = logging.getLogger(__name__)

_MAX_MESSAGE_CHARS = 2000
_MAX_FIELD_CHARS = 200


class HttpError(errors.LockstepError):
    """A refusal that only HTTP has a status for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_STATUSES: dict[type[errors.LockstepError], int] = {
    errors.InvalidRequestError: 400,
    errors.ConfigError: 400,
    errors.AuthenticationError: 401,
    errors.UnknownModelError: 404,
    errors.DuplicateRequestError: 409,
    errors.QueueFullError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    429: "rate_limit_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def error_response(error: Exception) -> web.Response:
    """The whole reply to a request that failed before its reply began."""
    status, body = describe(error)
    headers = _HEADERS.get(status)
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)


def describe(error: Exception) -> tuple[int, bytes]:
    """An error's status and JSON. One that we did not raise on purpose is logged, not shown."""
    if not isinstance(error, errors.LockstepError):
        logger.error("An HTTP request failed", exc_info=error)
        error = errors.LockstepError("internal error; the server's log has the cause")
    status = _status(error)
    field = error.field if isinstance(error, errors.InvalidRequestError) else None
    details = {
        "message": _clipped(str(error), _MAX_MESSAGE_CHARS),
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": field and _clipped(field, _MAX_FIELD_CHARS),
        "code": status,  # as in vLLM, so that an error in mid-stream has its status too
    }
    return status, msgspec.json.encode({"error": details})


def _status(error: errors.LockstepError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def _clipped(text: str, limit: int) -> str:
    return text[:limit].encode(errors="backslashreplace").decode()
