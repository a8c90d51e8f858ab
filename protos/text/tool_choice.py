"""Reading `tool_choice` in OpenAI's shapes, for the request layer and the gRPC client alike."""

from collections.abc import Mapping
from typing import Any, Literal

from lockstep.protos.reading.checks import invalid

CHOICE_SHAPES = '"none", "auto", "required", a named function or allowed_tools'


def allowed_tools(choice: Mapping[str, Any]) -> tuple[Literal["auto", "required"], list[str]]:
    """The mode and the tools' names. The Responses API's flatter shape is taken too."""
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
            return "auto" if mode == "auto" else "required", list(map(_name, tools))
    raise invalid("tool_choice", 'needs allowed_tools: {"mode": "auto" or "required", "tools": []}')


def _name(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
        case {"custom": {"name": str(name)}} | {"type": "custom", "name": str(name)}:
            return name
    raise invalid("tool_choice", 'must list each tool as {"function": {"name": ...}}')
