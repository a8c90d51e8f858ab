"""Errors as gRPC statuses."""

from collections.abc import Mapping

from grpc import StatusCode

from lockstep.protos import errors

# In the trailers of every error that we raise, and empty where no field is at fault.
_FIELD_KEY = "lockstep-field-bin"
# In those of a tenant that is at one of its limits: whole seconds, as in HTTP.
_RETRY_KEY = "retry-after"
# In those of a request that does not fit in the context: the two numbers of a `ContextOverflow`.
_OVERFLOW_KEYS = ("lockstep-needed-tokens", "lockstep-context-tokens")
# Status text is percent-encoded into metadata, which clients cap at 8 KiB.
_MAX_DETAIL_BYTES = 2000
_MAX_FIELD_BYTES = 200

_CLASSES: dict[StatusCode, type[errors.LockstepError]] = {
    StatusCode.INVALID_ARGUMENT: errors.InvalidRequestError,
    StatusCode.UNAUTHENTICATED: errors.AuthenticationError,
    StatusCode.PERMISSION_DENIED: errors.PermissionDeniedError,
    StatusCode.NOT_FOUND: errors.UnknownModelError,
    StatusCode.ALREADY_EXISTS: errors.DuplicateRequestError,
    StatusCode.FAILED_PRECONDITION: errors.DeployError,
    StatusCode.RESOURCE_EXHAUSTED: errors.QueueFullError,
    StatusCode.UNAVAILABLE: errors.UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: errors.DeadlineError,
    StatusCode.INTERNAL: errors.GenerationError,
}


def encode_error(
    error: errors.LockstepError,
) -> tuple[StatusCode, str, tuple[tuple[str, str | bytes], ...]]:
    """The code, details and trailing metadata that end a call."""
    codes = (code for code, kind in _CLASSES.items() if isinstance(error, kind))
    details = _clipped(str(error), _MAX_DETAIL_BYTES).decode(errors="ignore")
    field = error.field if isinstance(error, errors.InvalidRequestError) else None
    trailers: dict[str, str | bytes] = {_FIELD_KEY: _clipped(field or "", _MAX_FIELD_BYTES)}
    if isinstance(error, errors.TenantLimitError):
        trailers[_RETRY_KEY] = str(error.retry_after_s)
    if isinstance(error, errors.InvalidRequestError) and error.overflow:
        trailers.update(zip(_OVERFLOW_KEYS, map(str, error.overflow), strict=True))
    return next(codes, StatusCode.INTERNAL), details, tuple(trailers.items())


def is_ours(trailers: Mapping[str, str | bytes]) -> bool:
    """Whether the server raised this error, rather than gRPC or a proxy."""
    return _FIELD_KEY in trailers


def decode_error(
    code: StatusCode, details: str, trailers: Mapping[str, str | bytes]
) -> errors.LockstepError:
    """The error that `encode_error` was given."""
    if code is StatusCode.INVALID_ARGUMENT:
        field = trailers.get(_FIELD_KEY)
        name = field.decode(errors="ignore") if isinstance(field, bytes) else None
        counts = [int(trailers[key]) for key in _OVERFLOW_KEYS if key in trailers]
        overflow = errors.ContextOverflow(*counts) if len(counts) == len(_OVERFLOW_KEYS) else None
        return errors.InvalidRequestError(details, name or None, overflow)
    if code is StatusCode.RESOURCE_EXHAUSTED and _RETRY_KEY in trailers:
        return errors.TenantLimitError(details, int(trailers[_RETRY_KEY]))
    if code in _CLASSES:
        return _CLASSES[code](details)
    return errors.UnavailableError(f"{code.name}: {details}")


def _clipped(text: str, limit: int) -> bytes:
    return text[:limit].encode(errors="backslashreplace")[:limit]
