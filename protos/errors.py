"""Errors that reach users. The doors map each class to a gRPC code and an HTTP status."""

from typing import NamedTuple

# The router says this of a request that it blames, and a batch job knows such a row by it.
STOPPED_A_GROUP = "this request stopped a group that was running nothing else"
# Refusals have these words for limits that belong to a server, and so are in no fingerprint.
# `lockstep verify` knows such a row by them.
PAST_MAX_LOGPROBS = "(--max-logprobs)"
PAST_THE_CONTEXT = "(context_length_exceeded)"
PAST_ENTRIES = "entries; the limit is"
PAST_MAX_PICTURES = "(--limit-mm-per-prompt)"
SERVER_LIMITS = (PAST_MAX_LOGPROBS, PAST_THE_CONTEXT, PAST_ENTRIES, PAST_MAX_PICTURES)


class LockstepError(Exception):
    """Base of every error that Lockstep raises on purpose."""


class ConfigError(LockstepError, ValueError):
    """An argument, flag or config file cannot be used."""


class ModelError(LockstepError, ValueError):
    """A checkpoint is missing, broken or of an unsupported kind."""


class StartupError(LockstepError, RuntimeError):
    """The engine or the cluster could not start."""


class ContextOverflow(NamedTuple):
    """A request needs at least `tokens`, and a prompt and its reply must fit in `context`."""

    tokens: int
    context: int


class InvalidRequestError(LockstepError, ValueError):
    """A request is malformed or past a limit. `field` names the part at fault.

    `overflow` is set if the request does not fit in the model's context.
    """

    def __init__(
        self, message: str, field: str | None = None, overflow: ContextOverflow | None = None
    ) -> None:
        super().__init__(message)
        self.field = field
        self.overflow = overflow


class AuthenticationError(LockstepError):
    """The API key is missing or wrong."""


class PermissionDeniedError(LockstepError):
    """The key is known, but may not do this."""


class UnknownModelError(LockstepError):
    """The request names a model that is not served, or an adapter that is not there."""


class DuplicateRequestError(LockstepError, ValueError):
    """A request with this id is already in flight."""


class QueueFullError(LockstepError):
    """The queue is at its limit; the request may be sent again later."""


class TenantLimitError(QueueFullError):
    """The sender is at one of its own limits. `retry_after_s` says when to try again."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class UnavailableError(LockstepError):
    """No group is able to serve."""


class DeployError(LockstepError, RuntimeError):
    """A change to the served models was rolled back, or clashed with another."""


class DeadlineError(LockstepError, TimeoutError):
    """The request's deadline passed before it finished."""


class GenerationError(LockstepError, RuntimeError):
    """This request failed inside the engine. Other requests are unaffected."""


def duplicate_request(request_id: str) -> DuplicateRequestError:
    return DuplicateRequestError(f"a request with the id {request_id!r} is already in flight")
