"""Between the value types of `sequences` and the frames of `group.proto`, losing nothing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter
from typing import NamedTuple, TypeVar, cast

from lockstep.protos import errors
from lockstep.protos import group_pb2 as pb
from lockstep.protos.model import Adapter
from lockstep.protos.sequences import (
    Finish,
    GroupLoad,
    SequenceUpdate,
    StepReport,
    Submission,
    TokenLogprobs,
    TokenSampling,
)

FRAME_BYTES = 1 << 20
# Reports that a leader may send ahead of the router's reading. Past them it merges its steps, so
# a busy router gets fewer, fuller messages and no backlog builds up in the transport.
REPORT_WINDOW = 4

# Keys of the stream's metadata.
SECRET_KEY = "lockstep-secret"
INCARNATION_KEY = "lockstep-incarnation"
HEARTBEAT_KEY = "lockstep-heartbeat-s"

_T = TypeVar("_T")
_load_values = attrgetter(*(field.name for field in fields(GroupLoad)))


class Orders(NamedTuple):
    """What the router asks of a leader: first the aborts, then the submissions."""

    aborts: Sequence[int] = ()
    submissions: Sequence[Submission] = ()
    credit: int = 0


def split(data: bytes) -> Iterator[pb.Frame]:
    """The frames of one message. An empty message has one frame."""
    for start in range(0, len(data) or 1, FRAME_BYTES):
        end = start + FRAME_BYTES
        yield pb.Frame(data=data[start:end], more=end < len(data))


class Joiner:
    """Puts split messages together again."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def add(self, frame: pb.Frame) -> bytes | None:
        """The whole message, if this frame ends it."""
        self._pieces.append(frame.data)
        if frame.more:
            return None
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def encode_orders(orders: Orders) -> bytes:
    """Serialize orders. A prompt or options that neighbours share are written once."""
    message = pb.Orders(aborts=orders.aborts, credit=orders.credit)
    prompt_ids = sampling = None
    for submission in orders.submissions:
        shared = submission.prompt_ids == prompt_ids
        same_sampling = submission.sampling is sampling
        prompt_ids, sampling = submission.prompt_ids, submission.sampling
        message.submissions.add(
            sequence_id=submission.sequence_id,
            attempt=submission.attempt,
            prompt=None if shared else pb.TokenIds(ids=prompt_ids),
            output_ids=submission.output_ids,
            sampling=None if same_sampling else _encode_sampling(sampling),
            choice=submission.choice,
            family=submission.family,
            priority=submission.priority,
            cache_salt=_encode_text(submission.cache_salt),
            pinned_tokens=submission.pinned_tokens,
            adapter=_encode_adapter(submission.adapter) if submission.adapter else None,
        )
    return message.SerializeToString()


def decode_orders(data: bytes) -> Orders:
    """The inverse of `encode_orders`."""
    message = pb.Orders.FromString(data)
    submissions = []
    prompt_ids: tuple[int, ...] = ()
    for item in message.submissions:
        if item.HasField("prompt"):
            prompt_ids = tuple(item.prompt.ids)
        if item.HasField("sampling"):
            sampling = _decode_sampling(item.sampling)
        submissions.append(
            Submission(
                sequence_id=item.sequence_id,
                prompt_ids=prompt_ids,
                sampling=sampling,
                output_ids=tuple(item.output_ids),
                choice=item.choice,
                attempt=item.attempt,
                family=item.family if item.HasField("family") else None,
                priority=item.priority,
                cache_salt=_decode_text(item.cache_salt),
                pinned_tokens=item.pinned_tokens,
                adapter=_decode_adapter(item.adapter) if item.HasField("adapter") else None,
            )
        )
    return Orders(list(message.aborts), submissions, message.credit)


def encode_report(report: StepReport, stalled_s: float) -> bytes:
    """Serialize a report as columns, so that the cost per row is paid in C."""
    updates = report.updates
    counts = [len(update.token_ids) for update in updates]
    message = pb.Report(
        sequence_ids=[update.sequence_id for update in updates],
        attempts=[update.attempt for update in updates],
        cached_tokens=[update.cached_tokens for update in updates],
        queue_s=[update.queue_s for update in updates],
        scheduler_s=[update.scheduler_s for update in updates],
        forward_s=[update.forward_s for update in updates],
        execute_s=[update.execute_s for update in updates],
        token_ids=[token for update in updates for token in update.token_ids],
        token_counts=None if counts.count(1) == len(counts) else counts,
        load=_load_values(report.load),
        stalled_s=stalled_s,
    )
    for row, update in enumerate(updates):
        if update.finish or update.logprobs is not None or update.prompt_logprobs is not None:
            message.details.add(
                row=row,
                finish=update.finish,
                logprobs=_encode_logprobs(update.logprobs),
                prompt_logprobs=_encode_logprobs(update.prompt_logprobs),
                error=_encode_error(update.error),
            )
    return message.SerializeToString()


