"""Requests that mix grammars, pictures, adapters and sampling, in a form that any API can send."""

import asyncio
import contextlib
import json
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lockstep import SamplingParams
from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.options.args import ServerArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.text.pooling import PoolingRequest, paired
from lockstep.protos.text.requests import ChatPrompt, Request
from lockstep.protos.text.sampling import StructuredOutputsParams
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.loading.version import fingerprint_of
from tests.support import pictures
from tests.support.backends import RecordingObserver, read_all
from tests.support.together import models

TENANTS, ADMIN = ("ann", "bob"), "admin"
MOST_TOKENS = 32  # in a reply
GENERATING_APIS = ("grpc", "completions", "chat", "responses", "messages")
POOLING_APIS = ("grpc score", "score", "rerank", "grpc embed", "embeddings")
REGEX = "[a-e]{3}(Hello|there)[0-9]{1,2}"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "Paris", "fox"]}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOL = {"name": "f", "description": "Notes it.", "parameters": SCHEMA}

# Prompts share this much or less, and it is longer than any of the models' windows.
_STEM = "Hello there, the quick brown fox jumps over the lazy dog. The future of AI is here. " * 3
_FEW_TOKENS = [pictures.picture_tokenizer().token_to_id(letter) for letter in "abc"]
_NO_SPACES = {pictures.picture_tokenizer().encode(space).ids[0]: -100 for space in " \t\r\n"}
_SENDERS = (*TENANTS, ADMIN)  # Only the last one's system prompt is pinned.
_SAMPLING = [
    {"temperature": 0.0},
    {"temperature": 8.0},  # The seed all but decides each token, so any drafter guesses well.
    {"temperature": 1.0, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
]
_SEVERAL = [{"n": 2, "temperature": 1.0}, {"n": 2, "temperature": 0.0, "use_beam_search": True}]


@dataclass(frozen=True)
class Ask:
    api: str
    who: str
    text: str
    model: str | None = None  # an adapter's name
    stream: bool = False
    grammar: str | None = None  # "regex", "schema" or "tool"
    pictures: tuple = ()  # each one's width, height and seed
    sampling: dict = field(default_factory=dict)

    @property
    def is_chat(self):
        return self.api != "completions"

    @property
    def texts(self):
        """The inputs of a model that pools."""
        return [self.text, self.text[:40], f"{self.text} And so?"]

    def picture_files(self):
        return [pictures.file_of(pictures.noise(*each)) for each in self.pictures]

    def prompt(self):
        if not self.is_chat:
            return self.text
        messages = pictures.asking(self.text, *map(pictures.url_part, self.picture_files()))
        if self.grammar != "tool":
            return ChatPrompt(messages)
        choice = {"type": "function", "function": {"name": TOOL["name"]}}
        return ChatPrompt(messages, [{"type": "function", "function": TOOL}], choice)

    def params(self):
        constraint = {"regex": {"regex": REGEX}, "schema": {"json": SCHEMA}}.get(self.grammar)
        constraint = constraint and StructuredOutputsParams(**constraint)
        return SamplingParams(**self.sampling, logprobs=0, structured_outputs=constraint)


class Answer(NamedTuple):
    """All that every API tells of a reply. A call's arguments stand for its text."""

    texts: list
    numbers: list | None  # each choice's logprobs, or each input's values, where an API has them
    prompt_tokens: int
    completion_tokens: int
    fingerprint: str

    def as_told_by(self, api):
        """Anthropic's API has no logprobs, and the Responses API none for a call."""
        is_call = self.texts[:1] and isinstance(self.texts[0], dict)
        is_mute = api == "messages" or (api == "responses" and is_call)
        return self._replace(numbers=None) if is_mute else self


def floats(values):
    """JSON spells a float32 in more than one way."""
    return np.asarray(values, np.float32).tolist()


def draw_asks(rng, family, adapters=()):
    """One for each API of the model's, in any order."""
    if pooling := models.architecture_of(family).pooling:
        apis = POOLING_APIS[: 3 if pooling.labels else None]
        asks = [Ask(api, rng.choice(_SENDERS), _text(rng)) for api in apis]
    else:
        asks = [_generating(rng, api, family, adapters) for api in GENERATING_APIS]
    return rng.sample(asks, len(asks))


def _text(rng):
    return f"{_STEM[: rng.choice([70, 140, 200])]} {rng.randrange(1000)}"


def _generating(rng, api, family, adapters):
    is_chat, shown = api != "completions", ()
    grammar = rng.choice([None, None, None, "regex", "schema", "tool" if is_chat else "regex"])
    sampling = {"seed": rng.randrange(1000), "max_tokens": MOST_TOKENS, **rng.choice(_SAMPLING)}
    if grammar:
        sampling["logit_bias"] = _NO_SPACES
    else:
        sampling |= {"max_tokens": 9, "ignore_eos": True}
        if api in ("grpc", "completions") and rng.random() < 0.4:
            sampling = {"seed": 1, "max_tokens": 4, "ignore_eos": True, **rng.choice(_SEVERAL)}
        elif rng.random() < 0.5:  # With so few tokens a reply repeats itself, and drafts are kept.
            sampling["allowed_token_ids"] = _FEW_TOKENS
        if api == "grpc" and rng.random() < 0.3:
            sampling["prompt_logprobs"] = 0
    if is_chat and models.takes_pictures(family):
        sizes = [(30, 30, 0), (30, 30, 1), (100, 24, 0), (70, 90, 0)]
        shown = tuple(rng.sample(sizes, rng.randint(0, 2)))
    stream = rng.random() < 0.5 and "use_beam_search" not in sampling
    model = rng.choice([None, *adapters])
    return Ask(api, rng.choice(_SENDERS), _text(rng), model, stream, grammar, shown, sampling)


def answer_of(reply):
    """Of a `ReplyCollector`."""
    texts = [
        json.loads(c.tool_calls[0].arguments) if c.tool_calls else c.text for c in reply.choices
    ]
    scored = [zip(c.token_ids, c.logprobs, strict=True) for c in reply.choices]
    if reply.prompt.logprobs:
        scored.append(zip(reply.prompt.token_ids[1:], reply.prompt.logprobs[1:], strict=True))
    numbers = [floats([top[token].logprob for token, top in each]) for each in scored]
    usage = reply.usage
    return Answer(texts, numbers, usage.prompt_tokens, usage.completion_tokens, reply.fingerprint)


def pooling_request(ask, model=None):
    if "embed" in ask.api:
        return PoolingRequest(uuid.uuid4().hex, "embed", ask.texts, model)
    return PoolingRequest(uuid.uuid4().hex, "score", paired("Who?", ask.texts, "documents"), model)


def pooled_answer(reply):
    numbers = [np.frombuffer(value, "<f4").tolist() for value in reply.values]
    return Answer([], numbers, reply.prompt_tokens, 0, reply.system_fingerprint)


def plain_answers(options, asks):
    """With no door and no router, on one rank, one request at a time."""
    config = cluster_config(ServerArgs(**options, num_threads=1))
    bundle = resolve_bundle(config.model)
    fingerprint = fingerprint_of(bundle, config.group, config.requests)

    async def answer(layer, ask):
        if ask.api in POOLING_APIS:
            return pooled_answer(await layer.pool(pooling_request(ask)))
        stream = await layer.start(Request("r", ask.prompt(), ask.params(), ask.model))
        return answer_of(await read_all(stream))

    async def answer_all(backend):
        observer = RecordingObserver()
        layer = RequestLayer(bundle, config.requests, backend, observer, None, lambda: fingerprint)
        with contextlib.closing(layer):
            return [(await answer(layer, ask)).as_told_by(ask.api) for ask in asks]

    with contextlib.closing(EmbeddedBackend(bundle, config.group)) as backend:
        return asyncio.run(answer_all(backend))
