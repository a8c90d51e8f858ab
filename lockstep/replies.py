"""Turns a request's deltas into the outputs that the Python API returns."""

from collections.abc import Iterable

from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos.text.outputs import CompletionOutput, RequestOutput, ToolCall
from lockstep.protos.text.requests import ChoiceDelta


def to_output(
    reply: ReplyCollector, request_id: str, choices: Iterable[ChoiceDelta] | None = None
) -> RequestOutput:
    """A snapshot of the reply so far, or of only these `choices` of it."""
    prompt = reply.prompt
    return RequestOutput(
        request_id=request_id,
        prompt=prompt.text if prompt else None,
        prompt_token_ids=list(prompt.token_ids) if prompt else [],
        prompt_logprobs=prompt.logprobs if prompt else None,
        outputs=[_completion(c) for c in (reply.choices if choices is None else choices)],
        finished=reply.usage is not None,
        metrics=reply.metrics,
        num_cached_tokens=prompt.cached_tokens if prompt else 0,
        system_fingerprint=reply.fingerprint or None,
    )


def _completion(choice: ChoiceDelta) -> CompletionOutput:
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=list(choice.token_ids),
        cumulative_logprob=choice.cumulative_logprob,
        logprobs=None if choice.logprobs is None else list(choice.logprobs),
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        reasoning=choice.reasoning or None,
        tool_calls=[
            ToolCall(call.id or "", call.name or "", call.arguments, call.custom)
            for call in choice.tool_calls
        ],
    )
