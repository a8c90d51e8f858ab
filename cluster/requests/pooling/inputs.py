"""From a pooling request's texts to token ids: prompts, templates, pairs and truncation."""

from collections.abc import Sequence
from typing import NamedTuple

from lockstep.cluster.requests.bounds.limits import MAX_PROMPT_CHARS
from lockstep.cluster.requests.prompts import templates
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.model import ModelBundle
from lockstep.protos.reading.checks import check_text, check_token_ids, context_overflow, invalid
from lockstep.protos.text.pooling import PoolingInput, TextPair
from lockstep.protos.tokens.sequences import Pooling
from lockstep.workers.architectures.architecture import Architecture

# The tokenizer needs some hundred bytes for each character, so it reads a long text only so far.
_SLICE_CHARS = 65_536
_TOKENS_ADDED_BY_A_CUT = 64
_PLAIN = Pooling()
# LangChain sends the ids of OpenAI's tokenizer unless it is told not to.
SEND_TEXT = (
    "send text (for LangChain, set check_embedding_ctx_length=False, or start the server with "
    "--tiktoken-encoding cl100k_base)"
)

Text = str | tuple[str, str]


class Item(NamedTuple):
    """One input to the model, and the prompt that goes before it."""

    number: int  # of the request's input that it is, or is a part of
    given: PoolingInput
    prompt: str


class Fitting(NamedTuple):
    """What becomes of an input that has more than `limit` tokens."""

    limit: int
    truncates: bool
    drops_start: bool
    add_special_tokens: bool


class Encoded(NamedTuple):
    """An input as the groups get it."""

    ids: tuple[int, ...]
    task: Pooling


