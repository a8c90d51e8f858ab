"""Chat templates, rendered in Jinja's sandbox with the dialect that `transformers` defines."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lockstep.cluster.requests.bounds.limits import MAX_PROMPT_CHARS
from lockstep.cluster.requests.prompts.messages import text_part
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import invalid

# For models that have none. docs/tools.md shows what it renders.
PLAIN_TEMPLATE = """\
{% if tools %}
Tools: {{ tools | tojson }}
{% endif %}
{% for message in messages %}
{{ message.role | capitalize }}: {{ message.content }}\
{{ message.tool_calls | map(attribute='function') | list | tojson if message.tool_calls }}
{% endfor %}
{{ 'Assistant:' if add_generation_prompt }}"""
PLAIN_TEMPLATE_STOP = "\nUser:"

_END_MARK = "LOCKSTEP_END_OF_FINAL_MESSAGE"


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Scope:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which models were not trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    """Raises `jinja2.TemplateSyntaxError`."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # each render copies these, and a ChainMap is slow
    return template


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The template's text. Whatever goes wrong inside it refuses the request."""
    pieces, chars = [], 0
    try:
        for piece in compile_template(source).generate(variables):
            pieces.append(piece)
            chars += len(piece)
            if chars > MAX_PROMPT_CHARS:
                break
    except Exception as error:  # a template is a program, and may raise anything
        raise InvalidRequestError(f"the chat template failed: {error!s:.500}", "messages") from None
    if chars > MAX_PROMPT_CHARS:
        raise invalid("messages", f"render to more than the limit of {MAX_PROMPT_CHARS} characters")
    return "".join(pieces)


def render_unfinished(source: str, variables: Mapping[str, Any]) -> str:
    """The text up to the end of the final message's content, for the model to continue."""
    *earlier, final = variables["messages"]
    content = final["content"] or ""
    if isinstance(content, list):
        content = content if "text" in content[-1] else [*content, text_part("")]  # after a picture
        marked: object = [*content[:-1], text_part(f"{content[-1]['text']}{_END_MARK} ")]
    else:
        marked = f"{content}{_END_MARK} "
    text = render(source, {**variables, "messages": [*earlier, {**final, "content": marked}]})
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise invalid(
            "continue_final_message", "cannot be used: the chat template drops the final message"
        )
    # A template that trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()
