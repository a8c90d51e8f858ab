"""Reads a response's tools and `tool_choice` into a chat's, which has no namespaces."""

from typing import TypeVar

import msgspec

from lockstep.cluster.apis.agents.chat import ChatBuilder, Typed, convert_tool
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.core.unknown import Ignored, Known, known_in
from lockstep.cluster.apis.responses import schema
from lockstep.cluster.requests.bounds.limits import MAX_TOOLS
from lockstep.protos.reading.checks import check_length, invalid

T = TypeVar("T", bound=schema.Tool)

SEARCH = "tool_search"  # the type of that tool, and its name for the model

_FIELDS: dict[type, Known] = {
    kind: known_in(kind) for kind in (schema.FunctionTool, schema.CustomTool, schema.Namespace)
}
_CALLABLE = ("function", "custom")


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool. "functions" is the namespace of a tool that has none."""
    return name if namespace in (None, "", "functions") else f"{namespace}.{name}"


def is_client_search(fields: JsonObject) -> bool:
    """Whether a tool or an item is of a search for tools that the client runs, as Codex does."""
    return str(fields.get("type")).startswith(SEARCH) and fields.get("execution") == "client"


class Tools:
    """The tools of one request."""

    def __init__(self, chat: ChatBuilder, tools: list[JsonObject], ignored: Ignored) -> None:
        self.names: dict[str, JsonObject] = {}  # by flat name, the `name` and any `namespace`
        # Without this search, nothing would find the deferred tools, so they are listed.
        self.has_search = False
        self._chat = chat
        self._ignored = ignored
        self._kinds: dict[str, str] = {}
        self._any_left_out = False
        self.repeated = self._read_all("tools", tools, True)  # as a response has them

    def add(self, path: str, tools: list[JsonObject], listed: bool) -> list[str]:
        """Offer the tools of an item, and return their flat names."""
        return [
            flat_name(tool["name"], inner["name"]) if "tools" in tool else tool.get("name", SEARCH)
            for tool in self._read_all(path, tools, listed)
            for inner in tool.get("tools", [tool])
        ]

    def choice(self, given: str | JsonObject) -> str | JsonObject:
        """`tool_choice` as a chat has it."""
        if isinstance(given, str):
            is_unmet = given == "required" and self._any_left_out and not self.names
            return self._unmet_choice() if is_unmet else given
        if convert(given, Typed, "tool_choice").type != "allowed_tools":
            return next(iter(self._named("tool_choice", given)), None) or self._unmet_choice()
        allowed = convert(given, schema.AllowedTools, "tool_choice")
        check_length("tool_choice.tools", allowed.tools, MAX_TOOLS)
        paths = (f"tool_choice.tools[{index}]" for index in range(len(allowed.tools)))
        tools = [
            tool for pair in zip(paths, allowed.tools, strict=True) for tool in self._named(*pair)
        ]
        if allowed.tools and not tools:
            self._unmet_choice()
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}

    def _unmet_choice(self) -> str:
        self._chat.leave_out_choice()
        return "auto"

    def _named(self, path: str, given: JsonObject) -> list[JsonObject]:
        """The tools that one entry of a choice stands for: none if it is a hosted one."""
        kind = convert(given, Typed, path).type
        if kind == SEARCH and self.has_search and path != "tool_choice":
            return [{"type": "function", "function": {"name": SEARCH}}]
        if kind not in (*_CALLABLE, "namespace"):
            return []
        named = convert(given, schema.NamedChoice, path)
        if kind == "namespace" and path != "tool_choice":
            names = [flat for flat, own in self.names.items() if own.get("namespace") == named.name]
        else:
            names = [flat_name(named.namespace, named.name)]
        if not names or names[0] not in self.names:
            raise invalid(f"{path}.name", f"is {named.name!r:.200}, which is not among the tools")
        return [{"type": self._kinds[name], self._kinds[name]: {"name": name}} for name in names]

    def _read_all(self, path: str, tools: list[JsonObject], listed: bool) -> list[JsonObject]:
        check_length(path, tools, MAX_TOOLS)
        self.has_search |= any(map(is_client_search, tools))
        offered = []
        for index, given in enumerate(tools):
            place = f"{path}[{index}]"
            kind = convert(given, Typed, place).type
            if kind == "namespace":
                offered.append(self._read_namespace(place, given, listed))
            elif kind in _CALLABLE:
                offered.append(self._read_tool(place, given, listed))
            elif kind == SEARCH and is_client_search(given):
                fields = msgspec.structs.asdict(convert(given, schema.SearchTool, place))
                self._read_tool(place, {"type": "function", "name": SEARCH, **fields}, listed)
                offered.append({"type": SEARCH, "execution": "client", **fields})
            else:
                self._chat.leave_out_tool(kind)
                self._any_left_out = True
        return offered

    def _read_namespace(self, path: str, given: JsonObject, listed: bool) -> JsonObject:
        namespace = self._convert(path, given, schema.Namespace)
        check_length(f"{path}.tools", namespace.tools, MAX_TOOLS)
        listed = listed and not (namespace.defer_loading and self.has_search)
        # The namespace's description is given once, at the start of its first tool's.
        tools, preface = [], namespace.description
        for index, tool in enumerate(namespace.tools):
            place = f"{path}.tools[{index}]"
            tools.append(self._read_tool(place, tool, listed, namespace.name, preface))
            preface = None
        return _repeated(namespace) | {"description": namespace.description or "", "tools": tools}

    def _read_tool(
        self,
        path: str,
        given: JsonObject,
        listed: bool,
        namespace: str | None = None,
        preface: str | None = None,
    ) -> JsonObject:
        kind = convert(given, Typed, path).type
        tool: schema.Tool
        fields: JsonObject
        if kind == "function":
            tool = function = self._convert(path, given, schema.FunctionTool)
            fields = {"parameters": function.parameters, "strict": function.strict or None}
        elif kind == "custom":
            tool = custom = self._convert(path, given, schema.CustomTool)
            fields = {"format": _input_format(f"{path}.format", custom.format)}
        else:
            raise invalid(f"{path}.type", 'must be "function" or "custom" inside a namespace')
        name = flat_name(namespace, tool.name)
        # A search may find a tool that is offered already. The request layer refuses other repeats.
        if name not in self.names or path.startswith("tools"):
            description = "\n\n".join(filter(None, (preface, tool.description))) or tool.description
            listed = listed and not (tool.defer_loading and self.has_search)
            self._chat.tool(
                path, kind, {"name": name, "description": description, **fields}, listed
            )
            self.names[name] = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
            self._kinds[name] = kind
        return _repeated(tool)

    def _convert(self, path: str, given: JsonObject, kind: type[T]) -> T:
        return convert_tool(path, given, kind, _FIELDS[kind], self._ignored)


def _input_format(path: str, wanted: schema.InputFormat | None) -> JsonObject | None:
    if wanted is None or wanted.type == "text":
        return None if wanted is None else {"type": "text"}
    for name in ("syntax", "definition"):
        if getattr(wanted, name) is None:
            raise invalid(f"{path}.{name}", "is required")
    return {
        "type": "grammar",
        "grammar": {"definition": wanted.definition, "syntax": wanted.syntax},
    }


def _repeated(tool: schema.Tool) -> JsonObject:
    """The fields that have an effect."""
    fields: JsonObject = msgspec.to_builtins(tool)
    names = ("type", "name", "description", "parameters", "strict", "format", "defer_loading")
    return {name: fields[name] for name in names if name in fields}
