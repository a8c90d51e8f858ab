"""A reply's own timings, under the keys of vLLM's `metrics`."""

import time

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import RequestDelta, Usage


class Timings:
    """The times of one reply, over all of its prompts and choices."""

    def __init__(self) -> None:
        self._ended: list[RequestMetrics] = []
        self._first_sent_s: float | None = None
        self._text_delay_s: float | None = None  # from a stream's first token to its first text

    def note(self, delta: RequestDelta) -> None:
        """Take a delta as it is streamed."""
        if self._text_delay_s is None:
            now_s = time.monotonic()
            if self._first_sent_s is None:
                self._first_sent_s = now_s
            if any(choice.text for choice in delta.choices):
                self._text_delay_s = now_s - self._first_sent_s
        self.end(delta.metrics)

    def end(self, metrics: RequestMetrics | None) -> None:
        """Take a prompt's times, which it has once it has ended."""
        if metrics is not None:
            self._ended.append(metrics)

    def figures(self, usage: Usage) -> JsonObject:
        """The figures of a reply that has ended. One that does not apply to it is None."""
        arrived = min(each.arrival_time for each in self._ended)
        scheduled = min(each.first_scheduled_time for each in self._ended)
        first = min(each.first_token_time for each in self._ended)
        last = max(each.last_token_time for each in self._ended)
        tokens, delay_s = usage.completion_tokens, self._text_delay_s
        first_ms, generation_ms = 1000 * (first - scheduled), 1000 * (last - first)
        text_ms = None if delay_s is None else first_ms + 1000 * delay_s
        return {
            "queue_time_ms": 1000 * (scheduled - arrived),
            "time_to_first_token_ms": first_ms,
            "time_to_first_content_token_ms": text_ms,
            "generation_time_ms": generation_ms,
            "mean_itl_ms": generation_ms / (tokens - 1) if tokens > 1 else None,
            "tokens_per_second": tokens / (last - scheduled) if last > scheduled else None,
        }