def decode_report(data: bytes) -> tuple[StepReport, float]:
    """The inverse of `encode_report`: the report, and how long the engine has been stalled."""
    message = pb.Report.FromString(data)
    # A slice copies a column in one call; iterating over it would make one call per row.
    tokens, counts = message.token_ids[:], message.token_counts[:]
    updates = tuple(
        map(
            SequenceUpdate,
            message.sequence_ids[:],
            message.attempts[:],
            _rows(tokens, counts) if counts else zip(tokens),
            *[repeat(None)] * 4,  # the details
            message.cached_tokens[:],
            message.queue_s[:],
            message.scheduler_s[:],
            message.forward_s[:],
            message.execute_s[:],
        )
    )
    for detail in message.details:
        update = updates[detail.row]
        update.finish = cast(Finish | None, detail.finish or None)
        if detail.HasField("logprobs"):
            update.logprobs = _decode_logprobs(detail.logprobs)
        if detail.HasField("prompt_logprobs"):
            update.prompt_logprobs = _decode_logprobs(detail.prompt_logprobs)
        if detail.HasField("error"):
            update.error = _decode_error(detail.error)
    return StepReport(updates, GroupLoad(*message.load)), message.stalled_s


def _rows(values: Iterable[_T], counts: Iterable[int]) -> list[tuple[_T, ...]]:
    flat = tuple(values)
    return [flat[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _encode_adapter(adapter: Adapter) -> pb.Adapter:
    location = _encode_text(adapter.location)
    return pb.Adapter(location=location, revision=adapter.revision, digest=adapter.digest)


def _decode_adapter(message: pb.Adapter) -> Adapter:
    revision = message.revision if message.HasField("revision") else None
    return Adapter(_decode_text(message.location), revision, message.digest)


def _encode_sampling(sampling: TokenSampling) -> pb.Sampling:
    allowed = sampling.allowed_token_ids
    return pb.Sampling(
        max_tokens=sampling.max_tokens,
        seed=sampling.seed,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        min_tokens=sampling.min_tokens,
        ignore_eos=sampling.ignore_eos,
        stop_token_ids=sampling.stop_token_ids,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        bias_ids=[token for token, _ in sampling.logit_bias],
        biases=[bias for _, bias in sampling.logit_bias],
        allowed=None if allowed is None else pb.TokenIds(ids=allowed),
        bad_words=[pb.TokenIds(ids=word) for word in sampling.bad_words],
        grammar=None if sampling.grammar is None else _encode_text(sampling.grammar),
    )


def _decode_sampling(message: pb.Sampling) -> TokenSampling:
    has = message.HasField
    return TokenSampling(
        max_tokens=message.max_tokens,
        seed=message.seed,
        temperature=message.temperature,
        top_k=message.top_k,
        top_p=message.top_p,
        min_p=message.min_p,
        presence_penalty=message.presence_penalty,
        frequency_penalty=message.frequency_penalty,
        repetition_penalty=message.repetition_penalty,
        min_tokens=message.min_tokens,
        ignore_eos=message.ignore_eos,
        stop_token_ids=tuple(message.stop_token_ids),
        logprobs=message.logprobs if has("logprobs") else None,
        prompt_logprobs=message.prompt_logprobs if has("prompt_logprobs") else None,
        logit_bias=tuple(zip(message.bias_ids, message.biases, strict=True)),
        allowed_token_ids=tuple(message.allowed.ids) if has("allowed") else None,
        bad_words=tuple(tuple(word.ids) for word in message.bad_words),
        grammar=_decode_text(message.grammar) if has("grammar") else None,
    )


def _encode_logprobs(positions: Sequence[TokenLogprobs] | None) -> pb.Logprobs | None:
    if positions is None:
        return None
    return pb.Logprobs(
        logprobs=[position.logprob for position in positions],
        ranks=[position.rank for position in positions],
        top_counts=[len(position.top_ids) for position in positions],
        top_ids=chain.from_iterable(position.top_ids for position in positions),
        top_logprobs=chain.from_iterable(position.top_logprobs for position in positions),
    )


def _decode_logprobs(message: pb.Logprobs) -> tuple[TokenLogprobs, ...]:
    counts = message.top_counts[:]
    top_ids = _rows(message.top_ids[:], counts)
    top_logprobs = _rows(message.top_logprobs[:], counts)
    return tuple(map(TokenLogprobs, message.logprobs[:], message.ranks[:], top_ids, top_logprobs))


def _encode_error(error: errors.LockstepError | None) -> pb.Error | None:
    if error is None:
        return None
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == errors.__name__)
    field = error.field if isinstance(error, errors.InvalidRequestError) else None
    return pb.Error(kind=kind.__name__, message=_encode_text(str(error)), field=field)


def _decode_error(message: pb.Error) -> errors.LockstepError:
    error: errors.LockstepError = getattr(errors, message.kind)(_decode_text(message.message))
    if isinstance(error, errors.InvalidRequestError) and message.HasField("field"):
        error.field = message.field
    return error


def _encode_text(text: str) -> bytes:
    # Users' strings may hold lone surrogates, which protobuf's `string` refuses.
    return text.encode("utf-8", "surrogatepass")


def _decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")
