"""A scripted `TokenBackend`, so that all above the engine is tested without a model.

served = scripted_layer("Hello there")        # every choice says this, then EOS
reply = await collect(served.layer, "Hi", max_tokens=8)
served.backend.live, served.observer.records  # what is running, and what was counted
"""

import asyncio
import functools
import itertools
from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lockstep.cluster.requests.layer import RequestLayer
from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos.config import ModelConfig, RequestConfig
from lockstep.protos.errors import LockstepError
from lockstep.protos.model import ModelBundle, ResolvedModel, TokenizerSpec
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.tokens.sequences import (
    Scoring,
    SequenceUpdate,
    TokenLogprobs,
    TokenSampling,
)

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "Hello there, the quick brown fox jumps over the lazy dog. The future of AI is here.",
    'ABC DEF GHIJ {"name": "weather", "arguments": {"city": "Paris"}} café 日本語 😀😁',
]


@functools.cache
def byte_level_tokenizer():
    """A GPT-2 style tokenizer of about 350 tokens, some of which are parts of characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=350,
        special_tokens=["<|im_end|>", "<|im_start|>", "[TOOL_CALLS]", "<|python_tag|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


FINGERPRINT = "fp_scripted"


def scripted_bundle(
    tokenizer=None, *, chat_template=CHAT_TEMPLATE, max_model_len=2048, eos="<|im_end|>", bos=None
):
    """A model named "scripted" that has a real tokenizer and no weights."""
    tokenizer = tokenizer or byte_level_tokenizer()
    eos_id = tokenizer.token_to_id(eos)
    model = ResolvedModel(
        ModelConfig("scripted"),
        "scripted",
        {},
        "float32",
        tokenizer.get_vocab_size(),
        max_model_len,
        (eos_id,),
    )
    templates = {"default": chat_template} if chat_template else {}
    special = {"eos_token": eos} | ({"bos_token": bos} if bos else {})
    spec = TokenizerSpec(tokenizer.to_str(), templates, special, eos_id)
    return ModelBundle(model, spec, version="scripted")


class ScriptedBackend:
    """Plays `script` for every sequence, and then EOS.

    A script is a text, token ids, or a function from a `Submission` to either. Ids may be endless,
    and a `LockstepError` among them fails the sequence there. Under `ignore_eos` a script repeats.
    Grammars and the sampling options are recorded in `submissions`, and not applied.
    """

    def __init__(self, bundle, script="Hello there", *, tokens_per_update=1, step_s=0.0):
        self.script = script
        self.tokens_per_update = tokens_per_update
        self.step_s = step_s
        self.max_sequence_tokens = bundle.model.max_model_len
        self.fingerprint = FINGERPRINT
        self.cached_tokens = 0
        self.refusal = None  # an error for `submit` to raise
        self.gate = asyncio.Event()  # clear it to hold every sequence before its next update
        self.gate.set()
        self.submissions = []
        self.aborted = []
        self.live = {}
        self._model = bundle.model
        self._tokenizer = Tokenizer.from_str(bundle.tokenizer.tokenizer_json)

    def submit(self, submissions, sink, *, admitted=False):
        if self.refusal is not None and not admitted:
            raise self.refusal
        self.submissions += submissions
        for submission in submissions:
            self.live[submission.sequence_id] = asyncio.ensure_future(self._play(submission, sink))

    def abort(self, sequence_ids):
        for sequence_id in sequence_ids:
            if (task := self.live.pop(sequence_id, None)) is not None:
                self.aborted.append(sequence_id)
                task.cancel()

    async def _play(self, submission, sink):
        updates = self._updates(submission)
        while submission.sequence_id in self.live:
            await asyncio.sleep(self.step_s)
            await self.gate.wait()
            update = next(updates)
            if update.finish is not None:
                del self.live[submission.sequence_id]
            sink(update)

    def _tokens(self, submission):
        script = self.script(submission) if callable(self.script) else self.script
        if isinstance(script, str):
            script = self._tokenizer.encode(script, add_special_tokens=False).ids
        if submission.task.ignore_eos:
            script = itertools.cycle(script)
        tokens = itertools.chain(script, itertools.repeat(self._model.eos_token_ids[0]))
        return itertools.islice(tokens, len(submission.output_ids), None)

    def _updates(self, submission):
        rules, tokens = submission.task, ()
        if isinstance(rules, Scoring):
            rules = TokenSampling(0, prompt_logprobs=rules.prompt_logprobs)
        else:
            tokens = self._tokens(submission)
        endings = {*rules.stop_token_ids, *(() if rules.ignore_eos else self._model.eos_token_ids)}
        left = rules.max_tokens - len(submission.output_ids)
        for step in itertools.count(1):
            update = SequenceUpdate(submission.sequence_id, submission.attempt, ())
            for token in itertools.islice(tokens, min(self.tokens_per_update, left)):
                if isinstance(token, LockstepError):
                    update.finish, update.error = "error", token
                    break
                update.token_ids += (token,)
                if token in endings:
                    update.finish = "stop"
                    break
            left -= len(update.token_ids)
            update.finish = update.finish or (None if left else "length")
            update.logprobs = self._scores(update.token_ids, rules.logprobs)
            if step == 1:
                prompt = submission.prompt.ids[1:]
                update.prompt_logprobs = self._scores(prompt, rules.prompt_logprobs)
            update.cached_tokens = self.cached_tokens
            update.scheduler_s, update.forward_s, update.execute_s = (
                step * seconds for seconds in (1e-7, 2e-7, 3e-7)
            )
            yield update

    def _scores(self, token_ids, top):
        """Each scripted token is the likeliest, at -(1 + id / 1000), and the next ids follow."""
        if top is None:
            return None
        return tuple(
            TokenLogprobs(
                -(1 + token / 1000),
                1,
                tuple((token + rank) % self._model.vocab_size for rank in range(top)),
                tuple(-(1 + token / 1000) - rank for rank in range(top)),
            )
            for token in token_ids
        )


@dataclass
class RecordingObserver:
    """A `RequestObserver` that keeps what it is told."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    gaps_s: list = field(default_factory=list)
    records: list = field(default_factory=list)

    def count_prompt(self, tokens):
        self.prompt_tokens += tokens

    def count_generated(self, tokens, gap_s):
        self.generated_tokens += tokens
        self.gaps_s.append(gap_s)

    def finish(self, record):
        self.records.append(record)


@dataclass
class Served:
    """A request layer and the parts behind it."""

    layer: RequestLayer
    backend: ScriptedBackend
    observer: RecordingObserver
    bundle: ModelBundle


def scripted_layer(script="Hello there", config=RequestConfig(), bundle=None, **backend_options):  # noqa: B008
    """A real request layer over a `ScriptedBackend`."""
    bundle = bundle or scripted_bundle()
    backend, observer = ScriptedBackend(bundle, script, **backend_options), RecordingObserver()
    layer = RequestLayer(bundle, config, backend, observer, fingerprint=lambda: backend.fingerprint)
    return Served(layer, backend, observer, bundle)


_request_ids = itertools.count()


async def read_all(stream):
    """The stream's whole reply, with the deltas that made it in `.deltas`."""
    reply = ReplyCollector()
    reply.deltas = []
    try:
        async for delta in stream:
            reply.add(delta)
            reply.deltas.append(delta)
    finally:
        stream.close()
    return reply


async def collect(service, prompt="Hi", **options):
    """The whole reply of a `RequestService` to one prompt, under these `SamplingParams`."""
    params = SamplingParams(**{"max_tokens": None, **options})
    return await read_all(await service.start(Request(f"r{next(_request_ids)}", prompt, params)))
