"""Sampling options as users give them, under vLLM's names and with its defaults.

These objects are mutable, so the request layer checks a private copy of each again. Checks that
need the model (token ids, the context, `max_logprobs`) are made there.

To add an option, put one line at the end of `SamplingParams`, and a field of the same name in
inference.proto's message. The doors, batch jobs, `TokenSampling` and the groups' wire all follow
its `Rule`.
"""

import copy
import dataclasses
import enum
import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, is_not
from typing import Any, Literal, NamedTuple

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import (
    INT32_MAX,
    check_flag,
    check_integer,
    check_length,
    check_list,
    check_real,
    check_text,
    check_token_ids,
    invalid,
)

MAX_CHOICES = 256  # `n`, `best_of` and the beam width
MAX_STOP_STRINGS = 64
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_PHRASE_CHARS = 1024  # one stop string or bad word
MAX_ALLOWED_TOKEN_IDS = 262_144
MAX_BIAS_ENTRIES = 16_384
MAX_LOGPROB_TOKEN_IDS = 128
MAX_CHOICE_STRINGS = 16_384

ALL_LOGPROBS = -1  # as a count of the most likely tokens, this is the whole vocabulary

_DIGITS = re.compile(r"[0-9]{1,19}")  # JSON's keys are strings, even where they are token ids

Check = Callable[..., Any]  # given a field's name and value, it returns the value to keep


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLMEngine.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(slots=True)
class StructuredOutputsParams:
    """A constraint on the reply. Set one of `json`, `regex`, `choice`, `grammar`, `json_object`."""

    json: Any = None  # a JSON schema: a dict, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_fallback: bool = False  # there is one back end, so nothing ever falls back
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None  # refused
    # True refuses a schema with a rule that cannot be enforced, where False names it in a notice.
    strict: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise invalid("structural_tag", "is not supported; write it as a Lark `grammar`")
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        if self.json is not None and not isinstance(self.json, str | Mapping):
            raise invalid("json", "must be a JSON schema, as an object or as text")
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                check_text(name, getattr(self, name))
        for name in ("disable_fallback", "disable_any_whitespace", "disable_additional_properties"):
            check_flag(name, getattr(self, name))
        check_flag("strict", self.strict)
        if self.json_object is not None:
            check_flag("json_object", self.json_object)
        if self.choice is not None:
            choices = check_list("choice", self.choice, MAX_CHOICE_STRINGS)
            self.choice = [check_text("choice", choice) for choice in choices]
        kinds = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(kind is not None for kind in kinds) != 1:
            raise invalid(
                "structured_outputs",
                "needs exactly one of json, regex, choice, grammar, json_object",
            )


