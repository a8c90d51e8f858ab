"""Reads a message's tools, and the changes to them in mid-conversation, into a chat."""

from lockstep.cluster.apis.agents.chat import TOOLS_ADDED, ChatBuilder, as_text, convert_tool
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.core.unknown import Ignored, known_in
from lockstep.cluster.apis.messages.schema import Tool, ToolChange, ToolChoice
from lockstep.cluster.requests.bounds.limits import MAX_TOOLS
from lockstep.protos.reading.checks import check_length, invalid

_FIELDS = known_in(Tool)


class Tools:
    """The tools of one request."""

    def __init__(self, chat: ChatBuilder, tools: list[JsonObject], ignored: Ignored) -> None:
        self._chat = chat
        self._ignored = ignored
        self._names: set[str] = set()
        self._left_out: list[object] = []  # by name
        check_length("tools", tools, MAX_TOOLS)
        # No hosted search runs here, so the tools that it would find are listed from the start.
        self._defers = not any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        for index, given in enumerate(tools):
            self._read(f"tools[{index}]", given, is_added=False)

    def change(self, path: str, kind: str, block: JsonObject) -> str:
        """What the model is told of a `tool_addition` or a `tool_removal`."""
        tool = convert(block, ToolChange, path).tool
        name = tool.name if tool.type == "tool_reference" else None
        if tool.definition is not None:
            name = self._read(f"{path}.tool.definition", tool.definition, is_added=True)
        elif name is None:
            self._chat.leave_out(tool.type)
        if name is None:
            return ""
        if kind == "tool_removal":
            return f"The tool {name} can no longer be called."
        return f"{TOOLS_ADDED}\n{self._chat.definition(name)}"

    def choice(self, given: ToolChoice) -> str | JsonObject:
        """`tool_choice` as a chat has it."""
        if given.type in ("auto", "none"):
            return given.type
        if given.type == "tool" and given.name is None:
            raise invalid("tool_choice.name", "is required")
        none_is_left = bool(self._left_out) and not self._names
        if none_is_left or (given.type == "tool" and given.name in self._left_out):
            self._chat.leave_out_choice()
            return "auto"
        if given.type == "any":
            return "required"
        return {"type": "function", "function": {"name": given.name}}

    def _read(self, path: str, given: JsonObject, is_added: bool) -> str | None:
        """Offer a tool, and return its name unless it is left out."""
        if isinstance(kind := given.get("type"), str) and kind not in ("custom", "function"):
            self._chat.leave_out_tool(kind)
            self._left_out.append(given.get("name"))
            return None
        tool = convert_tool(path, given, Tool, _FIELDS, self._ignored)
        if is_added and tool.name in self._names:
            return tool.name
        description = tool.description
        if tool.input_examples:
            examples = as_text(f"{path}.input_examples", tool.input_examples)
            description = f"{description or ''}\n\nExamples of input: {examples}".lstrip()
        fields = {"name": tool.name, "description": description, "parameters": tool.input_schema}
        listed = not is_added and not (tool.defer_loading and self._defers)
        self._chat.tool(path, "function", {**fields, "strict": tool.strict or None}, listed)
        self._names.add(tool.name)
        return tool.name
