"""Other ways to write a conversation, for a template that drops or refuses it as it stands.

No rewrite loses a word, and none depends on what a message says, so that what a rewrite does for a
conversation's marks it also does for its text.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, takewhile

from lockstep.cluster.requests.parsers.formats import CallFormat
from lockstep.cluster.requests.parsers.writing import write_calls
from lockstep.cluster.requests.prompts.messages import REASONING_KEYS, Json, text_of, text_part

_SYSTEM_ROLES = ("system", "developer")
_RESULT_ROLES = ("tool", "function", "ipython")
_USUAL_ROLES = (*_SYSTEM_ROLES, *_RESULT_ROLES, "user", "assistant")
_SHORT_ID_CHARS = 9


@dataclass(frozen=True, slots=True)
class Rewrite:
    """`notice` is set where the model then reads a turn that was not sent in that role."""

    apply: Callable[[list[Json]], list[Json]]
    notice: str | None = None


def with_role(old: Sequence[str], new: str, messages: list[Json]) -> list[Json]:
    """The messages, with the role `new` for each of the roles `old`."""
    return [{**m, "role": new} if m["role"] in old else m for m in messages]


def _with_short_ids(messages: list[Json]) -> list[Json]:
    """Mistral's templates want an id of 9 letters or digits on each call and each result."""
    rewritten = []
    unanswered: deque[str] = deque()  # a result with no id answers the earliest of these calls
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            ids = [_short_id(call.get("id") or (index, i)) for i, call in enumerate(calls)]
            unanswered = deque(ids)
            calls = [{**call, "id": short} for call, short in zip(calls, ids, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] in _RESULT_ROLES:
            in_order = unanswered.popleft() if unanswered else index
            message = {
                **message,
                "tool_call_id": _short_id(message.get("tool_call_id") or in_order),
            }
        rewritten.append(message)
    return rewritten


def _short_id(given: object) -> str:
    """The same on every turn, so that the conversation's earlier pages stay in the cache."""
    text = str(given)
    if len(text) == _SHORT_ID_CHARS and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:_SHORT_ID_CHARS]


def _with_named_results(messages: list[Json]) -> list[Json]:
    rewritten = []
    names: dict[str, str] = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
        if message["role"] in _RESULT_ROLES and (
            name := names.get(str(message.get("tool_call_id")))
        ):
            message = {"name": name, **message}
        rewritten.append(message)
    return rewritten


def _with_one_call_a_turn(messages: list[Json]) -> list[Json]:
    """A turn with several calls becomes several turns, each followed by its call's result."""
    rewritten: list[Json] = []
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            rewritten.append(message)
            continue
        places = {str(call.get("id")): i for i, call in enumerate(calls)}
        turns = [[{**message, "tool_calls": calls[:1]}]]
        turns += ([{"role": message["role"], "content": [], "tool_calls": [c]}] for c in calls[1:])
        answered = 0
        while waiting and waiting[0]["role"] in _RESULT_ROLES:
            result, in_order = waiting.popleft(), min(answered, len(calls) - 1)
            given = result.get("tool_call_id")
            turns[places.get(str(given), in_order) if given else in_order].append(result)
            answered += 1
        rewritten += (each for turn in turns for each in turn)
    return rewritten


def _with_one_part_each(messages: list[Json]) -> list[Json]:
    return [_saying(m, text_of(m["content"])) if len(m["content"]) > 1 else m for m in messages]


def _with_one_opening(messages: list[Json]) -> list[Json]:
    opening = _opening(messages)
    return [_merged(opening), *messages[len(opening) :]] if opening else messages


def _with_neighbours_merged(messages: list[Json]) -> list[Json]:
    rewritten: list[Json] = []
    for (role, has_calls), group in groupby(messages, lambda m: (m["role"], "tool_calls" in m)):
        run = list(group)
        rewritten += run if has_calls or role not in ("user", "assistant") else [_merged(run)]
    return rewritten


def _with_thoughts_in_text(messages: list[Json]) -> list[Json]:
    """For templates that have one place before a call, for a thought or for text."""
    rewritten = []
    for message in messages:
        thought, text = message.get("reasoning_content"), text_of(message["content"])
        if thought and text and "tool_calls" in message:
            fields = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            message = _saying(fields, f"{thought}\n\n{text}")
        rewritten.append(message)
    return rewritten