@dataclass(slots=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's older name for `StructuredOutputsParams`."""

    backend: str | None = None

    def __post_init__(self) -> None:
        if self.backend not in (None, "auto", "guidance", "llguidance"):
            raise invalid("backend", "must be left out: llguidance serves every constraint")
        StructuredOutputsParams.__post_init__(self)


class Rule(NamedTuple):
    """How a field of `SamplingParams` is checked, and where it goes."""

    check: Check
    limit: int | None = None  # on a collection's entries; `check` is given it as `limit`
    # `TokenSampling` has a copy of it, for the engine. It must be a number, a flag or a string.
    copied: bool = False
    with_beams: bool = True  # False if it would change the logprobs by which beams are ranked
    in_body: bool = True  # an HTTP or batch body takes it with this name and meaning


def _option(default: object, check: Check, **rule: Any) -> Any:
    """A field with its `Rule`. The default itself is never checked."""
    if "limit" in rule:
        check = partial(check, limit=rule["limit"])
    return dataclasses.field(default=default, metadata={"rule": Rule(check, **rule)})


def _integer(low: int, high: int = INT32_MAX) -> Check:
    return lambda name, value: check_integer(name, value, low, high)


def _real(low: float, high: float) -> Check:
    return lambda name, value: check_real(name, value, low, high)


def _token_count(name: str, value: object) -> int | None:
    return None if value is None else check_integer(name, value, 0, 2**63 - 1)


def _top_count(name: str, value: object) -> int:
    """As in vLLM, True is 1."""
    return 1 if value is True else check_integer(name, value, ALL_LOGPROBS, INT32_MAX)


def _refused(advice: str) -> Check:
    def check(name: str, value: object) -> object:
        if value:
            raise invalid(name, f"is not supported: {advice}")
        return value

    return check


def _early_stopping(name: str, value: object) -> object:
    if not isinstance(value, bool) and value != "never":
        raise invalid(name, 'must be true, false or "never"')
    return value


def _side(name: str, value: object) -> object:
    if value not in ("left", "right"):
        raise invalid(name, 'must be "left" or "right"')
    return value


def _output_kind(name: str, value: object) -> object:
    if not isinstance(value, RequestOutputKind):
        raise invalid(name, "must be a RequestOutputKind")
    return value


def _constraint(name: str, value: object) -> object:
    if not isinstance(value, StructuredOutputsParams):
        raise invalid(name, "must be a StructuredOutputsParams")
    return dataclasses.replace(value)


def _phrases(name: str, values: object, limit: int) -> list[str]:
    phrases = [
        check_text(name, value, MAX_PHRASE_CHARS) for value in check_list(name, values, limit)
    ]
    if "" in phrases:
        raise invalid(name, "must not hold an empty string")
    return phrases


def _logit_bias(name: str, bias: object, limit: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise invalid(name, f"must map token ids to numbers, got {type(bias).__name__}")
    check_length(name, bias, limit)
    if words := [key for key in bias if isinstance(key, str) and not _DIGITS.fullmatch(key)]:
        shown = ", ".join(f"{word!r:.40}" for word in words[:10]) + ", ..." * (len(words) > 10)
        raise invalid(name, f"has keys that are not token ids: {shown}")
    checked = {}
    for key, value in bias.items():
        token_id = check_integer(name, int(key) if isinstance(key, str) else key, 0, INT32_MAX)
        infinite = isinstance(value, float) and math.isinf(value)
        try:
            amount = value if infinite else check_real(name, value, -1e300, 1e300)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{error} for the token {token_id}", name) from None
        checked[token_id] = max(-100.0, min(100.0, amount))  # clamped, as in vLLM
    return checked


_NO_CALLBACKS = _refused(
    "Python callbacks cannot run inside the engine's step; use logit_bias, allowed_token_ids, "
    "bad_words or structured_outputs"
)
_NO_PLUG_INS = _refused("no plug-in reads them; leave it out")
_NO_FLAT_LISTS = _refused("logprobs are always a list with one dict per position; leave it out")


@dataclass(slots=True)
class SamplingParams:
    """How to generate. docs/sampling.md describes each field."""

    # Ranges are inclusive. Their outer bounds keep every product with a logit finite in float32.
    n: int = _option(1, _integer(1, MAX_CHOICES))
    best_of: int | None = _option(None, _integer(1, MAX_CHOICES))
    presence_penalty: float = _option(0.0, _real(-2, 2), copied=True, with_beams=False)
    frequency_penalty: float = _option(0.0, _real(-2, 2), copied=True, with_beams=False)
    repetition_penalty: float = _option(1.0, _real(1e-6, 1e6), copied=True, with_beams=False)
    temperature: float = _option(1.0, _real(0, 1e6))
    top_p: float = _option(1.0, _real(1e-30, 1), copied=True)
    top_k: int = _option(0, _integer(-1))  # 0 and -1 are off
    min_p: float = _option(0.0, _real(0, 1), copied=True)
    seed: int | None = _option(None, _integer(-(2**63), 2**64 - 1))  # -1 is None
    use_beam_search: bool = _option(False, check_flag)
    length_penalty: float = _option(1.0, _real(-32, 32))
    early_stopping: bool | Literal["never"] = _option(False, _early_stopping)
    stop: str | list[str] | None = _option(None, _phrases, limit=MAX_STOP_STRINGS, with_beams=False)
    stop_token_ids: list[int] | None = _option(None, check_token_ids, limit=MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = _option(False, check_flag, copied=True)
    max_tokens: int | None = _option(16, _token_count)  # None runs to the end of the context
    min_tokens: int = _option(0, _integer(0))
    logprobs: int | None = _option(None, _top_count, in_body=False)
    prompt_logprobs: int | None = _option(None, _top_count, in_body=False)
    detokenize: bool = _option(True, check_flag, in_body=False)
    skip_special_tokens: bool = _option(True, check_flag)
    spaces_between_special_tokens: bool = _option(True, check_flag)
    include_stop_str_in_output: bool = _option(False, check_flag)
    # This keeps so many of the prompt's tokens, and -1 keeps all that fit.
    truncate_prompt_tokens: int | None = _option(None, _integer(-1))
    output_kind: RequestOutputKind = _option(
        RequestOutputKind.CUMULATIVE, _output_kind, in_body=False
    )
    structured_outputs: StructuredOutputsParams | None = _option(
        None, _constraint, with_beams=False, in_body=False
    )
    guided_decoding: StructuredOutputsParams | None = _option(
        None, _constraint, with_beams=False, in_body=False
    )
    logit_bias: dict[int, float] | None = _option(
        None, _logit_bias, limit=MAX_BIAS_ENTRIES, with_beams=False
    )
    allowed_token_ids: list[int] | None = _option(
        None, check_token_ids, limit=MAX_ALLOWED_TOKEN_IDS, with_beams=False
    )
    bad_words: list[str] | None = _option(None, _phrases, limit=MAX_BAD_WORDS, with_beams=False)
    logits_processors: Any = _option(None, _NO_CALLBACKS, in_body=False)
    extra_args: Any = _option(None, _NO_PLUG_INS, in_body=False)
    flat_logprobs: bool = _option(False, _NO_FLAT_LISTS, in_body=False)
    # This is the end of the prompt that `truncate_prompt_tokens` cuts. None is the left, but
    # spares a BOS that the tokenizer added.
    truncation_side: Literal["left", "right"] | None = _option(None, _side)
    # These tokens are reported instead of the most likely ones, and `logprobs` becomes their count.
    logprob_token_ids: list[int] | None = _option(
        None, check_token_ids, limit=MAX_LOGPROB_TOKEN_IDS, with_beams=False
    )
    # A thought is closed once it has this many tokens. -1 is no bound, whatever the effort.
    thinking_token_budget: int | None = _option(None, _integer(-1), with_beams=False)

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        # Every request comes this way, and sets only a few of the many fields.
        for name in _LISTS:
            if type(value := getattr(self, name)) is list and not value:
                setattr(self, name, None)
        for name in itertools.compress(RULES, map(is_not, _values_of(self), DEFAULTS.values())):
            setattr(self, name, RULES[name].check(name, getattr(self, name)))
        for name in _LISTS:
            setattr(self, name, getattr(self, name) or [])
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1 and self.use_beam_search:
            self.thinking_token_budget = None  # beams refuse a budget, and this is none
        if self.logprob_token_ids:
            self.logprobs = len(self.logprob_token_ids)
        self._check_values()

    @classmethod
    def from_optional(cls, **options: Any) -> "SamplingParams":
        """Like the constructor, but None means the default for every field but `max_tokens`."""
        return cls(**{k: v for k, v in options.items() if v is not None or k == "max_tokens"})

    def clone(self) -> "SamplingParams":
        """A copy that shares nothing with this one."""
        return copy.deepcopy(self)

    def _check_values(self) -> None:
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for all that fit")
        if self.allowed_token_ids == []:
            raise invalid("allowed_token_ids", "must not be empty")
        if self.best_of is not None and self.best_of < self.n:
            raise invalid("best_of", f"must be at least n ({self.n}), got {self.best_of}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid(
                "min_tokens",
                f"must be at most max_tokens ({self.max_tokens}), got {self.min_tokens}",
            )
        if self.logprob_token_ids and self.max_tokens == 0:
            raise invalid("logprob_token_ids", "is for generated tokens, and max_tokens is 0")
        if self.stop and not self.detokenize:
            raise invalid("stop", "needs detokenize=True")
        if self.structured_outputs and self.guided_decoding:
            raise invalid("guided_decoding", "is the older name of structured_outputs; give one")
        if not self.use_beam_search:
            if self.length_penalty != 1.0:
                raise invalid("length_penalty", "needs use_beam_search=True")
            if self.early_stopping is not False:
                raise invalid("early_stopping", "needs use_beam_search=True")


def reseeded(params: SamplingParams, seed: int) -> SamplingParams:
    """A shallow copy with another seed. It checks nothing, as the request layer checks it all."""
    made = object.__new__(SamplingParams)
    for name in RULES:
        setattr(made, name, getattr(params, name))
    made.seed = seed
    return made


RULES: dict[str, Rule] = {f.name: f.metadata["rule"] for f in dataclasses.fields(SamplingParams)}
DEFAULTS: dict[str, Any] = {f.name: f.default for f in dataclasses.fields(SamplingParams)}
COPIED = tuple(name for name, rule in RULES.items() if rule.copied)
_values_of = attrgetter(*RULES)
_LISTS = ("stop", "stop_token_ids", "bad_words")  # as in vLLM, these are empty when they are unset


@dataclass(slots=True)
class BeamSearchParams:
    """The options of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # beams follow the model's own distribution, so it changes nothing
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False


# These are functions because every method of the classes above is public.


def over_defaults(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> SamplingParams:
    """A request's `options`, with the model's `defaults` for those that it leaves unset."""
    if options.get("use_beam_search"):  # beams take no penalty, and the sender asked for none
        defaults = {**defaults, "repetition_penalty": 1.0}
    return SamplingParams(**{**defaults, **options})


def checked_copy(params: SamplingParams) -> SamplingParams:
    """A copy that has passed every check again, with its own lists."""
    return SamplingParams(*_values_of(params))


def constraint_of(params: SamplingParams) -> StructuredOutputsParams | None:
    """The structured output, under whichever name it was given."""
    return params.structured_outputs or params.guided_decoding


def beam_sampling(beams: BeamSearchParams) -> SamplingParams:
    """The request that returns every beam, best first, with its logprobs."""
    options = {f.name: getattr(beams, f.name) for f in dataclasses.fields(BeamSearchParams)}
    width = check_integer("beam_width", options.pop("beam_width"), 1, MAX_CHOICES)
    return SamplingParams(n=width, use_beam_search=True, logprobs=0, **options)
