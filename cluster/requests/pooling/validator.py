"""A `PoolingRequest` becomes a `ValidPooling`, which the rest of the layer trusts."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace

from lockstep.cluster.requests.bounds import limits
from lockstep.cluster.requests.pooling.inputs import SEND_TEXT, Encoded, Fitting, InputEncoder, Item
from lockstep.cluster.requests.pooling.results import Finish
from lockstep.cluster.requests.pooling.tiktoken_ids import TiktokenIds
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import ConfigError
from lockstep.protos.model import ModelBundle
from lockstep.protos.reading.checks import (
    check_flag,
    check_integer,
    check_length,
    check_text,
    invalid,
)
from lockstep.protos.text.pooling import (
    PoolingInfo,
    PoolingInput,
    PoolingRequest,
    PoolingTask,
    TextPair,
)
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.pooling import SECTION

# A checkpoint may have its prompt for a role under any of these names.
_ROLES = {
    "query": ("query",),
    "document": ("document", "passage", "corpus"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
}
_CHARS_PER_INPUT = 32
_CHARS_PER_TIKTOKEN_ID = 16  # Each spells several, which are then tokenized twice.


@dataclass(frozen=True, slots=True)
class ValidPooling:
    """All that is needed to run one request."""

    request: PoolingRequest
    sequences: Sequence[Encoded]
    finish: Finish
    fingerprint: str
    notices: tuple[str, ...] = ()


class PoolingValidator:
    """`cost` is quick. `validate` may be slow, and may run on any thread."""

    def __init__(
        self,
        bundle: ModelBundle,
        model: Architecture,
        config: RequestConfig,
        vocabulary: Vocabulary,
    ) -> None:
        assert model.pooling
        if config.sys_prompt:
            raise ConfigError(
                f"sys_prompt is for a model that generates; {bundle.model.name} pools"
            )
        self._name = config.names_of(bundle.model.name)[0]
        self._pooling = pooling = model.pooling
        self._width = model.output_size
        self._encoder = InputEncoder(bundle, model, config.chat_template, vocabulary)
        encoding = config.tiktoken_encoding
        self._tiktoken = None if encoding is None else TiktokenIds(encoding)
        tasks: tuple[PoolingTask, ...] = ("classify" if pooling.labels else "embed", "score")
        self.info = PoolingInfo(
            tasks if len(pooling.labels) <= 1 else tasks[:1],
            pooling.dimensions or self._width,
            pooling.labels,
            tuple(pooling.prompts),
        )

    def cost(self, request: PoolingRequest) -> int:
        """The work of validating, in characters to tokenize. It refuses too many inputs."""
        inputs = request.inputs
        if not isinstance(inputs, list | tuple) or isinstance(inputs, TextPair) or not inputs:
            raise invalid("inputs", "must be a list of at least one input")
        check_length("inputs", inputs, limits.MAX_POOLED_INPUTS)
        each = _CHARS_PER_INPUT + _size(request.instruction)
        chars = each * len(inputs) + sum(map(_size, inputs))
        if chars > limits.MAX_POOLED_CHARS:
            problem = f"have {chars} characters in all; the limit is {limits.MAX_POOLED_CHARS}"
            raise invalid("inputs", problem)
        if self._tiktoken:
            ids = (given for given in inputs if not isinstance(given, str | TextPair))
            chars += _CHARS_PER_TIKTOKEN_ID * sum(map(_size, ids))
        return chars

    def validate(self, request: PoolingRequest, context: int, fingerprint: str) -> ValidPooling:
        """For sequences of at most `context` tokens."""
        if request.task not in self.info.tasks:
            served = " and ".join(self.info.tasks)
            raise invalid(
                "model", f"{self._name!r:.200} cannot {request.task!s:.20}; it can {served}"
            )
        for number, given in enumerate(request.inputs):
            if request.task != "classify" and isinstance(given, TextPair) != (
                request.task == "score"
            ):
                wanted = "a pair of texts" if request.task == "score" else "text or token ids"
                raise invalid(f"inputs[{number}]", f"must be {wanted}")
        if self._tiktoken:
            request = replace(request, inputs=self._tiktoken.as_texts(request.inputs))
        prompt, pairs = self._prompt(request), list[tuple[int, int]]()
        if request.task == "score" and not self._pooling.labels:
            items, pairs = self._halves(request, prompt)
        else:
            items = [Item(number, given, prompt) for number, given in enumerate(request.inputs)]
        if len(items) * self._width > limits.MAX_POOLED_VALUES:
            most = limits.MAX_POOLED_VALUES // self._width
            raise invalid("inputs", f"are {len(items)}; the limit for this model is {most}")
        finish, fitting = self._finish(request, pairs), _fitting(request, context)
        sequences = self._encoder.encode(items, fitting)
        return ValidPooling(request, sequences, finish, fingerprint, self._doubts(request))

    def _doubts(self, request: PoolingRequest) -> tuple[str, ...]:
        """Another tokenizer's ids mean other words here, and would give a vector of nonsense."""
        unframed = map(self._encoder.is_unframed, request.inputs)
        number = next((number for number, is_so in enumerate(unframed) if is_so), None)
        if number is None or not request.add_special_tokens:
            return ()
        problem = (
            "has token ids without this model's special tokens, so they may be another "
            f"tokenizer's; {SEND_TEXT}, or set add_special_tokens=false if they are meant"
        )
        if request.refuse_unframed_ids:
            raise invalid(f"inputs[{number}]", problem)
        return (f"an input {problem}",)

    def _prompt(self, request: PoolingRequest) -> str:
        prompts, name = self._pooling.prompts, request.prompt_name
        if request.instruction is not None:
            if name is not None:
                raise invalid("instruction", "cannot be given beside prompt_name")
            return check_text("instruction", request.instruction, limits.MAX_INSTRUCTION_CHARS)
        if name is not None and check_text("prompt_name", name) not in (*prompts, *_ROLES):
            known = ", ".join(dict.fromkeys((*_ROLES, *prompts)))
            raise invalid("prompt_name", f"must be one of {known}")
        return self._named_prompt(name)

    def _named_prompt(self, name: str | None) -> str:
        """A role that has no prompt of its own gets the default one, if there is one."""
        prompts, default = self._pooling.prompts, self._pooling.default_prompt
        names = (*_ROLES.get(name or "", (name,)), default)
        return next((prompts[each] for each in names if each is not None and each in prompts), "")

    def _halves(
        self, request: PoolingRequest, prompt: str
    ) -> tuple[list[Item], list[tuple[int, int]]]:
        """An embedder scores by cosine. Each distinct query and document is embedded once."""
        is_given = request.instruction is not None or request.prompt_name is not None
        prompts = (
            prompt if is_given else self._named_prompt("query"),
            self._named_prompt("document"),
        )
        items: list[Item] = []
        places: dict[tuple[str, str], int] = {}

        def place(number: int, text: object, prompt: str) -> int:
            key = (check_text(f"inputs[{number}]", text), prompt)
            if key not in places:
                places[key] = len(items)
                items.append(Item(number, *key))
            return places[key]

        return items, [
            (place(number, pair[0], prompts[0]), place(number, pair[1], prompts[1]))
            for number, pair in enumerate(request.inputs)
        ]

    def _finish(self, request: PoolingRequest, pairs: list[tuple[int, int]]) -> Finish:
        pooling, width, activates = self._pooling, self.info.width, self._pooling.activates
        if request.dimensions is not None:
            if pooling.labels:
                raise invalid("dimensions", "is only for a model that embeds")
            width = check_integer("dimensions", request.dimensions, 1, self._width)
        if request.use_activation is not None:
            activates = check_flag("use_activation", request.use_activation)
        return Finish(width, pooling.activation if activates else None, pairs)


