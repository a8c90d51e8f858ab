"""Conversations on the wire. Inside, messages and tools have OpenAI's JSON shapes."""

from collections.abc import Mapping
from typing import Any

from lockstep.protos import inference_pb2 as pb
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.inference_codec.fields import build, dump_json, given
from lockstep.protos.reading.bounded_json import JsonGauge
from lockstep.protos.text.requests import ChatPrompt
from lockstep.protos.text.tool_choice import CHOICE_SHAPES, allowed_tools

MAX_CONVERSATION_ITEMS = 16_384  # messages, tool calls and tools together


def encode_conversation(chat: ChatPrompt) -> pb.Conversation:
    """Messages and tools go as JSON, which loses nothing that a template might read."""
    kwargs = chat.chat_template_kwargs
    return build(
        pb.Conversation,
        messages=[{"json": text} for text in _dump_each(chat.messages, "messages")],
        tools=[{"json": text} for text in _dump_each(chat.tools or (), "tools")],
        parallel_tool_calls=chat.parallel_tool_calls,
        chat_template=chat.chat_template,
        chat_template_kwargs_json=dump_json(kwargs, "chat_template_kwargs") if kwargs else None,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        parse_output=chat.parse_output,
        split_reasoning=chat.split_reasoning,
        **_encode_tool_choice(chat.tool_choice),
    )


def decode_conversation(message: pb.Conversation) -> ChatPrompt:
    """The request layer validates what the messages and tools hold."""
    _check_size(message)
    gauge = JsonGauge()
    fields = given(message)
    fields["messages"] = [_decode_message(turn, gauge) for turn in message.messages]
    fields["tools"] = [_decode_tool(tool, gauge) for tool in message.tools] or None
    if (name := fields.pop("tool_name", None)) is not None:
        fields["tool_choice"] = {"type": "function", "function": {"name": name}}
    if (allowed := fields.pop("allowed_tools", None)) is not None:
        given(allowed)
        names = [{"type": "function", "function": {"name": name}} for name in allowed.names]
        subset = {"mode": allowed.mode, "tools": names}
        fields["tool_choice"] = {"type": "allowed_tools", "allowed_tools": subset}
    if (text := fields.pop("chat_template_kwargs_json", None)) is not None:
        fields["chat_template_kwargs"] = gauge.load_object(text, "chat_template_kwargs")
    return ChatPrompt(**fields)


def _dump_each(items: object, field: str) -> list[str]:
    if not isinstance(items, list | tuple):
        raise InvalidRequestError(f"{field} must be a list, got {type(items).__name__}", field)
    return [dump_json(item, field) for item in items]


def _encode_tool_choice(choice: str | Mapping[str, Any] | None) -> dict[str, Any]:
    match choice:
        case None | str():
            return {"tool_choice": choice}
        case {"type": "function", "function": {"name": str(name)}}:
            return {"tool_name": name}
        case {"type": "custom", "custom": {"name": str(name)}}:
            return {"tool_name": name}
        case {"type": "allowed_tools"}:
            mode, names = allowed_tools(choice)
            return {"allowed_tools": {"mode": mode, "names": names}}
    raise InvalidRequestError(f"tool_choice must be {CHOICE_SHAPES}", "tool_choice")


def _check_size(message: pb.Conversation) -> None:
    items = len(message.messages) + len(message.tools) + len(message.allowed_tools.names)
    if items <= MAX_CONVERSATION_ITEMS:
        items += sum(len(turn.tool_calls) + turn.image_count for turn in message.messages)
    if items > MAX_CONVERSATION_ITEMS:
        problem = f"holds over {MAX_CONVERSATION_ITEMS} messages, tool calls and tools"
        raise InvalidRequestError(f"conversation {problem}", "messages")


def _decode_message(message: pb.ChatMessage, gauge: JsonGauge) -> dict[str, Any]:
    fields = given(message)
    if "json" in fields:
        return _load_whole(fields, "messages", gauge)
    if count := fields.pop("image_count", 0):
        texts = [{"type": "text", "text": message.content}] if message.content else []
        fields["content"] = [*[{"type": "image"}] * count, *texts]
    if message.tool_calls:
        fields["tool_calls"] = [_decode_call(call) for call in message.tool_calls]
    return fields


def _decode_call(call: pb.ToolCall) -> dict[str, Any]:
    given(call)
    if call.custom:
        custom = {"name": call.name, "input": call.arguments}
        return {"id": call.id, "type": "custom", "custom": custom}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _decode_tool(tool: pb.Tool, gauge: JsonGauge) -> dict[str, Any]:
    fields = given(tool)
    if "json" in fields:
        return _load_whole(fields, "tools", gauge)
    if (text := fields.pop("parameters_json", None)) is not None:
        fields["parameters"] = gauge.load_object(text, "tools")
    return {"type": "function", "function": fields}


def _load_whole(fields: dict[str, Any], name: str, gauge: JsonGauge) -> dict[str, Any]:
    if len(fields) > 1:
        raise InvalidRequestError(f"an entry of {name} with `json` may set no other field", name)
    return gauge.load_object(fields["json"], name)
