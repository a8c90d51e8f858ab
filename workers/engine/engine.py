"""The engine's step: plan, execute, apply."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from lockstep.kernels.inputs import Float32s, PendingSamples, StepInputs
from lockstep.protos.errors import GenerationError, LockstepError
from lockstep.protos.model import Adapter
from lockstep.protos.tokens.sequences import (
    NOT_FINITE_MARK,
    GroupCapacity,
    GroupLoad,
    PagePurge,
    SequenceUpdate,
    StepReport,
    Submission,
)
from lockstep.workers.architectures.towers.layout import Encoding
from lockstep.workers.engine.intake import Abilities, Intake
from lockstep.workers.engine.sampling.grammar import GrammarCompiler
from lockstep.workers.engine.scheduling.scheduler import Scheduler
from lockstep.workers.engine.speculation.speculator import Speculator
from lockstep.workers.engine.step.apply import NotFiniteError, SampledRows, apply_work, update_of
from lockstep.workers.engine.step.executor import Executor
from lockstep.workers.engine.step.picks import SamplingBatch, TokenRange, as_request_error
from lockstep.workers.engine.step.plan import (
    NO_ROWS,
    Plan,
    adapter_slots,
    mark_placeholders,
    pack_spans,
    span_of,
)
from lockstep.workers.engine.step.pooling import PooledRows, with_whole_inputs
from lockstep.workers.engine.step.sequence import Sequence
from lockstep.workers.engine.weight_checks import PartChecker, WeightChecks
from lockstep.workers.pages.neighbours import Access
from lockstep.workers.pages.store import PageStore


@dataclass(slots=True)
class PlannedStep:
    """A plan on its way through the executor."""

    plan: Plan
    inputs: StepInputs
    scheduler_s: float
    draft_s: float
    encodings: list[Encoding]  # the vision tower's work, which comes first and may be all
    launched_s: float = 0.0
    forwarded_s: float = 0.0
    samples: PendingSamples | None = None
    pooled: Callable[[], Float32s] | None = None  # in place of samples
    fence: Callable[[], None] | None = None  # waits for a step that has no samples to wait for


def engine_depth(stages: int, background: bool, speculates: bool) -> int:
    """How many steps to keep in flight: one for each stage, or two on a device that runs alone.

    The second is planned with placeholders for the first one's tokens, and a draft needs those.
    """
    return max(stages, 2 if background and not speculates else 1)


class Engine:
    """Generates tokens for one group. One thread at a time may use it.

    It plans until the cache layout's `depth` of steps are in flight, and then finishes the oldest.
    A lone stage in the `background` starts a step before it reads the tokens of the one before,
    and samples it afterwards, since penalties and grammars need those tokens.

    In a pipeline, `launch` starts a batch in the first stage, and the executor is the last. Every
    stage computes batches in the order of their plans, so pages may be shared, freed and used
    again while earlier batches are still on their way.

    It takes audits' work only if it is given `check_weights`. Its executor must then hold steps
    of `with_room_for_replays`.
    """

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        vocabulary: TokenRange,
        max_model_len: int,
        *,
        grammars: GrammarCompiler | None = None,
        speculator: Speculator | None = None,
        load_adapter: Callable[[int, Adapter], str | None] | None = None,
        check_weights: PartChecker | None = None,
        encode: Callable[[Encoding], None] | None = None,
        launch: Callable[[StepInputs], None] | None = None,
        open_store: Callable[[str, Access | None], PageStore] | None = None,
        background: bool = False,
        pools: bool = False,
        clock: Callable[[], float] = time.monotonic,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        limits, layout = scheduler.limits, scheduler.cache.layout
        longest = min(max_model_len, layout.longest_pages * limits.page_size)
        self.capacity = GroupCapacity(
            layout.num_pages, limits.page_size, limits.max_seqs, longest, bool(scheduler.pictures)
        )
        self.clock = clock
        self._executor: Executor | None = executor
        self._scheduler, self._admission = scheduler, scheduler.admission
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._speculator = speculator
        self._load_adapter = load_adapter
        self._check_weights, self._checks = check_weights, WeightChecks()
        self._background, self._pools = background, pools
        self._cache, self._open_store = scheduler.cache, open_store
        self._launch, self._encode = launch, encode
        self._depth = layout.depth
        self._on_close = on_close
        abilities = Abilities(
            pools=pools,
            has_adapters=load_adapter is not None,
            has_audits=check_weights is not None,
            check_pictures=scheduler.pictures.check if scheduler.pictures else None,
        )
        self._intake = Intake(vocabulary, longest, grammars, abilities)
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: deque[PlannedStep] = deque()
        self._updates: list[SequenceUpdate] = []
        self._owes_report = False

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything left to compute or to report."""
        unfinished = self._sequences or self._in_flight or self._checks.pending
        moves = self._cache.moves
        return bool(unfinished or self._updates or self._owes_report or (moves and moves.has_work))

    @property
    def load(self) -> GroupLoad:
        """The gauges and counters now."""
        return self._scheduler.load

    def open_pages(self, fingerprint: str, access: Access | None = None) -> None:
        """Start the tiers, and with `access` the copies between groups, before any submission."""
        if self._open_store:
            self._cache.attach(self._open_store(fingerprint, access))

    def step(self) -> StepReport | None:
        """Advance by one batch. None means that nothing could run yet."""
        in_flight, admission = self._in_flight, self._admission
        depth = self._depth
        if self._check_weights and self._checks.pending:
            if in_flight:  # the ranks compare their findings while no step is in flight
                depth = 0
            else:
                self._updates += self._checks.advance(self._check_weights)
                self._owes_report = True
        while len(in_flight) < depth:
            adapter = admission.wanted_adapter
            if adapter and (slot := admission.adapters.vacancy(admission.running)) is not None:
                if in_flight:  # an adapter is loaded while no step is in flight
                    break
                self._fetch_adapter(adapter, slot)
            if not (step := self._plan()):
                break
            self._start(step)
            in_flight.append(step)
        if not in_flight:
            return self._report(stepped=False)
        step = in_flight.popleft()
        if self._launch:
            self._forward(step)
            self._sample(step)
        self._apply(step)
        if in_flight and not self._launch:
            self._sample(in_flight[0])  # its penalties and masks needed the tokens just applied
        return self._report(stepped=True)

    def submit(self, submissions: Iterable[Submission], arrived_s: float | None = None) -> None:
        """Queue sequences. One that is here already is replaced only by a higher attempt."""
        arrived_s = self.clock() if arrived_s is None else arrived_s
        for submission in submissions:
            if known := self._sequences.get(submission.sequence_id):
                if submission.attempt <= known.submission.attempt:
                    continue
                self._remove(known)
            self._accept(submission, arrived_s)

    def abort(self, sequence_ids: Iterable[int]) -> None:
        """Free these sequences, with no further update. Unknown ids are ignored."""
        aborted = set(sequence_ids)
        for sequence_id in aborted:
            self._checks.pending.pop(sequence_id, None)
            if sequence := self._sequences.get(sequence_id):
                self._remove(sequence)
        self._updates = [u for u in self._updates if u.sequence_id not in aborted]
        self._owes_report = True

    def abort_all(self) -> None:
        """Free every sequence."""
        self._updates = []
        self.abort([*self._sequences, *self._checks.pending])

    def reset_prefix_cache(self, folder_too: bool = False) -> None:
        """Let no later sequence start from what has been computed so far."""
        self._cache.reset(folder_too)
        self._owes_report = True

    def close(self) -> None:
        """Stop the followers and let go of the model. Closing twice does nothing."""
        on_close, moves = self._on_close, self._cache.moves
        if moves:
            if moves.store.folder and self._speculator:  # a head has yet to follow the last step
                self._speculator.add_drafts([], self._scheduler)
            moves.close()
        self._cache.moves = self._open_store = None
        self._executor = self._speculator = self._on_close = None
        self._load_adapter = self._launch = self._check_weights = self._encode = None
        self._in_flight.clear()
        if self._grammars:
            self._grammars.close()
        if on_close:
            on_close()

    def _report(self, stepped: bool) -> StepReport | None:
        moves = self._cache.moves
        if not (stepped or self._updates or self._owes_report or (moves and moves.has_news)):
            return None
        prefixes = moves.take_news() if moves else None
        report = StepReport(tuple(self._updates), self.load, prefixes)
        self._updates, self._owes_report = [], False
        return report

    def _fetch_adapter(self, adapter: Adapter, slot: int) -> None:
        assert self._load_adapter
        fault = self._load_adapter(slot, adapter)
        self._admission.adapters.fill(slot, None if fault else adapter)
        if fault:
            for sequence in [
                s for s in self._sequences.values() if s.submission.prompt.adapter == adapter
            ]:
                self._fail(sequence, GenerationError(f"the adapter did not load: {fault}"))

    def _accept(self, submission: Submission, arrived_s: float) -> None:
        try:
            sequence = self._intake.accept(submission, arrived_s)
        except Exception as error:
            refusal = SequenceUpdate(submission.sequence_id, submission.attempt, (), "error")
            refusal.error = as_request_error(error)
            self._updates.append(refusal)
            return
        if sequence:
            self._enqueue(sequence)
        elif isinstance(submission.task, PagePurge):
            self._cache.purge()
            done = SequenceUpdate(submission.sequence_id, submission.attempt, (), "stop")
            self._updates.append(done)
        else:
            self._checks.add(submission)

    def _enqueue(self, sequence: Sequence) -> None:
        submission = sequence.submission
        if sequence.replay:
            self._sequences[submission.sequence_id] = sequence
            self._scheduler.replays.queue[sequence] = None
        elif submission.output_ids and len(sequence.tokens) >= sequence.max_len:
            self._updates.append(update_of(sequence, (), "length"))
        else:
            self._sequences[submission.sequence_id] = sequence
            self._admission.waiting.push(sequence, is_new=True)

    def _plan(self) -> PlannedStep | None:
        started_s = self.clock()
        plan, replays = self._scheduler.plan(started_s), self._scheduler.replays
        planned_s, draft_s = self.clock(), 0.0
        if self._speculator:
            self._speculator.add_drafts(plan, self._scheduler)
            draft_s = self.clock() - planned_s
        if replays.queue:  # this comes last, since all that is before it may take its pages
            replays.add_to(plan)
            while replays.refused:
                self._fail(replays.refused.pop(), GenerationError("there is no room for an audit"))
        if (cache := self._cache).moves:
            cache.moves.advance(plan, planned_s)
        pictures = self._scheduler.pictures
        encodings, scheduler_s = pictures.encodings if pictures else [], planned_s - started_s
        if not plan:
            return (
                PlannedStep(plan, NO_ROWS, scheduler_s, draft_s, encodings) if encodings else None
            )
        tables = cache.page_tables([work.sequence for work in plan])
        inputs = cache.seal(plan, pack_spans(map(span_of, plan), tables))
        if self._scheduler.whole:
            inputs = with_whole_inputs(inputs, plan)
        if self._load_adapter:
            inputs = replace(inputs, adapter_slots=adapter_slots(plan))
        if pictures:
            inputs = pictures.seal(plan, inputs)
        return PlannedStep(plan, inputs, scheduler_s, draft_s, encodings)

    def _start(self, step: PlannedStep) -> None:
        step.launched_s = self.clock()
        for work in step.encodings:
            assert self._encode
            self._encode(work)
        if self._launch:
            self._launch(step.inputs)
            return
        if self._in_flight:
            rows_before = self._in_flight[-1].inputs.logit_rows.size
            step.inputs = mark_placeholders(step.inputs, step.plan, rows_before)
        self._forward(step)
        if not self._in_flight:
            self._sample(step)

    def _forward(self, step: PlannedStep) -> None:
        assert self._executor, "the engine is closed"
        self._executor.forward(step.inputs)
        step.forwarded_s = self.clock()

    def _sample(self, step: PlannedStep) -> None:
        if self._pools and self._executor:
            step.pooled = self._executor.read_pooled(len(step.inputs.logit_rows))
            return
        batch = SamplingBatch(step.plan, self._vocabulary)
        for sequence, error in batch.failures:
            self._fail(sequence, error)
        if batch.rows and self._executor:
            step.samples = self._executor.sample(batch.inputs())
        elif self._background and self._executor:
            # The host would otherwise queue all the chunks of a long prompt, ahead of any newcomer.
            step.fence = self._executor.fence()

    def _apply(self, step: PlannedStep) -> None:
        if step.fence:
            step.fence()
        sampled = SampledRows(step.samples.result()) if step.samples else None
        pooled = PooledRows(step.pooled()) if step.pooled else None
        began_s, now_s = step.launched_s - step.draft_s, self.clock()
        # In the background, a forward pass is seen to end only when its samples arrive.
        forwarded_s = now_s if self._background else step.forwarded_s
        end = 0
        for work in step.plan:
            sequence, row, end = work.sequence, end, end + work.logit_rows
            if sequence.done:
                continue
            sequence.scheduler_s += step.scheduler_s
            # Its steps may be under way together, and the time that they share counts once.
            sequence.forward_s += forwarded_s - max(step.launched_s, sequence.timed_until_s)
            sequence.execute_s += now_s - max(began_s, sequence.timed_until_s)
            sequence.timed_until_s = now_s
            try:
                update = apply_work(work, sampled, row) if sampled else None
                update = pooled.apply(work, row) if pooled else update
            except NotFiniteError as error:
                # On CUDA a draft token's NaN reaches earlier rows, and a replay has no draft.
                marks = (NOT_FINITE_MARK,) if sequence.marker and not work.draft else ()
                self._fail(sequence, error.for_owner(), poisoned=True, marks=marks)
            except Exception as error:
                self._fail(sequence, as_request_error(error))
            else:
                if update:
                    self._deliver(sequence, update, drafted=len(work.draft))
        if not step.plan:
            return
        self._cache.commit(step.plan)
        if self._speculator:
            self._speculator.note_step(step.plan, step.inputs)

    def _deliver(self, sequence: Sequence, update: SequenceUpdate, drafted: int) -> None:
        self._updates.append(update)
        if drafted and self._speculator:
            accepted = len(update.token_ids) - 1
            self._speculator.observe(sequence, drafted, accepted)
            self._scheduler.settle_draft(sequence, drafted, accepted)
        if update.finish:
            self._remove(sequence)

    def _fail(
        self,
        sequence: Sequence,
        error: LockstepError,
        poisoned: bool = False,
        marks: tuple[int, ...] = (),
    ) -> None:
        update = update_of(sequence, (), "error")
        update.error, update.marks = error, marks
        self._updates.append(update)
        self._remove(sequence, poisoned)

    def _remove(self, sequence: Sequence, poisoned: bool = False) -> None:
        sequence.done = True
        del self._sequences[sequence.submission.sequence_id]
        if sequence.replay:
            self._scheduler.replays.remove(sequence)
        else:
            self._admission.remove(sequence, poisoned)
        if sequence.grammar:
            sequence.grammar.cancel()