class InputEncoder:
    """Gives the ids that sentence-transformers would. Any thread may use it."""

    def __init__(
        self, bundle: ModelBundle, model: Architecture, template: str | None, vocabulary: Vocabulary
    ) -> None:
        assert model.pooling
        self._model, self._pooling, self._vocabulary = model, model.pooling, vocabulary
        own = bundle.tokenizer.chat_templates.get("default")
        arguments = model.pooling.template_arguments
        # A reranker's template knows the roles of a pair, which a chat's template does not.
        knows_pairs = bool(model.pooling.labels) and all(
            f'"{role}"' in (own or "").replace("'", '"') for role in TextPair._fields
        )
        self._template = template or (own if arguments is not None or knows_pairs else None)
        self._variables = {**bundle.tokenizer.special_tokens, **(arguments or {})}
        ids, owners = vocabulary.encode("a", True), vocabulary.owners("a", True)
        # The special tokens that every text has, by their places: the first and the last.
        ends = (0, -1) if owners and self._template is None else ()
        self._frame = {end: ids[end] for end in ends if owners[end] is None}

    def is_unframed(self, given: PoolingInput) -> bool:
        """Whether these are ids that the tokenizer could not have given for a whole text."""
        if not isinstance(given, list | tuple) or isinstance(given, TextPair) or not given:
            return False
        return any(given[end] != token for end, token in self._frame.items())

    def encode(self, items: Sequence[Item], fitting: Fitting) -> list[Encoded]:
        """Each item's ids, or an error that names the input at fault."""
        texts = {
            place: self._text(item, fitting)
            for place, item in enumerate(items)
            if isinstance(item.given, str | TextPair)
        }
        adds_special = fitting.add_special_tokens and self._template is None
        encodings = iter(self._vocabulary.encode_all(list(texts.values()), adds_special))
        skipped = {p: self._unpooled(p, adds_special) for p in {item.prompt for item in items}}
        encoded = []
        for place, item in enumerate(items):
            if (text := texts.get(place)) is None:
                encoded.append(self._given_ids(item, fitting))
                continue
            encoding = next(encodings)
            ids, has_types = encoding.ids, self._model.token_types > 1 and not isinstance(text, str)
            types = encoding.type_ids if has_types else []
            if len(ids) > fitting.limit:
                kept = self._kept(item, text, len(ids), fitting)
                ids, types = [ids[i] for i in kept], types and [types[i] for i in kept]
            encoded.append(self._finished(item, ids, types, skipped[item.prompt]))
        return encoded

    def _text(self, item: Item, fitting: Fitting) -> Text:
        """What the tokenizer reads."""
        parts = item.given if isinstance(item.given, TextPair) else [item.given]
        name = _name(item)
        texts = [self._enough(check_text(name, part, MAX_PROMPT_CHARS), fitting) for part in parts]
        if self._template is not None:
            return self._rendered(item, texts)
        texts[0] = item.prompt + texts[0]
        if self._pooling.lower_case:
            texts = [text.lower() for text in texts]
        return texts[0] if len(texts) == 1 else (texts[0], texts[1])

    def _enough(self, text: str, fitting: Fitting) -> str:
        """A long text, less some of what no input could hold. It is still too long if it was."""
        if len(text) <= _SLICE_CHARS:
            return text
        tokens, backwards = 0, fitting.truncates and fitting.drops_start
        for end in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
            start = len(text) - end if backwards else end - _SLICE_CHARS
            piece = self._vocabulary.encode(text[start : start + _SLICE_CHARS], False)
            tokens += max(len(piece) - _TOKENS_ADDED_BY_A_CUT, 0)
            if tokens > fitting.limit:
                return text[start:] if backwards else text[:end]
        return text

    def _rendered(self, item: Item, texts: Sequence[str]) -> str:
        assert self._template is not None
        roles = TextPair._fields if len(texts) == 2 else ("user",)
        turns = [("system", item.prompt)] * bool(item.prompt) + [*zip(roles, texts, strict=True)]
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return templates.render(self._template, {**self._variables, "messages": messages})
        except InvalidRequestError as error:
            raise invalid(_name(item), f"cannot be rendered: {error}") from None

    def _unpooled(self, prompt: str, adds_special: bool) -> int:
        """How many leading tokens the pool leaves out: the prompt's, and any special one before."""
        if self._pooling.pools_prompt or not prompt or self._template is not None:
            return 0
        text = prompt.lower() if self._pooling.lower_case else prompt
        ids = self._vocabulary.encode(text, adds_special)
        return len(ids) - (bool(ids) and ids[-1] in self._vocabulary.special_ids)

    def _kept(self, item: Item, text: Text, count: int, fitting: Fitting) -> list[int]:
        """The places of the tokens that stay. Those that frame the texts all do."""
        self._check_truncates(item, count, fitting)
        if self._template is None:
            owners = self._vocabulary.owners(text, fitting.add_special_tokens)
        else:
            owners = self._owners_in_template(item, str(text))
        texts = [[i for i, owner in enumerate(owners) if owner == part] for part in (0, 1)]
        framing = count - sum(map(len, texts))
        if framing >= fitting.limit:
            problem = f"must be above {framing}, the number of tokens that frame a text"
            raise invalid("truncate_prompt_tokens", problem)
        # The longer text gives way first, and has the odd token if both must.
        room, (shorter, longer) = fitting.limit - framing, sorted(texts, key=len)
        few = min(len(shorter), room // 2)
        dropped = {
            *_dropped(shorter, few, fitting.drops_start),
            *_dropped(longer, room - few, fitting.drops_start),
        }
        return [place for place in range(count) if place not in dropped]

    def _owners_in_template(self, item: Item, text: str) -> list[int | None]:
        """All counts as one text, but for what the template writes before it and after it."""
        count = 2 if isinstance(item.given, TextPair) else 1
        ids, *others = (
            self._vocabulary.encode(rendered, False)
            for rendered in (text, *(self._rendered(item, [word] * count) for word in "a1"))
        )
        before = _shared(ids, *others)
        after = _shared(*(each[before:][::-1] for each in (ids, *others)))
        return [0 if before <= place < len(ids) - after else None for place in range(len(ids))]

    def _given_ids(self, item: Item, fitting: Fitting) -> Encoded:
        try:
            ids = check_token_ids(_name(item), item.given, MAX_PROMPT_CHARS, self._model.vocab_size)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{error}; {SEND_TEXT}", error.field) from None
        if len(ids) > fitting.limit:
            self._check_truncates(item, len(ids), fitting)
            ids = ids[-fitting.limit :] if fitting.drops_start else ids[: fitting.limit]
        return self._finished(item, ids, [], 0)

    def _check_truncates(self, item: Item, count: int, fitting: Fitting) -> None:
        if not fitting.truncates:
            problem = f"{_name(item)} has at least {count} tokens"
            advice = "; shorten it, or set truncate_prompt_tokens=-1"
            raise context_overflow(_name(item), problem, count, fitting.limit, advice)

    def _finished(self, item: Item, ids: list[int], types: list[int], skipped: int) -> Encoded:
        if not ids:
            raise invalid(_name(item), "must not be empty: it yields no token")
        if max(ids) >= self._model.vocab_size:
            token = self._vocabulary.token_text(max(ids))
            raise invalid(_name(item), f"holds {token!r}, a token that the model does not have")
        while len(ids) > 1 and ids[-1] == self._pooling.pad_id:
            ids.pop()
        first, second = min(skipped, len(ids) - 1), types.index(1) if 1 in types else 0
        return Encoded(tuple(ids), Pooling(first, second) if first or second else _PLAIN)


def _name(item: Item) -> str:
    return f"inputs[{item.number}]"


def _dropped(places: list[int], kept: int, drops_start: bool) -> list[int]:
    return places[: max(len(places) - kept, 0)] if drops_start else places[kept:]


def _shared(*lists: Sequence[int]) -> int:
    """The length of the start that they all have."""
    columns = enumerate(zip(*lists, strict=False))
    return next((place for place, ids in columns if len(set(ids)) > 1), min(map(len, lists)))
