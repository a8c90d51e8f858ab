"""Logprobs in the three shapes that replies use."""

from collections.abc import Iterable, Sequence

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.protos.text.outputs import Logprob, PositionLogprobs
from lockstep.protos.text.sampling import ALL_LOGPROBS

# JSON has no infinity. OpenAI and vLLM both write this for an impossible token.
_FLOOR = -9999.0
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def completion_logprobs(
    positions: Iterable[PositionLogprobs], top: int, as_ids: bool, offset: int
) -> tuple[JsonObject, int]:
    """Parallel lists for text that starts at character `offset`, and the offset after it."""
    offsets, tokens, logprobs, alternatives = [], [], [], []
    for position in positions:
        token_id, chosen = next(iter(position.items()))
        name, value = _name(token_id, chosen, as_ids), _finite(chosen)
        # Two ids can have one name, and then the more likely must win.
        best = {name: value}
        for other_id, other in _most_likely(position, top):
            other_name = _name(other_id, other, as_ids)
            best[other_name] = max(_finite(other), best.get(other_name, _FLOOR))
        offsets.append(offset)
        tokens.append(name)
        logprobs.append(value)
        alternatives.append(best)
        offset += len(_bytes(chosen).translate(None, _CONTINUATION_BYTES))
    document = {
        "text_offset": offsets,
        "tokens": tokens,
        "token_logprobs": logprobs,
        "top_logprobs": alternatives,
    }
    return document, offset


def chat_logprobs(positions: Iterable[PositionLogprobs], top: int, as_ids: bool) -> JsonObject:
    """One object per token, each with its `top` most likely alternatives."""
    content = [
        {
            **_chat_entry(*next(iter(position.items())), as_ids),
            "top_logprobs": [_chat_entry(*item, as_ids) for item in _most_likely(position, top)],
        }
        for position in positions
    ]
    return {"content": content}


def prompt_logprobs(
    positions: Sequence[PositionLogprobs | None], top: int
) -> list[dict[int, JsonObject] | None]:
    """vLLM's shape: for each position, entries by token id."""
    return [_by_id(position, top) if position else None for position in positions]


def id_name(token_id: int) -> str:
    """A token's name under `return_tokens_as_token_ids`."""
    return f"token_id:{token_id}"


def _by_id(position: PositionLogprobs, top: int) -> dict[int, JsonObject]:
    kept = [next(iter(position.items())), *_most_likely(position, top)]
    return {
        token_id: {"logprob": _finite(e), "rank": e.rank, "decoded_token": e.decoded_token}
        for token_id, e in kept
    }


def _most_likely(position: PositionLogprobs, count: int) -> list[tuple[int, Logprob]]:
    ranked = sorted(position.items(), key=lambda item: -item[1].logprob) if count else []
    return ranked if count == ALL_LOGPROBS else ranked[:count]


def _chat_entry(token_id: int, entry: Logprob, as_ids: bool) -> JsonObject:
    name = _name(token_id, entry, as_ids)
    return {"token": name, "logprob": _finite(entry), "bytes": list(_bytes(entry))}


def _name(token_id: int, entry: Logprob, as_ids: bool) -> str:
    if as_ids:
        return id_name(token_id)
    data = _bytes(entry)
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character, which OpenAI spells like this
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _bytes(entry: Logprob) -> bytes:
    return (entry.decoded_token or "").encode() if entry.token_bytes is None else entry.token_bytes


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _FLOOR else _FLOOR
