"""Answers a finished job's rows again, and says which rows of its output hold."""

import asyncio
import contextlib
import enum
import logging
import math
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.formats import COMPLETIONS, ApiFormat
from lockstep.cluster.batch.answers import Answerer, Pace
from lockstep.cluster.batch.bodies import Recipe, parse_body
from lockstep.cluster.batch.identity import check_named_models, describe_change, fingerprints_of
from lockstep.cluster.batch.ordering import windows
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.batch.readers.rows import Row, custom_id, plain_name
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage.destination import Destination, JobState
from lockstep.cluster.batch.storage.state import Totals
from lockstep.cluster.batch.verify.differences import difference, excerpt
from lockstep.cluster.batch.verify.entries import Entries, Entry
from lockstep.cluster.batch.verify.pairing import Expected, Pairing, Written
from lockstep.protos.errors import SERVER_LIMITS, ConfigError, LockstepError
from lockstep.protos.fingerprints import is_repeatable
from lockstep.protos.text.requests import ModelInfo, RequestService

logger = logging.getLogger(__name__)

_ERROR_CHARS = 200
# Another machine may keep the same model under another name, or in a folder and not the hub.
_OF_A_PLACE = ("model", "weights")


class Verdict(enum.Enum):
    """Each value is what a summary calls such rows."""

    HOLDS = "hold"
    DIFFERS = "do not hold"
    UNEXPLAINED = "differ"  # nothing tells whether the job had this fingerprint
    MISSING = "missing"
    EXTRA = "extra"
    DUPLICATE = "duplicated"
    OUT_OF_ORDER = "out of order"
    UNCHECKED = "cannot be checked"

    @property
    def label(self) -> str:
        """What a single row is called."""
        singular = {Verdict.DIFFERS: "does not hold", Verdict.UNEXPLAINED: "differs"}
        return singular.get(self, str(self.value))


class Finding(NamedTuple):
    """A row that does not simply hold."""

    row: str
    verdict: Verdict
    reason: str


