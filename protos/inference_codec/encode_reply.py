"""Deltas as response messages. One that is large is cut into several.

The cuts keep each message well under gRPC's limit, and quick enough to build that other streams
do not notice. `ChatResponse` is `GenerateResponse` on the wire, so these serve both calls.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from lockstep.protos import inference_pb2 as pb
from lockstep.protos.text.outputs import PositionLogprobs
from lockstep.protos.text.requests import ChoiceDelta, PromptEcho, RequestDelta, ToolCallDelta

T = TypeVar("T")

# A message's weight counts characters, and these for each thing that is not one.
_MAX_WEIGHT = 2**18
_TOKEN_WEIGHT = 4
_LOGPROB_WEIGHT = 128
_TOOL_CALL_WEIGHT = 256


def encode_delta(delta: RequestDelta, echo_prompt: bool) -> Iterable[bytes]:
    """The serialized messages that carry `delta`."""
    echo = delta.prompt if echo_prompt else None
    weight = sum(map(_choice_weight, delta.choices))
    if echo is not None:
        weight += _weight(echo.text or "", echo.token_ids, echo.logprobs)
    if weight > _MAX_WEIGHT:
        return _encode_in_pieces(delta, echo)
    message = _closing_message(delta)
    for choice in delta.choices:
        _add_output(message, choice)
    if echo is not None:
        _set_echo(message, echo)
    return (message.SerializeToString(),)


def _encode_in_pieces(delta: RequestDelta, echo: PromptEcho | None) -> Iterator[bytes]:
    for part in _cut_echo(echo) if echo else ():
        message = pb.GenerateResponse(request_id=delta.request_id, continued=True)
        _set_echo(message, part)
        yield message.SerializeToString()
    for choice in delta.choices:
        for piece in _cut_choice(choice):
            message = pb.GenerateResponse(request_id=delta.request_id, continued=True)
            _add_output(message, piece)
            yield message.SerializeToString()
    yield _closing_message(delta).SerializeToString()


def _closing_message(delta: RequestDelta) -> pb.GenerateResponse:
    message = pb.GenerateResponse(
        request_id=delta.request_id, system_fingerprint=delta.system_fingerprint
    )
    if delta.usage is not None:
        message.usage.CopyFrom(pb.Usage(**dataclasses.asdict(delta.usage)))
    if delta.metrics is not None:
        message.metrics.CopyFrom(pb.RequestMetrics(**dataclasses.asdict(delta.metrics)))
    return message


def _add_output(message: pb.GenerateResponse, choice: ChoiceDelta) -> None:
    output = message.outputs.add(index=choice.index, text=choice.text, token_ids=choice.token_ids)
    if choice.cumulative_logprob is not None:
        output.cumulative_logprob = choice.cumulative_logprob
    if choice.logprobs:
        _add_logprobs(output.logprobs, choice.logprobs)
    if choice.reasoning:
        output.reasoning = choice.reasoning
    for call in choice.tool_calls:
        output.tool_calls.add(**dataclasses.asdict(call))
    if choice.finish_reason is not None:
        output.finish_reason = choice.finish_reason
        if isinstance(choice.stop_reason, str):
            output.stop_string = choice.stop_reason
        elif choice.stop_reason is not None:
            output.stop_token_id = choice.stop_reason


def _set_echo(message: pb.GenerateResponse, echo: PromptEcho) -> None:
    message.prompt.CopyFrom(
        pb.PromptEcho(text=echo.text, token_ids=echo.token_ids, cached_tokens=echo.cached_tokens)
    )
    _add_logprobs(message.prompt.logprobs, echo.logprobs or ())


def _add_logprobs(field: Any, positions: Iterable[PositionLogprobs | None]) -> None:
    for position in positions:
        add = field.add().tokens.add
        for token_id, entry in (position or {}).items():
            add(
                token_id=token_id,
                logprob=entry.logprob,
                rank=entry.rank,
                decoded_token=entry.decoded_token,
                token_bytes=entry.token_bytes,
            )


def _weight(
    text: str, token_ids: Sequence[int], logprobs: Sequence[PositionLogprobs | None] | None
) -> int:
    weight = len(text) + _TOKEN_WEIGHT * len(token_ids)
    if logprobs:
        weight += _LOGPROB_WEIGHT * sum(map(len, filter(None, logprobs)))
    return weight


def _choice_weight(choice: ChoiceDelta) -> int:
    weight = _weight(choice.text, choice.token_ids, choice.logprobs) + len(choice.reasoning)
    for call in choice.tool_calls:
        weight += _TOOL_CALL_WEIGHT + len(call.arguments)
    return weight


def _cut_echo(echo: PromptEcho) -> Iterator[PromptEcho]:
    for text in _cut_text(echo.text or ""):
        yield PromptEcho(text, (), None, echo.cached_tokens)
    for token_ids, logprobs in _cut_tokens(echo.token_ids, echo.logprobs):
        yield PromptEcho(echo.text and "", token_ids, logprobs, echo.cached_tokens)


def _cut_choice(choice: ChoiceDelta) -> Iterator[ChoiceDelta]:
    index = choice.index
    if _choice_weight(choice) <= _MAX_WEIGHT:
        yield choice
        return
    for token_ids, logprobs in _cut_tokens(choice.token_ids, choice.logprobs):
        yield ChoiceDelta(index, token_ids=token_ids, logprobs=logprobs)
    for text in _cut_text(choice.reasoning):
        yield ChoiceDelta(index, reasoning=text)
    for text in _cut_text(choice.text):
        yield ChoiceDelta(index, text=text)
    for call in choice.tool_calls:
        pieces = [dataclasses.replace(call, arguments="", complete=False)]
        for text in _cut_text(call.arguments):
            pieces.append(ToolCallDelta(call.index, arguments=text, custom=call.custom))
        pieces[-1].complete = call.complete
        yield from (ChoiceDelta(index, tool_calls=[piece]) for piece in pieces)
    yield dataclasses.replace(
        choice, text="", token_ids=[], logprobs=None, reasoning="", tool_calls=[]
    )


def _cut_text(text: str) -> Iterator[str]:
    return (text[start : start + _MAX_WEIGHT] for start in range(0, len(text), _MAX_WEIGHT))


def _cut_tokens(
    token_ids: Sequence[int], logprobs: list[T] | None
) -> Iterator[tuple[list[int], list[T] | None]]:
    """Tokens stay in the same message as their logprobs."""
    entries = max((len(p) for p in logprobs or () if isinstance(p, dict)), default=0)
    size = max(1, _MAX_WEIGHT // (_TOKEN_WEIGHT + _LOGPROB_WEIGHT * entries))
    for start in range(0, len(token_ids), size):
        cut = slice(start, start + size)
        yield list(token_ids[cut]), logprobs and logprobs[cut]
