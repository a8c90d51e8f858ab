"""What a client is told of an error. Each API puts this in a shape of its own."""

import logging
from typing import NamedTuple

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
    errors.PermissionDeniedError: 403,
    errors.UnknownModelError: 404,
    errors.DuplicateRequestError: 409,
    errors.DeployError: 409,
    errors.QueueFullError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}


class Failure(NamedTuple):
    """An error, in words that are safe to send."""

    status: int  # as in HTTP
    message: str
    field: str | None = None  # the part of the body at fault
    overflow: errors.ContextOverflow | None = None


def describe(error: Exception) -> Failure:
    """An error that we did not raise on purpose is logged, and its cause is not shown."""
    if not isinstance(error, errors.LockstepError):
        logger.error("An HTTP request failed", exc_info=error)
        error = errors.LockstepError("internal error; the server's log has the cause")
    status, message = _status(error), _clipped(str(error), _MAX_MESSAGE_CHARS)
    if not isinstance(error, errors.InvalidRequestError):
        return Failure(status, message)
    field = error.field and _clipped(error.field, _MAX_FIELD_CHARS)
    return Failure(status, message, field, error.overflow)


def _status(error: errors.LockstepError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def _clipped(text: str, limit: int) -> str:
    return text[:limit].encode(errors="backslashreplace").decode()
