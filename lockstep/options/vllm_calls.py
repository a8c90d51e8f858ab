"""vLLM's arguments of `generate` and `chat` that Lockstep lacks."""

from collections.abc import Mapping
from typing import Any

from lockstep.protos.errors import InvalidRequestError

_REFUSED = {
    "prompt_adapter_request": "put the text in the prompt",
    "guided_options_request": "set structured_outputs in SamplingParams",
    "tokenization_kwargs": "pass token ids, or set truncate_prompt_tokens in SamplingParams",
    "multi_modal_data": 'put it in the prompt: {"prompt": ..., "multi_modal_data": ...}',
    "mm_processor_kwargs": "set it on the LLM",
    "trace_headers": "pass it to AsyncLLMEngine.generate",
    "data_parallel_rank": "the router picks the group",
    "concurrency_limit": "set max_num_seqs on the LLM",
    "chat_template_content_format": "leave it out: a message's parts are joined into one string",
}
_AS_IT_IS = [("chat_template_content_format", "string")]


def refuse_options(options: Mapping[str, Any]) -> None:
    """Let vLLM's other call arguments pass at their defaults, and refuse any that is set."""
    for name, value in options.items():
        if name not in _REFUSED:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value not in (None, "auto", {}) and (name, value) not in _AS_IT_IS:
            raise InvalidRequestError(f"{name} is not supported: {_REFUSED[name]}", name)
