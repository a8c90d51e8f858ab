"""The request layer's start-up options. Cheap to import, so flags are checked before any load."""

import re

from lockstep.cluster.requests.media.options import host_and_port
from lockstep.cluster.requests.parsers.formats import CALL_FORMATS, THOUGHT_FORMATS
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import ConfigError

AUTO, NO_PARSER = "auto", "none"
TOOL_CALL_PARSERS = (AUTO, NO_PARSER, *sorted(CALL_FORMATS))
REASONING_PARSERS = (AUTO, NO_PARSER, *sorted(THOUGHT_FORMATS))

SYSTEM_SLOT = "{__SYS_PROMPT}"
USER_SLOT = "{__USR_PROMPT}"

_HOST = r"([\w.-]+|\[[0-9a-fA-F:.]+\])"
_COLLECTOR = re.compile(rf"https?://{_HOST}(:\d{{1,5}})?(/[!-~]*)?|(grpc://)?{_HOST}:\d{{1,5}}/?")


def check_request_config(config: RequestConfig) -> None:
    """Raise `ConfigError` if these options cannot be used, alone or together."""
    _check_name("tool_call_parser", config.tool_call_parser, TOOL_CALL_PARSERS)
    _check_name("reasoning_parser", config.reasoning_parser, REASONING_PARSERS)
    if config.enable_auto_tool_choice and config.tool_call_parser == NO_PARSER:
        raise ConfigError(f"enable_auto_tool_choice needs a tool_call_parser, not {NO_PARSER}")
    if "" in config.served_model_names:
        raise ConfigError("served_model_name must not be empty")
    if config.sys_prompt and config.sys_prompt.strip():
        _check_schema(config.sys_schema)
    if config.chat_template is not None:
        _check_template(config.chat_template)
    for domain in config.allowed_media_domains:
        host_and_port(domain)
    endpoint = config.otlp_traces_endpoint
    if endpoint is not None and not _COLLECTOR.fullmatch(endpoint):
        raise ConfigError(
            "otlp_traces_endpoint must be like http://HOST:4317 for gRPC, "
            "or http://HOST:4318/v1/traces for HTTP"
        )


def _check_name(option: str, name: str | None, known: tuple[str, ...]) -> None:
    if name is not None and name not in known:
        raise ConfigError(f"{option} must be one of {', '.join(known)}; got {name!r}")


def _check_schema(schema: str | None) -> None:
    if schema is None:
        raise ConfigError(f"sys_prompt needs a sys_schema, such as '{SYSTEM_SLOT} {USER_SLOT}'")
    once_each = schema.count(SYSTEM_SLOT) == schema.count(USER_SLOT) == 1
    if not once_each or schema.index(SYSTEM_SLOT) > schema.index(USER_SLOT):
        raise ConfigError(f"sys_schema must hold {SYSTEM_SLOT} and then {USER_SLOT}, once each")


def _check_template(source: str) -> None:
    from jinja2 import TemplateSyntaxError

    from lockstep.cluster.requests.prompts.templates import compile_template

    try:
        compile_template(source)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template, line {error.lineno}: {error.message}") from None
