"""`LLM`: many prompts in, their replies out, under vLLM's names."""

import asyncio
import contextlib
import itertools
import os
import uuid
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any

from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.cluster.training.calls import TrainingCalls
from lockstep.inputs import PromptType, as_list, per_prompt, read_prompt
from lockstep.lora.request import LoRARequest, lora_path_of
from lockstep.options.args import EngineArgs
from lockstep.options.vllm_calls import refuse_options
from lockstep.pooling import Batch, EachPooling, batches_of, pairs_of
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import reworded
from lockstep.protos.text.notices import warn_of
from lockstep.protos.text.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from lockstep.protos.text.pooling import PoolingInfo, PoolingTask
from lockstep.protos.text.requests import ChatPrompt, Request
from lockstep.protos.text.sampling import BeamSearchParams, SamplingParams, beam_sampling
from lockstep.replies import to_output
from lockstep.runtime.progress import ProgressBar
from lockstep.runtime.service import Runtime

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM(TrainingCalls):
    """A model in this process or, with several ranks or replicas, on a cluster of its own.

    Takes the options of `EngineArgs`. Calls from many threads share each step's batch.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        # As in vLLM, the progress bar stands in for the throughput log.
        self._start(EngineArgs(model, **{"disable_log_stats": True, **options}))

    def _start(self, args: EngineArgs) -> None:
        self._runtime = runtime = Runtime(args, streams=False)
        super().__init__(lambda command: runtime.run(runtime.train(command)))
        self._request_ids = itertools.count()
        self._close = weakref.finalize(self, self._runtime.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        """The same, with the options in one object."""
        llm = cls.__new__(cls)
        llm._start(engine_args)
        return llm

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        **refused: Any,
    ) -> list[RequestOutput]:
        """Answer each prompt, in order. An error, or Ctrl-C, aborts the rest of this call only."""
        refuse_options(refused)
        if (prompts is None) == (prompt_token_ids is None):
            raise InvalidRequestError("give either prompts or prompt_token_ids", "prompts")
        batch = as_list(prompts if prompt_token_ids is None else prompt_token_ids)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = per_prompt("sampling_params", sampling_params, len(batch))
        priorities = per_prompt("priority", 0 if priority is None else priority, len(batch))
        adapters = per_prompt("lora_request", lora_request, len(batch))
        seeds = self._runtime.take_seeds(len(batch))
        call_id = uuid.uuid4().hex

        def request(index: int) -> Request:
            prompt, salt = read_prompt(batch[index])
            params = seeds.apply(all_params[index], index)
            request_id = str(next(self._request_ids))
            return Request(
                request_id,
                prompt,
                params,
                priority=priorities[index],
                cache_salt=salt,
                lora_path=lora_path_of(adapters[index]),
                call_id=call_id,
            )

        with ProgressBar(len(batch), use_tqdm) as progress:
            work = _answer_all(self._runtime, request, len(batch), progress)
            outputs, notices = self._runtime.run(work)
        warn_of(notices)
        return outputs

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        parse_output: bool = False,
        **refused: Any,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list.

        Tool calls and reasoning stay in the reply's text, unless `parse_output` moves them to its
        `tool_calls` and `reasoning`.
        """
        refuse_options(refused)
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        conversations: Sequence[Any] = messages if isinstance(first, list | tuple) else [messages]
        prompts = [
            ChatPrompt(
                conversation,
                tools=tools,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                parse_output=parse_output,
                split_reasoning=parse_output,
            )
            for conversation in conversations
        ]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
        )

    def beam_search(
        self,
        prompts: PromptType | Iterable[PromptType],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
        **options: Any,
    ) -> list[BeamSearchOutput]:
        """The most likely continuations of each prompt."""
        outputs = self.generate(
            prompts, beam_sampling(params), use_tqdm=use_tqdm, lora_request=lora_request, **options
        )
        return [self._beams(output) for output in outputs]

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: EachPooling = None,
        use_tqdm: bool | Callable[..., Any] = True,
        **options: Any,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each prompt, in order. `options` are fields of `PoolingParams` too."""
        return self._pool("embed", prompts, pooling_params, use_tqdm, options)

    def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: EachPooling = None,
        use_tqdm: bool | Callable[..., Any] = True,
        **options: Any,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """A value for each label of each prompt. The arguments are those of `embed`."""
        return self._pool("classify", prompts, pooling_params, use_tqdm, options)

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        pooling_params: EachPooling = None,
        use_tqdm: bool | Callable[..., Any] = True,
        **options: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document fits the one query, or its own. An embedder gives the cosine."""
        return self._pool("score", pairs_of(queries, documents), pooling_params, use_tqdm, options)

    @property
    def pooling_info(self) -> PoolingInfo | None:
        """The tasks, width and labels of a model that pools. None if it generates."""
        return self._runtime.model_info.pooling

    def get_tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._runtime.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams.from_optional(**self._runtime.model_info.default_sampling)

    def close(self) -> None:
        """Free the model's memory, and stop its cluster if it has one."""
        self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(
        self,
        task: PoolingTask,
        prompts: Any,
        params: EachPooling,
        use_tqdm: bool | Callable[..., Any],
        options: dict[str, Any],
    ) -> list[PoolingRequestOutput[Any]]:
        batches = batches_of(task, prompts, params, **options)
        count = sum(len(batch.request.inputs) for batch in batches)
        # A bar would take a good part of a lone query's time, and show nothing but its end.
        with ProgressBar(count, len(batches) > 1 and use_tqdm) as progress:
            outputs, notices = self._runtime.run(_pool_all(self._runtime, batches, progress))
        warn_of(notices)
        return outputs

    def _beams(self, output: RequestOutput) -> BeamSearchOutput:
        prompt = output.prompt
        if prompt is None:
            prompt = self._runtime.run(self._runtime.service.detokenize(output.prompt_token_ids))
        return BeamSearchOutput(
            [
                BeamSearchSequence(
                    tokens=output.prompt_token_ids + beam.token_ids,
                    text=prompt + beam.text,
                    logprobs=beam.logprobs or [],
                    cum_logprob=beam.cumulative_logprob or 0.0,
                    finish_reason=beam.finish_reason,
                    stop_reason=beam.stop_reason,
                )
                for beam in output.outputs
            ]
        )


