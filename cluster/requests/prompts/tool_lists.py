"""Tools for a template that writes calls but never lists the tools, as DeepSeek's do."""

import json

from lockstep.cluster.requests.parsers.formats import CallFormat
from lockstep.cluster.requests.parsers.writing import write_calls
from lockstep.cluster.requests.prompts.messages import Json, text_of, text_part

TOOLS_AS_TEXT = "the chat template has no place for tools, so the system message lists them"


def listing(tools: list[Json], form: CallFormat) -> str:
    """The tools, and how to call one."""
    functions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls(form, [("tool_name", {"argument_name": "value"})])
    return "\n".join(["You can call these tools:", *functions, "", "To call one, write:", example])


def after_system_text(message: Json, text: str) -> Json:
    """A system message with `text` as its last paragraph."""
    return {**message, "content": [text_part(f"{text_of(message['content'])}\n\n{text}")]}
