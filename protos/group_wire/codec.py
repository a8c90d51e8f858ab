"""Between the value types of `sequences` and the frames of `group.proto`, losing nothing."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import cache
from io import BytesIO
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple, TypeVar, cast, get_args

from lockstep.protos import errors
from lockstep.protos.group_wire import group_pb2 as pb
from lockstep.protos.model import Adapter
from lockstep.protos.pictures import Picture, PictureSpan
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    Finish,
    GroupLoad,
    HeldPrefixes,
    SequenceUpdate,
    StepReport,
    Submission,
    Task,
    TokenLogprobs,
)

FRAME_BYTES = 1 << 20
_LENGTH_BYTES = 4
# Reports that a leader may send ahead of the router's reading. Past them it merges its steps, so
# a busy router gets fewer, fuller messages and no backlog builds up in the transport.
REPORT_WINDOW = 4

# Keys of the stream's metadata.
SECRET_KEY = "lockstep-secret"
INCARNATION_KEY = "lockstep-incarnation"
HEARTBEAT_KEY = "lockstep-heartbeat-s"

_T = TypeVar("_T")
# Each has the same name in group.proto, so one that is missing there fails the first submission.
_PLAIN_FIELDS = [f.name for f in fields(Submission) if f.name not in ("prompt", "task", "tenant")]
_TASKS: dict[str, type[Task]] = {kind.__name__: kind for kind in get_args(Task)}
_TASK_FIELDS = {name: [field.name for field in fields(kind)] for name, kind in _TASKS.items()}
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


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
    """Serialize orders. A prompt or a task that neighbours share is written once.

    The message's length comes first. After the message come the pixels of each distinct picture,
    since all that a failover sends again can be more than the 2 GiB that protobuf allows.
    """
    pixels: dict[bytes, bytes] = {}
    message = pb.Orders(aborts=orders.aborts, credit=orders.credit)
    prompt = task = None
    for submission in orders.submissions:
        message.submissions.add(
            prompt=None if submission.prompt is prompt else _encode_prompt(submission.prompt),
            task=None if submission.task is task else _encode_task(submission.task),
            **{name: getattr(submission, name) for name in _PLAIN_FIELDS},
        )
        prompt, task = submission.prompt, submission.task
        pixels |= {span.picture.digest: span.picture.pixels for span in prompt.pictures}
    head = message.SerializeToString()
    return b"".join([len(head).to_bytes(_LENGTH_BYTES), head, *pixels.values()])


def decode_orders(data: bytes) -> Orders:
    """The inverse of `encode_orders`."""
    stream = BytesIO(data)

    def read(count: int) -> bytes:
        if len(part := stream.read(count)) < count:
            raise ValueError("the orders are cut short")
        return part

    message = pb.Orders.FromString(read(int.from_bytes(read(_LENGTH_BYTES))))

    @cache
    def picture(height: int, width: int, digest: str) -> Picture:
        return Picture(height, width, read(3 * height * width), bytes.fromhex(digest))

    submissions = []
    for item in message.submissions:
        if item.HasField("prompt"):
            prompt = _decode_prompt(item.prompt, picture)
        if item.task:
            task = _decode_task(item.task)
        plain = {name: getattr(item, name) for name in _PLAIN_FIELDS}
        plain["output_ids"] = tuple(item.output_ids)
        plain["replayed_ids"] = tuple(item.replayed_ids)
        plain["family"] = item.family if item.HasField("family") else None
        submissions.append(Submission(prompt=prompt, task=task, **plain))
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
        load=report.load,
        stalled_s=stalled_s,
        prefixes=_encode_prefixes(report.prefixes) if report.prefixes else None,
    )
    for row, update in enumerate(updates):
        has_logprobs = update.logprobs is not None or update.prompt_logprobs is not None
        if update.finish or has_logprobs or update.marks or update.pooled:
            message.details.add(
                row=row,
                finish=update.finish,
                logprobs=_encode_logprobs(update.logprobs),
                prompt_logprobs=_encode_logprobs(update.prompt_logprobs),
                error=_encode_error(update.error),
                marks=update.marks,
                pooled=update.pooled,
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
        update.marks = tuple(detail.marks)
        if detail.HasField("pooled"):
            update.pooled = detail.pooled
        if detail.error:
            update.error = _decode_error(detail.error)
    prefixes = _decode_prefixes(message.prefixes) if message.HasField("prefixes") else None
    return StepReport(updates, GroupLoad(*message.load[:]), prefixes), message.stalled_s


def _encode_prefixes(prefixes: HeldPrefixes) -> pb.HeldPrefixes:
    changes = prefixes.changes.items()
    return pb.HeldPrefixes(
        address=prefixes.address,
        gained=[key for key, is_held in changes if is_held],
        lost=[key for key, is_held in changes if not is_held],
    )


def _decode_prefixes(message: pb.HeldPrefixes) -> HeldPrefixes:
    gained, lost = dict.fromkeys(message.gained[:], True), dict.fromkeys(message.lost[:], False)
    return HeldPrefixes(message.address, gained | lost)


def _rows(values: Iterable[_T], counts: Iterable[int]) -> list[tuple[_T, ...]]:
    flat = tuple(values)
    return [flat[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _encode_prompt(prompt: TokenPrompt) -> pb.Prompt:
    scope = (prompt.fingerprint, prompt.cache_salt, prompt.adapter and vars(prompt.adapter))
    spans = [
        (x.start, x.length, x.picture.height, x.picture.width, x.picture.digest.hex())
        for x in prompt.pictures
    ]
    return pb.Prompt(ids=prompt.ids, scope=_encode_json([*scope, *spans]))


def _decode_prompt(message: pb.Prompt, picture: Callable[..., Picture]) -> TokenPrompt:
    version, salt, adapter, *listed = json.loads(message.scope)
    spans = tuple(PictureSpan(start, length, picture(*rest)) for start, length, *rest in listed)
    return TokenPrompt(tuple(message.ids), version, salt, adapter and Adapter(**adapter), spans)


def _encode_task(task: Task) -> bytes:
    name = type(task).__name__
    return _encode_json([name, *[getattr(task, field) for field in _TASK_FIELDS[name]]])


def _decode_task(data: bytes) -> Task:
    name, *values = json.loads(data)
    return _TASKS[name](**dict(zip(_TASK_FIELDS[name], map(_with_tuples, values), strict=True)))


def _with_tuples(value: Any) -> Any:
    """JSON has only lists, and a task holds only tuples, so that it can be hashed."""
    if type(value) is not list:
        return value
    return tuple(map(_with_tuples, value) if value and type(value[0]) is list else value)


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


def _encode_error(error: errors.LockstepError | None) -> bytes | None:
    if error is None:
        return None
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == errors.__name__)
    field = [error.field] if isinstance(error, errors.InvalidRequestError) else []
    return _encode_json([kind.__name__, str(error), *field])


def _decode_error(data: bytes) -> errors.LockstepError:
    kind, *arguments = json.loads(data)
    return cast(errors.LockstepError, getattr(errors, kind)(*arguments))


def _encode_json(value: object) -> bytes:
    # Users' strings may hold lone surrogates. `json.loads` takes them back as they were.
    return _to_json(value).encode("utf-8", "surrogatepass")
