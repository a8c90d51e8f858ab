"""The real engine over a model that costs nothing. No torch, no clock, no threads."""

import zlib
from array import array
from collections import Counter, deque
from dataclasses import replace

import numpy as np

from lockstep.kernels.inputs import RowStatus, Samples, StepLimits
from lockstep.protos.tokens.sequences import Scoring
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.engine import Engine, engine_depth
from lockstep.workers.engine.sampling.randomness import random_key, uniform
from lockstep.workers.engine.scheduling.replays import with_room_for_replays
from lockstep.workers.engine.scheduling.scheduler import Scheduler
from lockstep.workers.engine.step.picks import TokenRange
from lockstep.workers.engine.step.plan import fill_placeholders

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

    As real K and V do, a page depends on its layers and on all the tokens before it. So it holds
    its table's number and those tokens too, and every page in a table's window must have the
    right ones. A window is at least 2, so that a token sees the one before it.

    With `state_slots` it is a hybrid, whose state is all the tokens so far. That must agree with
    its pages, and a step must keep the rules of `StepInputs` on who reads and writes a slot.
    """

    def __init__(self, limits, windows=(None,), state_slots=0):
        self.states = [None] * state_slots
        self.limits = limits
        self.windows = windows
        self.pages = {}  # each is (table, the tokens before it, its own tokens)
        self.batches = 0
        self.launched = deque()  # as a pipeline, the batches that are in earlier stages
        self._adapters = {}  # by slot
        self._contexts = []
        self._samples = None  # of the latest batch

    def load_adapter(self, slot, adapter):
        assert not self.launched, "the ranks agree on the outcome over the pipeline's own links"
        self._adapters[slot] = adapter
        return None if _shift(adapter) else "it is broken"

    def forward(self, inputs):
        if inputs.fed_rows is not None:
            inputs = fill_placeholders(inputs, self._samples)
        self._samples = None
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
        assert len(self.windows) == 1 + len(
            () if inputs.more_tables is None else inputs.more_tables
        )
        lengths = inputs.seq_lens.tolist()
        places = [
            (s, position)
            for s, length in enumerate(lengths)
            for position in range(length - starts[s + 1] + starts[s], length)
        ]
        tables = [inputs.table(t).tolist() for t in range(len(self.windows))]
        for t, table in enumerate(tables):
            for token, (s, position) in zip(tokens, places, strict=True):
                self._write(t, table[s], position, token)
        contexts = [self._through(tables[0][s], length - 1) for s, length in enumerate(lengths)]
        for t, (table, window) in enumerate(zip(tables, self.windows, strict=True)):
            for s, context in enumerate(contexts):
                first = max(0, places[starts[s]][1] + 1 - window) // size if window else 0
                for index in range(first, -(-len(context) // size)):
                    owner, before, own = self.pages[table[s][index]]
                    seen = context[: (index + 1) * size]
                    assert owner == t and (*before, *own)[: len(seen)] == seen, "a wrong page"
        if self.states:
            self._recur(inputs, tokens, contexts)
        wanted = (places[row] for row in inputs.logit_rows.tolist())
        self._contexts = [contexts[s][: position + 1] for s, position in wanted]
        self.batches += 1
        self.hidden = (contexts[s][: position + 1] for s, position in places)  # for a `FakeHead`

    def sample(self, inputs):
        rows, width = len(self._contexts), int(inputs.num_logprobs.max(initial=0))
        assert len(inputs.uniform) == rows
        picked = list(map(_next_token, self._contexts, inputs.uniform.tolist()))
        status = [RowStatus.NOT_FINITE if POISON in c else RowStatus.OK for c in self._contexts]
        self._samples = Samples(
            token_ids=np.where(inputs.forced_ids >= 0, inputs.forced_ids, picked).astype(np.int32),
            status=np.array(status, np.int32),
            logprobs=np.array(list(map(expected_logprob, self._contexts)), np.float32),
            ranks=np.ones(rows, np.int32),
            top_ids=np.zeros((rows, width), np.int32),
            top_logprobs=np.zeros((rows, width), np.float32),
        )
        return self._samples

    def fence(self):
        return lambda: None

    def _recur(self, inputs, tokens, contexts):
        starts, sources = inputs.seq_starts.tolist(), inputs.state_sources.tolist()
        targets, written = inputs.state_targets.tolist(), {}
        for s, source in enumerate(sources):
            state = self.states[source] if source >= 0 else ()
            for row in range(starts[s], starts[s + 1]):
                state = (*state, tokens[row])
                if (slot := targets[row]) >= 0:
                    assert slot not in written, "a slot is written twice"
                    readers = {other for other, read in enumerate(sources) if read == slot}
                    assert readers <= {s}, "a slot is read by one and written by another"
                    written[slot] = state
            assert state == contexts[s], "a wrong state"
        for slot, state in written.items():
            self.states[slot] = state

    def _write(self, table, pages, position, token):
        index, slot = divmod(position, self.limits.page_size)
        if slot == 0:
            before = self._through(pages, position - 1) if position else ()
            # A draft model fills again what a sharer has filled, and leaves the rest as it was.
            own = self.pages.get(pages[index], [[-1] * self.limits.page_size])[-1]
            self.pages[pages[index]] = (table, before, own)
        self.pages[pages[index]][-1][slot] = token

    def _through(self, pages, position):
        index, slot = divmod(position, self.limits.page_size)
        _, before, own = self.pages[pages[index]]
        return (*before, *own[: slot + 1])


class FakeHead(FakeModel):
    """A draft head whose hidden state, like the served `FakeModel`'s, is the tokens so far."""

    def __init__(self, served):
        super().__init__(served.limits)
        self._served = served

    def forward(self, inputs):
        starts, size, rows = inputs.seq_starts.tolist(), self.limits.page_size, []
        tokens = inputs.token_ids.tolist()
        for s, (length, pages) in enumerate(zip(inputs.seq_lens, inputs.page_table, strict=True)):
            for row in range(starts[s], starts[s + 1]):
                hidden, position = next(self._served.hidden), length - starts[s + 1] + row
                assert len(hidden) == position + 1, "the hidden state of another position"
                context = (*hidden, tokens[row] + hidden[0] // 1000 * 1000)  # as its adapter shifts
                self.pages[pages[position // size], position % size] = context
                rows.append((context, pages))
        self._contexts = []
        for context, pages in (rows[row] for row in inputs.logit_rows):
            for at in range(len(context) - 1):
                assert self.pages[pages[at // size], at % size] == context[: at + 2], "a wrong page"
            self._contexts.append(context)
        self._served.hidden = iter(self._contexts)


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
    windows=(None,),
    padding=1.0,
    speculate=None,
    state_slots=0,
    lookahead=0,
    caps_sequences=True,
    **options,
):
    """An `Engine` to drive by hand: `submit`, `abort`, and `step` while it `has_work`.

    `depth` is the number of stages. `speculate` makes a `Speculator` from the cache manager.
    """
    limits = replace(limits or fake_limits(), page_tables=len(windows))
    audits = "check_weights" in options
    model = model or FakeModel(with_room_for_replays(limits) if audits else limits, windows)
    if state_slots:
        model.states = [None] * (state_slots + audits)
    in_flight = engine_depth(depth, options.get("background", False), bool(speculate))
    table_pages = int(num_pages * len(windows) / padding)
    layout = PoolLayout(limits, num_pages, table_pages, windows, in_flight, state_slots, lookahead)
    cache = CacheManager(replace(layout, caps_sequences=caps_sequences), prefix_caching)
    return Engine(
        model,
        Scheduler(cache, max_loras, depth),
        TokenRange(VOCAB_SIZE + 1, (EOS,)),
        limits.max_pages_per_seq * limits.page_size,
        speculator=speculate(cache) if speculate else None,
        load_adapter=model.load_adapter if max_loras else None,
        launch=model.launched.append if depth > 1 else None,
        clock=clock,
        **options,
    )


def check_pages(engine):
    """Between steps: no page or slot is lost or miscounted, or kept far past its window."""
    scheduler, held = engine._scheduler, Counter()
    pool, layout = scheduler.cache.pool, scheduler.cache.layout
    size, tables = layout.limits.page_size, len(layout.windows)
    borrower, lent = scheduler.cache._borrower, 0
    for sequence in filter(None, (*scheduler.running, *scheduler.admission.paused, borrower)):
        assert sequence.planned - sequence.computed >= 0
        assert sequence.planned - sequence.computed <= (layout.depth - 1) * layout.limits.max_tokens
        for table, window in enumerate(layout.windows):
            pages = sequence.pages[table::tables]
            gone = max(0, sequence.computed - window) // size if window else 0
            assert not any(pages[:gone]), "a page that has left its window is still in the table"
            held.update(pages[gone:])
            lent += len(pages[gone:]) if sequence is borrower else 0
    attempts = scheduler.cache.moves.loads._attempts if scheduler.cache.moves else ()
    for attempt in attempts:
        held.update([*attempt.shared, *attempt.load.spare_pages])
    assert len(scheduler.running) <= layout.limits.max_seqs
    assert scheduler.running == sorted(scheduler.running, key=lambda sequence: sequence.rank)
    counted = {page: count for page, count in enumerate(pool._references) if count}
    assert counted == held, "a page is lost, or is held after it was given back"
    assert engine.load.used_pages == -(-(len(held) - lent) * layout.num_pages // pool.num_pages)
    assert pool.available + len(pool._pinned | held.keys()) == pool.num_pages
    if scheduler.cache.states:
        holders = {*scheduler.running, *scheduler.admission.paused}
        _check_slots(scheduler.cache.states, holders, [x.load.spare_slot for x in attempts])


def _check_slots(states, holders, loading):
    assert states._holdings.keys() == holders, "slots and pages have different holders"
    pool, held = states.pool, Counter(loading)
    for holding in states._holdings.values():
        assert pool._references[holding.own] == 1 and holding.own not in pool._key_of
        held.update({holding.own, holding.source} - {-1})
        held.update(holding.unsettled.values())
    counted = {slot: count for slot, count in enumerate(pool._references) if count}
    assert counted == held, "a slot is lost, or is held after it was given back"
    assert pool.available + len(pool._pinned | held.keys()) == pool.num_pages
    assert len(states._temporary) <= len(holders)
