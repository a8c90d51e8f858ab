"""Response messages as deltas."""

from collections.abc import Iterable, Sequence

from lockstep.protos import inference_pb2 as pb
from lockstep.protos.text.outputs import Logprob, PositionLogprobs, RequestMetrics
from lockstep.protos.text.requests import (
    ChoiceDelta,
    PromptEcho,
    RequestDelta,
    ToolCallDelta,
    Usage,
)
from lockstep.protos.text.sampling import SamplingParams

_METRICS = tuple(pb.RequestMetrics.DESCRIPTOR.fields_by_name)
_USAGE = tuple(pb.Usage.DESCRIPTOR.fields_by_name)


def decode_delta(messages: Sequence[pb.GenerateResponse], params: SamplingParams) -> RequestDelta:
    """The delta that these messages carry, of which all but the last are `continued`.

    `params` tell an empty list of logprobs from none, which protobuf cannot.
    """
    last = messages[-1]
    choices: dict[int, ChoiceDelta] = {}
    for message in messages:
        for output in message.outputs:
            if (choice := choices.get(output.index)) is None:
                logprobs: list[PositionLogprobs] | None = None if params.logprobs is None else []
                choice = choices[output.index] = ChoiceDelta(output.index, logprobs=logprobs)
            _extend(choice, output)
    delta = RequestDelta(last.request_id, list(choices.values()))
    delta.system_fingerprint = last.system_fingerprint
    if parts := [message.prompt for message in messages if message.HasField("prompt")]:
        delta.prompt = _decode_echo(parts)
    if last.HasField("usage"):
        delta.usage = Usage(**{name: getattr(last.usage, name) for name in _USAGE})
    if last.HasField("metrics"):
        delta.metrics = RequestMetrics(**{name: getattr(last.metrics, name) for name in _METRICS})
    return delta


def _extend(choice: ChoiceDelta, output: pb.Output) -> None:
    choice.text += output.text
    choice.token_ids += output.token_ids[:]
    choice.reasoning += output.reasoning
    if output.logprobs:
        choice.logprobs = choice.logprobs or []
        choice.logprobs += _decode_logprobs(output.logprobs)
    if output.HasField("cumulative_logprob"):
        choice.cumulative_logprob = output.cumulative_logprob
    for call in output.tool_calls:
        call_id = call.id if call.HasField("id") else None
        name = call.name if call.HasField("name") else None
        piece = ToolCallDelta(call.index, call_id, name, call.arguments, call.custom, call.complete)
        choice.tool_calls.append(piece)
    if output.finish_reason:
        choice.finish_reason = output.finish_reason
        if which := output.WhichOneof("stop_reason"):
            choice.stop_reason = getattr(output, which)


def _decode_echo(parts: Sequence[pb.PromptEcho]) -> PromptEcho:
    positions = [entry or None for part in parts for entry in _decode_logprobs(part.logprobs)]
    return PromptEcho(
        text="".join(part.text for part in parts) if parts[0].HasField("text") else None,
        token_ids=[token_id for part in parts for token_id in part.token_ids],
        logprobs=positions or None,
        cached_tokens=parts[0].cached_tokens,
    )


def _decode_logprobs(positions: Iterable[pb.PositionLogprobs]) -> list[PositionLogprobs]:
    return [
        {
            token.token_id: Logprob(
                token.logprob,
                token.rank if token.HasField("rank") else None,
                token.decoded_token if token.HasField("decoded_token") else None,
                token.token_bytes if token.HasField("token_bytes") else None,
            )
            for token in position.tokens
        }
        for position in positions
    ]
