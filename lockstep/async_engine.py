"""`AsyncLLMEngine`: one streamed request at a time per call, from any event loop."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any

from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.cluster.training.calls import AsyncTrainingCalls
from lockstep.inputs import PromptType, read_prompt
from lockstep.lora.request import LoRARequest, lora_path_of
from lockstep.options.args import EngineArgs
from lockstep.options.vllm_calls import refuse_options
from lockstep.protos.text.notices import warn_of
from lockstep.protos.text.outputs import RequestOutput
from lockstep.protos.text.requests import Request, RequestDelta, RequestStream
from lockstep.protos.text.sampling import RequestOutputKind, SamplingParams
from lockstep.protos.text.tracing import trace_headers_in
from lockstep.replies import to_output
from lockstep.runtime.service import Runtime


class AsyncLLMEngine(AsyncTrainingCalls):
    """Streams replies from a model in this process or on a cluster of its own."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._runtime = runtime = Runtime(engine_args)
        super().__init__(lambda command: runtime.call(runtime.train(command)))
        self._close = weakref.finalize(self, self._runtime.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLMEngine":
        """Load the model. This blocks until it can serve."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        trace_headers: Mapping[str, str] | None = None,
        **refused: Any,
    ) -> AsyncIterator[RequestOutput]:
        """Yield the reply as `sampling_params.output_kind` says. Leaving early aborts it."""
        refuse_options(refused)
        content, salt = read_prompt(prompt)
        params = self._runtime.take_seeds(1).apply(sampling_params, 0)
        request = Request(
            request_id,
            content,
            params,
            priority=priority,
            cache_salt=salt,
            lora_path=lora_path_of(lora_request),
            trace_headers=trace_headers_in(trace_headers),
        )
        stream = _HeldStream(self._runtime, request)
        reply = ReplyCollector()
        try:
            while reply.usage is None:
                delta = await self._runtime.call(stream.next())
                if reply.prompt is None:
                    warn_of(stream.notices)
                reply.add(delta)
                if params.output_kind is RequestOutputKind.DELTA:
                    yield to_output(reply, request_id, delta.choices)
                elif params.output_kind is RequestOutputKind.CUMULATIVE or reply.usage:
                    yield to_output(reply, request_id)
        finally:
            self._runtime.soon(stream.close)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End these requests; each one's last output has the finish reason "abort"."""
        ids = [request_id] if isinstance(request_id, str) else request_id
        await asyncio.gather(*(self._runtime.call(self._runtime.abort(i)) for i in ids))

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer. The first use blocks while it loads."""
        return self._runtime.tokenizer

    async def get_tokenizer(self) -> Any:
        """The same, loaded on another thread."""
        return await asyncio.to_thread(lambda: self.tokenizer)

    async def check_health(self) -> None:
        """Raise `UnavailableError` if the engine has stopped."""
        await asyncio.to_thread(self._runtime.check_health)

    def shutdown(self) -> None:
        """Free the model's memory, and stop its cluster if it has one."""
        self._close()

    close: Callable[["AsyncLLMEngine"], None] = shutdown

    def __enter__(self) -> "AsyncLLMEngine":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


class _HeldStream:
    """Holds the stream on the runtime's loop, so that a caller cancelled at any point frees it."""

    def __init__(self, runtime: Runtime, request: Request) -> None:
        self.notices: Sequence[str] = ()
        self._runtime = runtime
        self._request = request
        self._stream: RequestStream | None = None
        self._closed = False

    async def next(self) -> RequestDelta:
        if self._stream is None:
            self._stream = await self._runtime.start_when_there_is_room(self._request)
            self.notices = self._stream.notices
            if self._closed:  # `close` can overtake a task that has not begun
                self._stream.close()
        return await anext(self._stream)

    def close(self) -> None:
        self._closed = True
        if self._stream is not None:
            self._stream.close()
