"""The shape of a request's reply: what a grammar demands of it, and how it is then read."""

from typing import NamedTuple

from lockstep.cluster.requests.grammars.builder import Demand
from lockstep.cluster.requests.parsers import tools
from lockstep.cluster.requests.parsers.reply import ReplyFormat, Thinking, thinking_after
from lockstep.cluster.requests.prompts.conversation import Conversation
from lockstep.cluster.requests.prompts.encoder import EncodedPrompt
from lockstep.protos.checks import invalid
from lockstep.protos.config import RequestConfig
from lockstep.protos.requests import ChatPrompt, Request
from lockstep.protos.sampling import constraint_of

_AUTO_FLAGS = "a server started with --enable-auto-tool-choice and --tool-call-parser"
_FORCED_FORMATS = {
    "named": tools.ToolFormat(tools.named_call),
    "required": tools.ToolFormat(tools.required_calls),
}


class ReplyShape(NamedTuple):
    """A reply with no `demand` is free, and one with no `form` is all content."""

    demand: Demand | None = None
    form: ReplyFormat | None = None
    notices: tuple[str, ...] = ()


def reply_shape(request: Request, prompt: EncodedPrompt, config: RequestConfig) -> ReplyShape:
    """Combine the request's constraint, its tools and the model's thinking."""
    chat, conversation = request.prompt, prompt.conversation
    constraint = constraint_of(request.params)
    if conversation is None or not isinstance(chat, ChatPrompt):
        return ReplyShape(Demand(constraint) if constraint else None)
    parses = chat.parse_output and request.params.detokenize
    thinks = parses and not chat.continue_final_message
    thinking = thinking_after(prompt.text or "", config.reasoning_parser if thinks else None)
    mode = conversation.tool_mode
    own = None
    if config.enable_auto_tool_choice and config.tool_call_parser is not None:
        own = tools.TOOL_FORMATS[config.tool_call_parser]
    if mode == "none" or (mode == "auto" and own is None):
        return _without_calls(request, conversation, thinking, parses)

    strict = _strict_tools(conversation)
    notices: tuple[str, ...] = ()
    schemas, parallel = conversation.callable_tools, chat.parallel_tool_calls
    demand: Demand | None
    if mode != "auto":  # a forced call leaves no content for a constraint to hold
        if request.params.use_beam_search:
            raise invalid("tool_choice", "cannot force a call together with beam search")
        demand = Demand(None, schemas, strict, mode, parallel, thinking)
    elif constraint is None and not _limits_calls(conversation):
        demand = None
    elif constraint is None and (request.params.use_beam_search or request.params.ignore_eos):
        demand = None  # beams follow no grammar, and a grammar ends at EOS
        option = "beam search" if request.params.use_beam_search else "ignore_eos"
        notices = (f"tools: strict and allowed_tools are not enforced under {option}",)
    else:
        demand = Demand(constraint, schemas, strict, own, parallel, thinking)
    form = ReplyFormat(
        thinking,
        own if own is not None and mode == "auto" else _FORCED_FORMATS[mode],
        tuple(schemas),
        constrained=mode != "auto" or constraint is not None,
        calls_enforced=demand is not None,
        max_calls=None if parallel else 1,
        short_ids=config.tool_call_parser == "mistral",
        # OpenAI and vLLM end a call to a named tool with "stop".
        reason_after_calls="stop" if mode == "named" else "tool_calls",
    )
    return ReplyShape(demand, form if parses else None, notices)


def _without_calls(
    request: Request, conversation: Conversation, thinking: Thinking, parses: bool
) -> ReplyShape:
    constraint = constraint_of(request.params)
    notices: tuple[str, ...] = ()
    if conversation.tool_mode == "auto":  # on a server that does not know the model's format
        if constraint is not None:
            notices = (f"tools: a call beside structured output needs {_AUTO_FLAGS}",)
        elif parses:
            others = '"required" and a named tool work without them'
            raise invalid("tool_choice", f'"auto" needs {_AUTO_FLAGS}; {others}')
        elif _limits_calls(conversation):
            notices = (f"tools: strict and allowed_tools are enforced only by {_AUTO_FLAGS}",)
    form = None if thinking == "off" else ReplyFormat(thinking, constrained=constraint is not None)
    demand = Demand(constraint, thinking=thinking) if constraint else None
    return ReplyShape(demand, form, notices)


def _strict_tools(conversation: Conversation) -> frozenset[str]:
    functions = [tool["function"] for tool in conversation.tools or ()]
    names = frozenset(each["name"] for each in functions if each.get("strict") is True)
    return names.intersection(conversation.callable_tools)


def _limits_calls(conversation: Conversation) -> bool:
    """Whether a call that the model chooses to make must be held to a grammar."""
    has_others = len(conversation.callable_tools) < len(conversation.tools or ())
    return has_others or bool(_strict_tools(conversation))