def pooling_validator(
    bundle: ModelBundle, config: RequestConfig, vocabulary: Vocabulary
) -> PoolingValidator | None:
    """None for a model that generates."""
    if SECTION not in bundle.model.hf_config:
        if config.tiktoken_encoding is not None:
            name = bundle.model.name
            raise ConfigError(f"tiktoken_encoding is for a model that pools; {name} generates")
        return None
    return PoolingValidator(bundle, describe(bundle.model.hf_config), config, vocabulary)


def _size(given: PoolingInput | None) -> int:
    if isinstance(given, TextPair):
        return sum(map(_size, given))
    return len(given) if isinstance(given, Sized) else 0


def _fitting(request: PoolingRequest, context: int) -> Fitting:
    keep = request.truncate_prompt_tokens
    if keep is not None and not check_integer("truncate_prompt_tokens", keep, -1, 2**31 - 1):
        raise invalid("truncate_prompt_tokens", "must be -1, or at least 1")
    if request.truncation_side not in ("left", "right"):
        raise invalid("truncation_side", "must be left or right")
    return Fitting(
        limit=context if keep is None or keep == -1 else min(keep, context),
        truncates=keep is not None,
        drops_start=request.truncation_side == "left",
        add_special_tokens=check_flag("add_special_tokens", request.add_special_tokens),
    )
