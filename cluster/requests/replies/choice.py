"""One choice of a reply: tokens in, deltas out."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

from lockstep.cluster.requests.grammars.progress import Progress
from lockstep.cluster.requests.parsers.reply import ReplyParser
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.replies.detokenizer import Detokenizer
from lockstep.cluster.requests.replies.stops import StopScanner
from lockstep.cluster.requests.validation.validator import ValidRequest
from lockstep.protos.text.requests import ChoiceDelta
from lockstep.protos.tokens.sequences import TokenLogprobs


class Choice:
    """Tokens are judged one by one, so nothing depends on how many an update carries."""

    def __init__(self, index: int, valid: ValidRequest, vocabulary: Vocabulary) -> None:
        params = valid.request.params
        self.index = index
        self.num_tokens = 0
        self.last_token_id: int | None = None
        self.last_token_at: float | None = None
        self.cumulative_logprob: float | None = None
        self.finish_reason: str | None = None
        self.is_empty = False  # it stopped before it had any text
        self.is_blank = False  # it ran to its length with nothing to see
        self.reasoning_tokens = 0  # known once it has finished
        self._valid = valid
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(
            vocabulary,
            valid.prompt.token_ids,
            valid.hidden_ids,
            params.spaces_between_special_tokens,
        )
        self._shows_text = params.detokenize
        self._progress = None if valid.text_matcher is None else Progress(valid.text_matcher)
        self._stops = None
        if valid.stop_strings or self._progress:
            may_end_after = self._progress.may_end_after if self._progress else None
            include = params.include_stop_str_in_output
            self._stops = StopScanner(valid.stop_strings, include, may_end_after)
        self._matched: int | str | None = None  # a stop of which the engine knows nothing
        self._parser = ReplyParser(valid.reply_format) if valid.reply_format else None
        # Where each token's text begins, and where the last one's ends, if a thought is split off.
        thinks = valid.reply_format is not None and valid.reply_format.thinking is not None
        self._offsets = array("q", [0]) if thinks else None
        self._stop_reason: int | str | None = None
        self._has_text = self._has_visible_text = False
        # What the reader has not yet taken.
        self._token_ids: list[int] = []
        self._scores: list[TokenLogprobs] = []
        self._text: list[str] = []
        self._finish_is_new = False

    def extend(
        self, token_ids: Sequence[int], scores: Sequence[TokenLogprobs] | None, finish: str | None
    ) -> int:
        """Take tokens up to the first stop, and return how many that was."""
        if finish is None and self._stops is None and not scores and len(token_ids) == 1:
            token_id = self.last_token_id = token_ids[0]  # nearly every step is this one
            self.num_tokens += 1
            self._token_ids.append(token_id)
            self._add_text(self._step(token_id))
            return 1
        ending_id = None
        if finish == "stop" and token_ids and token_ids[-1] in self._valid.ending_ids:
            ending_id = token_ids[-1]
        taken = self._read(token_ids if ending_id is None else token_ids[:-1])
        matched = self._matched
        if ending_id is not None and matched is None:
            taken += 1
        if taken:
            self.num_tokens += taken
            self.last_token_id = token_ids[taken - 1]
            self._token_ids += token_ids[:taken]
            if scores:
                self._add_scores(scores[:taken])
        if matched is not None:
            self.finish("stop", matched)
        elif finish is not None:
            self.finish(finish, ending_id)
        return taken

    def finish(self, reason: str, cause: int | str | None = None) -> None:
        """End the choice. `cause` is the stop string or the token that did."""
        params = self._valid.request.params
        held = None if self._stops is None else self._stops.held
        self._stops = self._progress = None  # they hold a matcher, which may be large
        if held is not None:
            self._add_text(held)
        self.is_empty = reason == "stop" and not self._has_text
        nothing_to_see = not (self._has_visible_text or self._detokenizer.in_character)
        self.is_blank = reason == "length" and self.num_tokens > 0 and nothing_to_see
        self._stop_reason = cause
        if isinstance(cause, int):
            if self._has_visible_text and cause not in (params.stop_token_ids or ()):
                self._stop_reason = None  # an ordinary EOS needs no explanation
            if params.include_stop_str_in_output:
                self._add_text(self._detokenizer.step(cause))
        if self._parser is not None and self._valid.reply_format is not None:
            self._parser.feed(self._take_text(), last=True, cut_short=reason != "stop")
            self._count_reasoning(self._parser.output.thought_spans)
            if reason == "stop" and self._parser.output.num_calls:
                reason = self._valid.reply_format.reason_after_calls
        self.finish_reason = reason
        self._finish_is_new = True

    def take(self) -> ChoiceDelta | None:
        """All that is new since the last call, if anything is, but for its logprobs."""
        if not self._token_ids and not self._finish_is_new:
            return None
        text = self._take_text()
        delta = ChoiceDelta(self.index, text, self._token_ids, None, self.cumulative_logprob)
        if self._parser is not None:
            if self.finish_reason is None:
                self._parser.feed(delta.text)
            self._parser.output.move_into(delta)
        if self._finish_is_new:
            delta.finish_reason, delta.stop_reason = self.finish_reason, self._stop_reason
        self._token_ids, self._finish_is_new = [], False
        return delta

    def take_scores(self) -> list[TokenLogprobs]:
        """The scores of the tokens that `take` has just given."""
        scores, self._scores = self._scores, []
        return scores

    def _read(self, token_ids: Sequence[int]) -> int:
        step, stops = self._step, self._stops
        if stops is None:
            for token_id in token_ids:
                self._add_text(step(token_id))
            return len(token_ids)
        for count, token_id in enumerate(token_ids, 1):
            armed = self.num_tokens + count > self._valid.sampling.min_tokens
            if (
                armed
                and token_id in self._valid.soft_stop_ids
                and self._may_end_at(token_id, stops)
            ):
                self._matched = token_id
                return count
            text = step(token_id)
            if token_id in self._valid.hidden_ids:
                text = stops.stand_in(self._vocabulary.added_tokens[token_id])
            self._add_text(stops.feed(text, armed))
            if stops.matched is not None:
                self._matched = stops.matched
                return count
        return len(token_ids)

    def _step(self, token_id: int) -> str:
        text = self._detokenizer.step(token_id)
        if self._offsets is not None:
            self._offsets.append(self._offsets[-1] + len(text))
        return text

    def _count_reasoning(self, spans: list[tuple[int, int]]) -> None:
        """Count the tokens whose text begins inside a thought."""
        if self._offsets is None:
            return
        starts = self._offsets[:-1]
        for start, stop in spans:
            self.reasoning_tokens += bisect_left(starts, stop) - bisect_left(starts, start)

    def _may_end_at(self, token_id: int, stops: StopScanner) -> bool:
        """Whether the reply would match its grammar if this stop token ended it."""
        assert self._progress is not None
        shown = self._valid.request.params.include_stop_str_in_output
        shown = shown and token_id not in self._valid.hidden_ids
        more = stops.held + (self._vocabulary.token_text(token_id) if shown else "")
        return not self._detokenizer.in_character and self._progress.may_end_after(more)

    def _add_text(self, text: str) -> None:
        self._text.append(text)
        if self._progress is not None:
            self._progress.add(text)
        if not self._has_visible_text and text:
            self._has_text, self._has_visible_text = True, not text.isspace()

    def _take_text(self) -> str:
        text = "".join(self._text) if self._shows_text else ""
        self._text.clear()
        return text

    def _add_scores(self, scores: Sequence[TokenLogprobs]) -> None:
        total = self.cumulative_logprob or 0.0
        for position in scores:  # not `sum`, whose rounding would depend on the grouping
            total += position.logprob
        self.cumulative_logprob = total
        if self._valid.request.params.logprobs is not None:
            self._scores += scores
