"""The real engine over a model that costs nothing. No torch, no clock, no threads."""

import zlib
from array import array
from collections import deque

import numpy as np

from lockstep.kernels.inputs import RowStatus, Samples, StepLimits
from lockstep.protos.sequences import Scoring
from lockstep.workers.engine.engine import Engine
from lockstep.workers.engine.pipeline import PipelineEngine, PipelineScheduler
from lockstep.workers.engine.sampling.randomness import random_key, uniform
from lockstep.workers.engine.scheduling.scheduler import Scheduler
from lockstep.workers.engine.step.picks import TokenRange

VOCAB_SIZE = 64
EOS = 0
POISON = VOCAB_SIZE  # never sampled; from this token on, a sequence's logits are not finite


def _digest(tokens):
    return zlib.crc32(array("i", tokens).tobytes())


def _shift(adapter):
    """What an adapter, whose digest is a number, adds to the K and V of each token."""
    return 1000 * int(adapter.digest) if adapter else 0


def _adapted(tokens, adapter):
    return [token + _shift(adapter) for token in tokens] if adapter else tokens


def _next_token(context, point):
    return (_digest(context) + int(point * VOCAB_SIZE)) % VOCAB_SIZE


def expected_output(submission, max_sequence_tokens=10**9):
    """The whole output of a submission that uses seeds, stops and `max_tokens` only."""
    if isinstance(submission.task, Scoring):
        return ()
    sampling, tokens = submission.task, list(submission.prompt.ids)
    stops = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else (EOS,))}
    key, start = random_key(sampling.seed, submission.choice), len(tokens)
    while len(tokens) < min(start + sampling.max_tokens, max_sequence_tokens):
        point = uniform(key, len(tokens)) if sampling.temperature else 0
        tokens.append(_next_token(_adapted(tokens, submission.prompt.adapter), point))
        if tokens[-1] in stops:
            break
    return tuple(tokens[start:])


def expected_logprob(context, adapter=None):
    """The logprob of whatever token follows `context`."""
    return -float(_digest(_adapted(context, adapter)) % 1024)


class FakeModel:
    """An `Executor` whose "K and V" are the tokens themselves.

    Its next token is a hash of the context as read back through the page table, so any fault in
    paging or sharing changes the output. It ignores edits and masks.
    """

    def __init__(self, limits):
        self.limits = limits
        self.pages = {}
        self.batches = 0
        self.launched = deque()  # as a pipeline, the batches that are in earlier stages
        self._adapters = {}  # by slot
        self._contexts = []

    def load_adapter(self, slot, adapter):
        assert not self.launched, "the ranks agree on the outcome over the pipeline's own links"
        self._adapters[slot] = adapter
        return None if _shift(adapter) else "it is broken"

    def forward(self, inputs):
        limits, size = self.limits, self.limits.page_size
        starts, tokens = inputs.seq_starts.tolist(), inputs.token_ids.tolist()
        assert 0 < len(tokens) <= limits.max_tokens
        assert len(inputs.seq_lens) <= limits.max_seqs
        assert len(inputs.logit_rows) <= limits.max_logit_rows
        assert inputs.page_table.shape[1] <= limits.max_pages_per_seq
        assert not self.launched or self.launched.popleft() is inputs
        if inputs.adapter_slots is not None:
            slots = inputs.adapter_slots.repeat(np.diff(starts)).tolist()
            tokens = [t + _shift(self._adapters.get(s)) for t, s in zip(tokens, slots, strict=True)]
        places = []
        for s, (length, table) in enumerate(
            zip(inputs.seq_lens.tolist(), inputs.page_table.tolist(), strict=True)
        ):
            places += [(table, p) for p in range(length - starts[s + 1] + starts[s], length)]
        for token, (table, position) in zip(tokens, places, strict=True):
            self.pages.setdefault(table[position // size], [-1] * size)[position % size] = token
        self._contexts = [self._read(*places[row]) for row in inputs.logit_rows.tolist()]
        self.batches += 1

    def sample(self, inputs):
        rows, width = len(self._contexts), int(inputs.num_logprobs.max(initial=0))
        assert len(inputs.uniform) == rows
        picked = list(map(_next_token, self._contexts, inputs.uniform.tolist()))
        status = [RowStatus.NOT_FINITE if POISON in c else RowStatus.OK for c in self._contexts]
        return Samples(
            token_ids=np.where(inputs.forced_ids >= 0, inputs.forced_ids, picked).astype(np.int32),
            status=np.array(status, np.int32),
            logprobs=np.array(list(map(expected_logprob, self._contexts)), np.float32),
            ranks=np.ones(rows, np.int32),
            top_ids=np.zeros((rows, width), np.int32),
            top_logprobs=np.zeros((rows, width), np.float32),
        )

    def _read(self, table, position):
        pages = table[: position // self.limits.page_size + 1]
        return [token for page in pages for token in self.pages[page]][: position + 1]


def fake_limits(page_size=4, max_seqs=8, max_tokens=32, max_logit_rows=None, max_model_len=256):
    max_logit_rows = max_logit_rows or max_tokens
    max_seqs = min(max_seqs, max_tokens, max_logit_rows)
    return StepLimits(
        max_tokens, max_seqs, max_logit_rows, -(-max_model_len // page_size), page_size
    )


def fake_engine(
    num_pages=64,
    limits=None,
    *,
    prefix_caching=True,
    model=None,
    clock=lambda: 0.0,
    depth=1,
    max_loras=0,
    **options,
):
    """An `Engine` to drive by hand: `submit`, `abort`, and `step` while it `has_work`."""
    limits = limits or fake_limits()
    model, pool = model or FakeModel(limits), (limits, num_pages, prefix_caching, max_loras)
    if depth > 1:
        options |= {"launch": model.launched.append, "depth": depth}
    if max_loras:
        options["load_adapter"] = model.load_adapter
    return (PipelineEngine if depth > 1 else Engine)(
        model,
        PipelineScheduler(*pool, depth=depth) if depth > 1 else Scheduler(*pool),
        TokenRange(VOCAB_SIZE + 1, (EOS,)),
        limits.max_pages_per_seq * limits.page_size,
        clock=clock,
        **options,
    )