async def _answer_all(
    runtime: Runtime, request: Callable[[int], Request], count: int, progress: ProgressBar
) -> tuple[list[RequestOutput], list[str]]:
    """The replies, and each of their notices once.

    A bounded window of requests is in flight, so that any number of prompts can wait.
    """
    outputs: dict[int, RequestOutput] = {}
    notices: set[str] = set()
    indices = iter(range(count))

    async def work() -> None:
        for index in indices:
            try:
                outputs[index] = await _answer(runtime, request(index), notices)
            except InvalidRequestError as error:
                where = f"prompt {index}: " if count > 1 else ""
                raise reworded(error, f"{where}{error}", error.field) from None
            progress.add(outputs[index])

    await _together(work, min(count, runtime.window))
    return [outputs[index] for index in range(count)], sorted(notices)


async def _pool_all(
    runtime: Runtime, batches: Sequence[Batch], progress: ProgressBar
) -> tuple[list[PoolingRequestOutput[Any]], list[str]]:
    """A bounded window of inputs is in flight, so the next are tokenized while these run."""
    outputs: dict[int, list[PoolingRequestOutput[Any]]] = {}
    notices: set[str] = set()
    left = iter(batches)

    async def work() -> None:
        for batch in left:
            with batch.blaming():
                reply = await runtime.pool_when_there_is_room(batch.request)
            outputs[batch.first] = batch.outputs(reply)
            notices.update(reply.notices)
            progress.advance(len(reply.values), reply.prompt_tokens)

    if len(batches) <= 1:
        await work()
    else:
        count = sum(len(batch.request.inputs) for batch in batches)
        await _together(work, min(len(batches), max(2, runtime.window * len(batches) // count)))
    return [output for batch in batches for output in outputs[batch.first]], sorted(notices)


async def _together(work: Callable[[], Coroutine[Any, Any, None]], count: int) -> None:
    """Run so many copies of `work`. An error in one cancels the others."""
    workers = [asyncio.create_task(work()) for _ in range(count)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


async def _answer(runtime: Runtime, request: Request, notices: set[str]) -> RequestOutput:
    reply = ReplyCollector()
    with contextlib.closing(await runtime.start_when_there_is_room(request)) as stream:
        notices.update(stream.notices)
        async for delta in stream:
            reply.add(delta)
    return to_output(reply, request.request_id)
