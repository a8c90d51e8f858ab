"""Sampling options as users give them, under vLLM's names and with its defaults.

These objects are mutable, so the request layer checks a private copy of each again. Checks that
need the model (token ids, the context, `max_logprobs`) are made there.
"""

import copy
import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lockstep.protos.checks import (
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
MAX_CHOICE_STRINGS = 16_384

# Inclusive. The outer bounds keep every product with a logit finite in float32.
_REAL_RANGES = {
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
    "repetition_penalty": (1e-6, 1e6),
    "temperature": (0.0, 1e6),
    "top_p": (1e-30, 1.0),
    "min_p": (0.0, 1.0),
    "length_penalty": (-32.0, 32.0),
}
_INTEGER_RANGES = {"n": (1, MAX_CHOICES), "top_k": (-1, INT32_MAX), "min_tokens": (0, INT32_MAX)}
_OPTIONAL_INTEGER_RANGES = {
    "best_of": (1, MAX_CHOICES),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, 2**63 - 1),
    "logprobs": (0, INT32_MAX),
    "prompt_logprobs": (0, INT32_MAX),
    "truncate_prompt_tokens": (-1, INT32_MAX),
}
_FLAGS = (
    "use_beam_search",
    "ignore_eos",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)
_REFUSED = {
    "logits_processors": "Python callbacks cannot run inside the engine's step; use logit_bias, "
    "allowed_token_ids, bad_words or structured_outputs",
    "extra_args": "no plug-in reads them; leave it out",
    "flat_logprobs": "logprobs are always a list with one dict per position; leave it out",
}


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


@dataclass(slots=True)
class SamplingParams:
    """How to generate. docs/sampling.md describes each field."""

    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    seed: int | None = None  # -1 is None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None  # keeps the last ones; -1 keeps all that fit
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # These exist to be refused by name.
    logits_processors: Any = None
    extra_args: Any = None
    flat_logprobs: bool = False

    def __post_init__(self) -> None:
        for name, advice in _REFUSED.items():
            if getattr(self, name):
                raise invalid(name, f"is not supported: {advice}")
        self._check_scalars()
        self._check_collections()
        self._check_combinations()

    @classmethod
    def from_optional(cls, **options: Any) -> "SamplingParams":
        """Like the constructor, but None means the default for every field but `max_tokens`."""
        return cls(**{k: v for k, v in options.items() if v is not None or k == "max_tokens"})

    def clone(self) -> "SamplingParams":
        """A copy that shares nothing with this one."""
        return copy.deepcopy(self)

    def _check_scalars(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is True:  # vLLM reads it as 1
                setattr(self, name, 1)
        for name, (least, most) in _REAL_RANGES.items():
            setattr(self, name, check_real(name, getattr(self, name), least, most))
        for name, (low, high) in _INTEGER_RANGES.items():
            setattr(self, name, check_integer(name, getattr(self, name), low, high))
        for name, (low, high) in _OPTIONAL_INTEGER_RANGES.items():
            if getattr(self, name) is not None:
                setattr(self, name, check_integer(name, getattr(self, name), low, high))
        for name in _FLAGS:
            check_flag(name, getattr(self, name))
        if self.seed == -1:
            self.seed = None
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for all that fit")
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise invalid("early_stopping", 'must be true, false or "never"')
        if not isinstance(self.output_kind, RequestOutputKind):
            raise invalid("output_kind", "must be a RequestOutputKind")

    def _check_collections(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = _phrases("stop", stop, MAX_STOP_STRINGS)
        self.bad_words = _phrases("bad_words", self.bad_words, MAX_BAD_WORDS)
        self.stop_token_ids = check_token_ids(
            "stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS
        )
        if self.allowed_token_ids is not None:
            ids = check_token_ids(
                "allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKEN_IDS
            )
            if not ids:
                raise invalid("allowed_token_ids", "must not be empty")
            self.allowed_token_ids = ids
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        for name in ("structured_outputs", "guided_decoding"):
            if (constraint := getattr(self, name)) is not None:
                if not isinstance(constraint, StructuredOutputsParams):
                    raise invalid(name, "must be a StructuredOutputsParams")
                setattr(self, name, dataclasses.replace(constraint))

    def _check_combinations(self) -> None:
        if self.best_of is not None and self.best_of < self.n:
            raise invalid("best_of", f"must be at least n ({self.n}), got {self.best_of}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid(
                "min_tokens",
                f"must be at most max_tokens ({self.max_tokens}), got {self.min_tokens}",
            )
        if self.stop and not self.detokenize:
            raise invalid("stop", "needs detokenize=True")
        if self.structured_outputs and self.guided_decoding:
            raise invalid("guided_decoding", "is the older name of structured_outputs; give one")
        if not self.use_beam_search:
            if self.length_penalty != 1.0:
                raise invalid("length_penalty", "needs use_beam_search=True")
            if self.early_stopping is not False:
                raise invalid("early_stopping", "needs use_beam_search=True")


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
    return dataclasses.replace(params)


def constraint_of(params: SamplingParams) -> StructuredOutputsParams | None:
    """The structured output, under whichever name it was given."""
    return params.structured_outputs or params.guided_decoding


def beam_sampling(beams: BeamSearchParams) -> SamplingParams:
    """The request that returns every beam, best first, with its logprobs."""
    return SamplingParams(
        n=check_integer("beam_width", beams.beam_width, 1, MAX_CHOICES),
        use_beam_search=True,
        max_tokens=beams.max_tokens,
        ignore_eos=beams.ignore_eos,
        temperature=beams.temperature,
        length_penalty=beams.length_penalty,
        include_stop_str_in_output=beams.include_stop_str_in_output,
        logprobs=0,
    )


def _phrases(name: str, values: object, limit: int) -> list[str]:
    phrases = [
        check_text(name, value, MAX_PHRASE_CHARS) for value in check_list(name, values, limit)
    ]
    if "" in phrases:
        raise invalid(name, "must not hold an empty string")
    return phrases


def _logit_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise invalid("logit_bias", f"must map token ids to numbers, got {type(bias).__name__}")
    check_length("logit_bias", bias, MAX_BIAS_ENTRIES)
    checked = {}
    for key, value in bias.items():
        # JSON keys are strings.
        is_digits = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20
        token_id = check_integer("logit_bias", int(key) if is_digits else key, 0, INT32_MAX)
        infinite = isinstance(value, float) and math.isinf(value)
        amount = value if infinite else check_real("logit_bias", value, -1e300, 1e300)
        checked[token_id] = max(-100.0, min(100.0, amount))  # clamped, as in vLLM
    return checked
