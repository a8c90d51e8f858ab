"""Merging a stream's deltas into the whole reply."""

import dataclasses
import json
from collections.abc import AsyncIterable

from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import (
    ChoiceDelta,
    PromptEcho,
    RequestDelta,
    ToolCallDelta,
    Usage,
)


class ReplyCollector:
    """The reply so far. It never changes a delta, and its own choices grow in place."""

    def __init__(self) -> None:
        self.prompt: PromptEcho | None = None
        self.usage: Usage | None = None
        self.metrics: RequestMetrics | None = None
        self.fingerprint = ""
        self._choices: dict[int, ChoiceDelta] = {}

    @property
    def choices(self) -> list[ChoiceDelta]:
        """Each choice seen so far as one delta from its start, in index order."""
        return [self._choices[index] for index in sorted(self._choices)]

    def add(self, delta: RequestDelta) -> None:
        self.prompt = delta.prompt or self.prompt
        self.usage = delta.usage or self.usage
        self.metrics = delta.metrics or self.metrics
        self.fingerprint = delta.system_fingerprint
        for new in delta.choices:
            if new.index not in self._choices:
                self._choices[new.index] = ChoiceDelta(new.index)
            _merge(self._choices[new.index], new)


async def collected(deltas: AsyncIterable[RequestDelta]) -> ReplyCollector:
    """The finished reply. A request that fails raises its error."""
    reply = ReplyCollector()
    async for delta in deltas:
        reply.add(delta)
    return reply


def _merge(whole: ChoiceDelta, new: ChoiceDelta) -> None:
    whole.text += new.text
    whole.reasoning += new.reasoning
    whole.token_ids += new.token_ids
    if new.logprobs is not None:
        whole.logprobs = whole.logprobs or []
        whole.logprobs += new.logprobs
    if new.cumulative_logprob is not None:
        whole.cumulative_logprob = new.cumulative_logprob
    if new.finish_reason is not None:
        whole.finish_reason, whole.stop_reason = new.finish_reason, new.stop_reason
    for piece in new.tool_calls:
        if piece.index == len(whole.tool_calls):
            whole.tool_calls.append(dataclasses.replace(piece, arguments=""))
        whole.tool_calls[piece.index].arguments += piece.arguments
        whole.tool_calls[piece.index].complete |= piece.complete
    # A stream has already sent the start of a call that was cut short. A whole reply leaves it out.
    cut_short = new.finish_reason in ("length", "abort")
    if cut_short and whole.tool_calls and not _is_whole(whole.tool_calls[-1]):
        whole.tool_calls.pop()


def _is_whole(call: ToolCallDelta) -> bool:
    if call.custom:
        return call.complete
    try:
        json.loads(call.arguments, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