class Verification:
    """Writes nothing. Call `begin` and `run`, as for a `BatchJob`, and then read `findings`."""

    def __init__(
        self, source: Source, output: Destination, recipe: Recipe, seed: int, state: JobState | None
    ) -> None:
        self._source = source
        self._output = output
        self._recipe = recipe
        self._seed = seed
        self._state = state
        self.settings: JsonObject = state.get("settings") if state else {}
        self._change: str | None = None  # the first setting in which the model is not the job's
        self._pairing = Pairing()
        self.totals = Totals()  # counts the rows that are answered again, or passed over
        self.counts: Counter[Verdict] = Counter()
        self.notes: dict[str, None] = {}  # what else the reader of the findings needs to know
        if self.settings.get("input", source.digest) != source.digest:
            logger.warning("The input is not byte for byte the one that the job read")
        with contextlib.ExitStack() as undo, self._disk_errors():
            undo.callback(self.close)
            self._entries = Entries(output, source, recipe)
            self._pairing.add_written(self._entries.written())
            undo.pop_all()
        lost, prompts = self._entries.lost_columns, source.wanted.plain_names
        self._lost_prompt = next((name for name in lost if plain_name(name) in prompts), None)
        for name in lost:
            self.notes[f"The output has no column {excerpt(name)}, so it was not compared."] = None

    @property
    def pending(self) -> int:
        return self._source.num_rows - self.totals.rows

    def begin(self, model: JsonObject) -> None:
        """Compare the model's settings with those that the job's state has."""
        saved = self.settings
        changed = [n for n in model if n not in _OF_A_PLACE and saved.get(n, model[n]) != model[n]]
        if "max_model_len" in changed:  # it cuts replies short, but is in no fingerprint
            raise ConfigError(
                f"the job had a context of {saved['max_model_len']} tokens, and this model has "
                f"{model['max_model_len']}: start it with --max-model-len {saved['max_model_len']}"
            )
        if changed:
            self._change = describe_change(changed[0], saved[changed[0]], model[changed[0]])

    async def run(
        self,
        service: RequestService,
        pace: Pace,
        on_progress: Callable[[Totals], object] = lambda _: None,
    ) -> None:
        """Answer every row again, but for those that were made under another fingerprint."""
        info = await service.model_info()
        check_named_models(self._source.models, info)
        # A server that has no fingerprint may lack this call, and its differences prove nothing.
        template = (await service.tokenizer_info())["chat_template"] if info.fingerprint else None

        def keep(row: Row, outcome: Outcome, entry: Entry | None = None) -> None:
            entry = entry or self._entries.expected(row, outcome)
            if outcome.gist is not None:
                self._note_doubts(entry, row, outcome, template)
            elif (message := outcome.message) is not None:
                at_limit = any(words in message for words in SERVER_LIMITS)
                if at_limit or outcome.code != "invalid_request":  # the fault may be this run's
                    entry.problem = f"it fails now: {excerpt(message, 0, _ERROR_CHARS)}"
            name = self._source.place(row)
            if (own := custom_id(row.values)) is not None:
                name += f", custom_id {excerpt(own, 0, _ERROR_CHARS)}"
            self._pairing.add_expected(Expected(row.number, name, outcome.fingerprint, entry))
            errors = self.totals.errors + (outcome.code is not None)
            self.totals = Totals(self.totals.rows + 1, errors)
            on_progress(self.totals)

        def to_answer(window: list[Row]) -> Iterator[Row]:
            for row in window:
                row.max_tokens = self._state.max_tokens(row.number) if self._state else None
                if (entry := self._passed_over(row, info)) is None:
                    yield row
                else:
                    keep(row, Outcome(fingerprint=info.fingerprint), entry)

        async def rows() -> AsyncIterator[Iterator[Row]]:
            ahead = windows(self._source.rows, self._recipe)
            while window := await asyncio.to_thread(lambda: next(ahead, [])):
                yield to_answer(window)

        with self._disk_errors():
            await Answerer(service, info, self._recipe, self._seed, pace).answer_all(rows(), keep)
            self._source.check_unchanged()

    def findings(self) -> Iterator[Finding]:
        """In the input's order, and then the rows that the input lacks. This fills `counts`."""
        with self._disk_errors():
            for finding in self._judge_all():
                self.counts[finding.verdict] += 1
                if finding.verdict is not Verdict.HOLDS:
                    yield finding

    def close(self) -> None:
        self._pairing.close()

    def _passed_over(self, row: Row, info: ModelInfo) -> Entry | None:
        """The row's copied columns, if it was made under a fingerprint that is not served."""
        entry = replace(self._entries.expected(row, Outcome()), error=None)
        made_under = self._state.fingerprint(row.number) if self._state else None
        if made_under is None:
            made_under = self._pairing.fingerprint_written_for(entry)
        if not (made_under and info.fingerprint) or made_under in fingerprints_of(info):
            return None
        return replace(entry, problem=self._other_fingerprint(made_under, info.fingerprint))

    def _note_doubts(self, entry: Entry, row: Row, outcome: Outcome, template: str | None) -> None:
        """Mark a reply that something besides its request and the fingerprint may have shaped."""
        own = self._recipe.own_fields(row, pictures=False)
        body, api = self._recipe.with_defaults(own, row.max_tokens), self._recipe.api(row, own)
        if not isinstance(api, ApiFormat):
            return
        if api is not COMPLETIONS and "strftime_now" in str(body.get("chat_template") or template):
            entry.doubt = "the chat template reads the clock"
        if outcome.is_cut_short:
            params = parse_body(api, body, {}).request.params
            sequences = len(outcome.texts) // params.n * (params.best_of or params.n)
            entry.was_cut = entry.completion_tokens < sequences * (params.max_tokens or math.inf)

    def _judge_all(self) -> Iterator[Finding]:
        last: Written | None = None
        for expected, written in self._pairing.pairs():
            if written is None:
                if self._state and self._state.fingerprint(expected.number) is None:
                    self.notes["The job has not finished; run it again to resume."] = None
                yield Finding(f"input {expected.name}", Verdict.MISSING, "the output lacks it")
                continue
            row = f"output {written.name} (input {expected.name})"
            yield Finding(row, *self._judge(expected, written))
            if last is not None and written.place < last.place:
                reason = f"the input has it after the row of output {last.name}"
                yield Finding(row, Verdict.OUT_OF_ORDER, reason)
            last = written
        for written, name in self._pairing.left_over():
            row = f"output {written.name}"
            if name is None:
                yield Finding(
                    row, Verdict.EXTRA, written.entry.problem or "no row of the input is like it"
                )
            else:
                yield Finding(row, Verdict.DUPLICATE, f"input {name} has an answer already")
        had, has = self._state.get("num_rows") if self._state else 0, self._source.num_rows
        for number in range(has, had or 0):
            reason = f"the job had {had} rows, and the input has {has}"
            yield Finding(f"row {number + 1} of the job", Verdict.MISSING, reason)

    def _judge(self, expected: Expected, written: Written) -> tuple[Verdict, str]:
        now, found, wanted = expected.fingerprint, written.entry, expected.entry
        if found.problem:
            is_too_long = wanted.problem is not None and not wanted.copied
            return (Verdict.UNCHECKED if is_too_long else Verdict.DIFFERS), found.problem
        if parting := difference(found.copied, wanted.copied or found.copied, "the input has"):
            return Verdict.DIFFERS, parting
        made_under = self._state.fingerprint(expected.number) if self._state else None
        if made_under is None:
            made_under = found.fingerprint
        elif made_under and found.fingerprint is not None and found.fingerprint != made_under:
            return Verdict.DIFFERS, f"its system_fingerprint is not the state's, {made_under}"
        if wanted.problem and (wanted.error is None or found.error is None):
            return Verdict.UNCHECKED, wanted.problem
        if made_under and now and made_under != now:
            return Verdict.UNCHECKED, self._other_fingerprint(made_under, now)
        if (parting := _parting(found, wanted)) is None:
            # Another release may refuse the row in other words, so other words prove nothing.
            if words := difference(found.error, wanted.error, "now it is", "error"):
                return Verdict.UNCHECKED, f"it is refused again, in other words: {words}"
            if self._lost_prompt is not None:
                return (
                    Verdict.UNCHECKED,
                    "the reply holds, but the output has no column " + excerpt(self._lost_prompt),
                )
            return Verdict.HOLDS, ""
        if made_under == "" or not now:
            self._note_change()
            return Verdict.UNCHECKED, f"it has no fingerprint to compare, and {parting}"
        if not is_repeatable(now):
            return Verdict.UNCHECKED, f"replies vary under {now}, and {parting}"
        if wanted.was_cut and wanted.completion_tokens < found.completion_tokens:
            return (
                Verdict.UNCHECKED,
                f"a limit such as the KV cache's ends it sooner now, and {parting}",
            )
        if wanted.doubt:
            return Verdict.UNCHECKED, f"{wanted.doubt}, and {parting}"
        if made_under is None and self._state is None:
            self.notes[
                f"Without the job's state, nothing shows that the rows which differ are of {now}. "
                "They were edited, or the job had another fingerprint, seed or flags."
            ] = None
            return Verdict.UNEXPLAINED, parting
        if self._state is None:
            self.notes["Without the job's state, its seed and flags are taken as given."] = None
        return Verdict.DIFFERS, parting

    def _other_fingerprint(self, made_under: str, now: str) -> str:
        self._note_change()
        return f"made under the fingerprint {excerpt(made_under)}, and this model has {now!r}"

    def _note_change(self) -> None:
        if self._change:
            self.notes[f"Since the job, {self._change}."] = None

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LockstepError(
                f"cannot read {error.filename or self._output}: {error.strerror}"
            ) from None
        except sqlite3.Error as error:
            raise LockstepError(
                f"cannot read the job's state, or keep the rows in the temporary folder: {error}"
            ) from None


def _parting(found: Entry, wanted: Entry) -> str | None:
    if found.error is not None and wanted.error is None:
        error = excerpt(found.error, 0, _ERROR_CHARS)
        return f"the file has the error {error}, and the model answers"
    if found.error is None and wanted.error is not None:
        error = excerpt(wanted.error, 0, _ERROR_CHARS)
        return f"the file has no error, and the row is refused: {error}"
    if found.error == wanted.error and found.code != wanted.code:
        return difference(found.code, wanted.code, "the model gives", "error.code")
    return difference(found.results, wanted.results, "the model gives")