def _with_blank_turns(messages: list[Json]) -> list[Json]:
    """Where turns must alternate, the user's comes first, and the assistant's follows a result."""
    rewritten = _opening(messages)
    previous = None
    for message in messages[len(rewritten) :]:
        if previous is None and message["role"] == "assistant":
            rewritten.append(_saying({"role": "user"}, " "))
        elif previous in _RESULT_ROLES and message["role"] == "user":
            rewritten.append(_saying({"role": "assistant"}, " "))
        rewritten.append(message)
        previous = message["role"]
    return rewritten


def _with_other_roles_as_user(messages: list[Json]) -> list[Json]:
    return [m if m["role"] in _USUAL_ROLES else _as_user(m, f"{m['role']}: ") for m in messages]


def _with_later_system_as_user(messages: list[Json]) -> list[Json]:
    opening = _opening(messages)
    return opening + with_role(_SYSTEM_ROLES, "user", messages[len(opening) :])


def _with_opening_as_user(messages: list[Json]) -> list[Json]:
    count = len(_opening(messages))
    if not count:
        return messages
    if count < len(messages) and messages[count]["role"] == "user":
        count += 1
    return [{**_merged(messages[:count]), "role": "user"}, *messages[count:]]


def _with_results_as_user(messages: list[Json]) -> list[Json]:
    return [
        _as_user(m, f"Result of {m.get('name', 'the call')}: ") if m["role"] in _RESULT_ROLES else m
        for m in _with_named_results(messages)
    ]


def _with_calls_as_text(form: CallFormat | None, messages: list[Json]) -> list[Json]:
    rewritten = []
    for message in messages:
        if "tool_calls" in message:
            lines = [text_of(message["content"])]
            calls = [
                (c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]
            ]
            if form is None:
                objects = ({"name": name, "arguments": arguments} for name, arguments in calls)
                lines += (json.dumps(each, ensure_ascii=False) for each in objects)
            else:  # any whitespace between the two is the text's own
                lines = [lines[0] + write_calls(form, calls)]
            message = _saying(message, "\n".join(filter(None, lines)))
            del message["tool_calls"]
        rewritten.append(message)
    return rewritten


def _opening(messages: list[Json]) -> list[Json]:
    """The system and developer messages with which the conversation starts."""
    return list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))


def _merged(run: list[Json]) -> Json:
    if len(run) == 1:
        return run[0]
    texts = (text_of(message["content"]) for message in run)
    fields = {key: value for message in reversed(run) for key, value in message.items()}
    return _saying(fields, "\n\n".join(filter(None, texts)))


def _saying(message: Json, text: str) -> Json:
    return {**message, "content": [text_part(text)]}


def _as_user(message: Json, label: str) -> Json:
    return {**_saying(message, label + text_of(message["content"])), "role": "user"}


def _moved(what: str, where: str) -> str:
    return f"the chat template has no place for {what}, so the model reads them as {where} text"


_REWRITES = (
    Rewrite(partial(with_role, _RESULT_ROLES, "tool")),
    Rewrite(_with_short_ids),
    Rewrite(_with_named_results),
    Rewrite(_with_one_part_each),
    Rewrite(partial(with_role, _SYSTEM_ROLES, "system")),
    Rewrite(_with_one_opening),
    Rewrite(_with_one_call_a_turn),
    Rewrite(_with_thoughts_in_text),
    Rewrite(_with_other_roles_as_user, _moved("messages of other roles", "the user's")),
    Rewrite(_with_later_system_as_user, _moved("later system messages", "the user's")),
    Rewrite(_with_neighbours_merged),
    Rewrite(
        _with_blank_turns, "the chat template wants turns to alternate, so a blank one is added"
    ),
    Rewrite(_with_opening_as_user, _moved("system messages", "the user's")),
    Rewrite(_with_results_as_user, _moved("these tool results", "the user's")),
)


def rewrites_for(form: CallFormat | None) -> tuple[Rewrite, ...]:
    """The rewrites to try, the slightest first, for a model that writes calls in `form`."""
    if form is None or form.channels:
        notice = _moved("these tool calls", "the assistant's")
        as_text = Rewrite(partial(_with_calls_as_text, None), notice)
    else:  # the model reads just what it wrote
        as_text = Rewrite(partial(_with_calls_as_text, form))
    # Results and calls that became text have new neighbours.
    return (*_REWRITES, as_text, Rewrite(_with_neighbours_merged))
