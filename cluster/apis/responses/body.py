"""POST /v1/responses and /v1/responses/input_tokens."""

from collections.abc import Mapping
from functools import partial

import msgspec

from lockstep.cluster.apis.agents.chat import ChatBuilder
from lockstep.cluster.apis.agents.options import Options
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.core.unknown import known_in
from lockstep.cluster.apis.openai import routes
from lockstep.cluster.apis.openai.params import SAMPLING_FIELDS
from lockstep.cluster.apis.responses.items import gather_items, read_items
from lockstep.cluster.apis.responses.schema import Reasoning, ResponsesBody, TextConfig, TextFormat
from lockstep.cluster.apis.responses.store import OwnResponses
from lockstep.cluster.apis.responses.tools import Tools
from lockstep.cluster.apis.responses.writer import Asked, ResponseWriter
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.requests import ChatPrompt

ROUTE = routes.Route(
    known_in(ResponsesBody),
    SAMPLING_FIELDS,
    no_effect=(
        "access_programs",
        "client_metadata",
        "max_tool_calls",  # it counts only the calls to hosted tools
        "storage_routing",
        "stream_options",
    ),
    noted={
        "context_management": ([], "the model reads all that is sent"),
        "truncation": ("disabled", "a prompt that does not fit is refused"),
    },
    refused={
        "background": (False, "wait for the reply, or run a batch job"),
        "conversation": (None, "use previous_response_id"),
        "messages": (None, "send them as input"),
        "prompt": (None, "no prompt is stored; send instructions and input"),
    },
)
_PACKED_THOUGHTS, _LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"
_PLAIN_TEXT = TextFormat(type="text")


def parse(
    defaults: Mapping[str, float], document: JsonObject, store: OwnResponses | None = None
) -> ApiCall:
    """Check a body. `defaults` are the model's sampling options, and `store` is its sender's."""
    fields, notices, ignored = routes.sort_fields(document, ROUTE)
    options = Options(fields)
    body = convert(fields, ResponsesBody)
    reasoning, text = body.reasoning or Reasoning(), body.text or TextConfig()
    wanted, include = text.format or _PLAIN_TEXT, body.include or ()
    if (wanted.type == "json_schema") != (wanted.schema is not None):
        raise invalid("text.format.schema", 'goes with the type "json_schema", and only it')
    if wanted.type != "text":
        options.constrain("text.format", wanted.schema, bool(wanted.strict))
    options.set("max_tokens", "max_output_tokens", body.max_output_tokens)
    has_logprobs = body.top_logprobs or _LOGPROBS in include
    params = options.params(defaults, logprobs=body.top_logprobs if has_logprobs else None)

    chat = ChatBuilder()
    tools, items = Tools(chat, body.tools or [], ignored), gather_items(body, store)
    if body.instructions:
        chat.message("instructions", "system", [body.instructions])
    read_items(chat, tools, items)
    choice = tools.choice(body.tool_choice)
    effort = {"reasoning_effort": reasoning.effort} if reasoning.effort else {}
    prompt = ChatPrompt(
        chat.messages(),
        chat.tools or None,
        choice,
        body.parallel_tool_calls,
        chat_template_kwargs=effort | (body.chat_template_kwargs or {}) or None,
        split_reasoning=True,
    )

    keeper = store if body.store is not False else None
    repeated = {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": tools.repeated,
        "tool_choice": choice if isinstance(choice, str) else body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_output_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_logprobs": body.top_logprobs,
        "reasoning": {"effort": reasoning.effort, "summary": None},
        "text": {"format": _repeated_format(wanted)},
        "metadata": body.metadata or {},
    }
    asked = Asked(
        body.stream,
        repeated,
        tools.names,
        tools.has_search,
        packs_thoughts=_PACKED_THOUGHTS in include,
        top_logprobs=params.logprobs,
        store=keeper,
        items=msgspec.json.encode([item.fields for item in items]) if keeper else b"",
    )
    return ApiCall(
        body.request(prompt, params, clamp_max_tokens=True),
        body.stream,
        partial(ResponseWriter, asked),
        {**options.names, "messages": "input", "logprobs": "top_logprobs"},
        notices=[*notices, *_notices(body, store), *chat.notices],
        ignored=ignored,
        paths=chat.paths,
    )


def _repeated_format(wanted: TextFormat) -> JsonObject:
    if wanted.schema is None:
        return {"type": wanted.type}
    return msgspec.structs.asdict(wanted) | {"name": wanted.name or "response"}


def _notices(body: ResponsesBody, store: OwnResponses | None) -> list[str]:
    reasoning, text = body.reasoning or Reasoning(), body.text or TextConfig()
    unmet = {
        f"include has no effect but for {_PACKED_THOUGHTS} and {_LOGPROBS}": (
            set(body.include or ()).difference((_PACKED_THOUGHTS, _LOGPROBS))
        ),
        "store has no effect: no response is stored here": body.store and store is None,
        "reasoning.summary has no effect: the whole thought is in the item's content": (
            reasoning.summary or reasoning.generate_summary
        ),
        "reasoning.context has no effect: the chat template decides which thoughts it shows": (
            reasoning.context not in (None, "auto")
        ),
        "text.verbosity has no effect: ask for a length in the prompt": (
            text.verbosity not in (None, "medium")
        ),
    }
    return [notice for notice, applies in unmet.items() if applies]
