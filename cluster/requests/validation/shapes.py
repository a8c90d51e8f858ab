"""The shape of a request's reply: what a grammar demands of it, and how it is then read."""

from typing import NamedTuple

from lockstep.cluster.requests.grammars.builder import Demand
from lockstep.cluster.requests.parsers.calls import ExpectedCalls
from lockstep.cluster.requests.parsers.formats import (
    PLAIN_CALL,
    PLAIN_CALLS,
    CallFormat,
    ThoughtFormat,
)
from lockstep.cluster.requests.parsers.reply import ReplyFormat, Thinking, thinking_after
from lockstep.cluster.requests.prompts.conversation import Conversation
from lockstep.cluster.requests.prompts.detection import thinking_around
from lockstep.cluster.requests.prompts.encoder import EncodedPrompt
from lockstep.cluster.requests.prompts.fitting import TOOLS_UNSEEN
from lockstep.cluster.requests.validation.parsers import ParserChoice
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.requests import ChatPrompt, Request
from lockstep.protos.text.sampling import constraint_of

_AUTO_FLAG = "a server started with --enable-auto-tool-choice"
_PARSER_FLAG = "--tool-call-parser, since the chat template shows no known format for calls"
_NONE = frozenset[str]()


class ReplyShape(NamedTuple):
    """A reply with no `demand` is free, and one with no `form` is all content."""

    demand: Demand | None = None
    form: ReplyFormat | None = None
    notices: tuple[str, ...] = ()
    calls: CallFormat | None = None  # the format of any calls, whether or not they are parsed
    thought: ThoughtFormat | None = None  # and of any thought
    shown: frozenset[str] = _NONE  # the special tokens that stay in the text


def reply_shape(request: Request, prompt: EncodedPrompt, choice: ParserChoice) -> ReplyShape:
    """Combine the request's constraint, its tools and the model's thinking."""
    chat, conversation = request.prompt, prompt.conversation
    constraint = constraint_of(request.params)
    own, thought = choice.formats(prompt.formats)
    if conversation is None or not isinstance(chat, ChatPrompt):
        return ReplyShape(Demand(constraint) if constraint else None, thought=thought)
    parses = chat.parse_output and request.params.detokenize
    # A request that the first release could serve keeps the shape of reply that it got there.
    is_old = choice.is_first_family and not chat.split_reasoning
    mode, notices = conversation.tool_mode, tuple[str, ...]()
    calls = None if mode == "none" else own
    if mode in ("named", "required") and (own is None or (is_old and not parses)):
        calls = PLAIN_CALL if mode == "named" else PLAIN_CALLS
    elif mode == "auto" and own is None:
        notices = _without_calls(request, prompt, conversation, parses, _PARSER_FLAG)
    elif mode == "auto" and is_old and not choice.always_calls and (constraint or not parses):
        calls, notices = None, _without_calls(request, prompt, conversation, parses, _AUTO_FLAG)

    if calls is not None and calls is own and thought and thought.channels != calls.channels:
        thought = None  # a flag has named a format that cannot go with the other
    if chat.continue_final_message:
        thought = None
    splits = parses and (chat.split_reasoning or choice.always_splits)
    thinking = thinking_after(prompt.text or "", thought if splits else None)
    if calls is None:
        demand = Demand(constraint, thinking=thinking) if constraint else None
        form = thinking and ReplyFormat(thinking, constrained=constraint is not None)
    else:
        thinking = thinking_around(calls) or thinking
        demand, form, notices = _with_calls(request, chat, conversation, calls, thinking)
    if parses:
        return ReplyShape(demand, form, notices, calls, thought, form.markers if form else _NONE)
    shown = _NONE.union(*(each.markers for each in (calls, thought) if each and not is_old))
    return ReplyShape(demand, None, notices, calls, thought, shown)


def _with_calls(
    request: Request,
    chat: ChatPrompt,
    conversation: Conversation,
    form: CallFormat,
    thinking: Thinking | None,
) -> tuple[Demand | None, ReplyFormat, tuple[str, ...]]:
    params, mode = request.params, conversation.tool_mode
    forced, schemas = mode != "auto", conversation.callable_tools
    if forced and params.use_beam_search:
        raise invalid("tool_choice", "cannot force a call together with beam search")
    constraint = None if forced else constraint_of(params)  # a forced call leaves no content
    parallel = chat.parallel_tool_calls and mode != "named"
    grammars = {n: g for n, g in conversation.custom_tools.items() if g and n in schemas}
    strict = _strict_tools(conversation)
    demand: Demand | None
    demand = Demand(constraint, schemas, strict, form, forced, parallel, thinking, grammars)
    notices: tuple[str, ...] = ()
    if not forced and constraint is None:
        if not _limits_calls(conversation):
            demand = None
        elif params.use_beam_search or params.ignore_eos:
            demand = None  # beams follow no grammar, and a grammar ends at EOS
            option = "beam search" if params.use_beam_search else "ignore_eos"
            notices = (f"tools: strict and allowed_tools are not enforced under {option}",)
    custom, limit = frozenset(conversation.custom_tools), None if parallel else 1
    reply = ReplyFormat(
        thinking,
        ExpectedCalls(form, schemas, custom, demand is not None, forced, limit, strict),
        constrained=forced or constraint is not None,
        # OpenAI and vLLM end a call to a named tool with "stop".
        reason_after_calls="stop" if mode == "named" else "tool_calls",
    )
    return demand, reply, notices


def _without_calls(
    request: Request, prompt: EncodedPrompt, conversation: Conversation, parses: bool, needed: str
) -> tuple[str, ...]:
    """The notices of a request under "auto" in whose reply no call will be looked for."""
    if constraint_of(request.params) is not None:
        return (f"tools: a call beside structured output needs {needed}",)
    if parses and TOOLS_UNSEEN not in prompt.notices:  # the model's calls would come back as text
        others = '"required" and a named tool work without it'
        raise invalid("tool_choice", f'"auto" needs {needed}; {others}')
    if _limits_calls(conversation):
        return (f"tools: to be enforced, strict and allowed_tools need {needed}",)
    return ()


def _strict_tools(conversation: Conversation) -> frozenset[str]:
    """Those marked so, and the custom tools that have a grammar."""
    functions = [tool["function"] for tool in conversation.tools or ()]
    names = {each["name"] for each in functions if each.get("strict") is True}
    names.update(name for name, grammar in conversation.custom_tools.items() if grammar)
    return frozenset(names.intersection(conversation.callable_tools))


def _limits_calls(conversation: Conversation) -> bool:
    """Whether a call that the model chooses to make must be held to a grammar."""
    has_others = len(conversation.callable_tools) < len(conversation.tools or ())
    return has_others or bool(_strict_tools(conversation))
