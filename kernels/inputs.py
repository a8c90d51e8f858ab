"""The plain data that crosses the kernel interface at each step. No torch."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Int32s = NDArray[np.int32]
Float32s = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class StepLimits:
    """The largest step, which sizes every buffer."""

    max_tokens: int
    max_seqs: int
    max_logit_rows: int
    max_pages_per_seq: int
    page_size: int
    page_tables: int = 1  # how many a step has, `StepInputs.page_table` included
    pictures: bool = False  # whether a step may have `StepInputs.pictures`


class PictureField(IntEnum):
    """What `StepInputs.pictures` says of a row."""

    SLOT = 0  # the row of the encoded pictures that stands for its token, or -1
    HORIZON = 1  # the last position that it sees in a layer that `sees_ahead`; it is in this step
    # Its place on each of `Rotary.axes`. None of them is past its position.
    TIME = 2
    HEIGHT = 3
    WIDTH = 4


def text_rows(positions: NDArray[np.integer[Any]]) -> Int32s:
    """`StepInputs.pictures` for rows at these positions that no picture precedes."""
    rows = np.repeat(positions.astype(np.int32)[:, None], len(PictureField), 1)
    rows[:, PictureField.SLOT] = -1
    return rows


@dataclass(frozen=True, slots=True)
class StepInputs:
    """One step's batch. Sequence `s` owns rows `seq_starts[s]:seq_starts[s + 1]`.

    Those rows are its last positions, up to `seq_lens[s] - 1`. Position `p` lives in slot
    `p % page_size` of page `page_table[s, p // page_size]`. Sequences may share leading pages,
    even pages that one of them fills in this very step; back ends find the sharing themselves.

    Layers that keep their pages for different times read different tables. In a table that only
    windowed layers read, a page that lies wholly before the window of a sequence's first row has
    been given back. Its entry is 0, and whatever that page holds must not reach a result.

    A token that the step before is still sampling has the placeholder 0 in `token_ids`, and
    `fed_rows` says which sample replaces it. Only a `QueuedStep` takes such a batch.

    Recurrent layers keep their state in numbered slots, which nothing else changes. A sequence may
    write the slot that it starts from, and several may start from a slot that none writes. No slot
    is written twice in a step, nor written by one sequence and read by another.
    """

    token_ids: Int32s  # [tokens]
    seq_starts: Int32s  # [seqs + 1]
    seq_lens: Int32s  # [seqs], counting this step's tokens
    page_table: Int32s  # [seqs, any width that covers the longest]; unused entries are 0
    logit_rows: Int32s  # [logit rows], rising: the rows whose logits are wanted; may be empty
    adapter_slots: Int32s | None = None  # [seqs]: each one's LoRA slot or -1; None is all -1
    more_tables: Int32s | None = None  # [page tables - 1, *page_table.shape]
    # For each logit row of the step before, the row of this step that takes its token, or -1.
    fed_rows: Int32s | None = None
    # [seqs]: the slot that holds each one's state so far, or -1 for zeros. None is all -1.
    state_sources: Int32s | None = None
    # [tokens]: the slot that takes the state after each token, or -1. None is all -1.
    state_targets: Int32s | None = None
    pictures: Int32s | None = None  # [tokens, PictureField]; None is `text_rows`
    token_types: Int32s | None = None  # [tokens]: which text of a pair each is in; None is all 0

    def table(self, index: int) -> Int32s:
        """The page table of the layers whose `Attention.table` is `index`."""
        if index == 0:
            return self.page_table
        assert self.more_tables is not None
        table: Int32s = self.more_tables[index - 1]
        return table


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Sparse changes. Row `r` owns entries `starts[r]:starts[r + 1]`, whose ids are distinct.

    Each does: `x += bias`; `x = x / repetition if x > 0 else x * repetition`; `x -= penalty`.
    A bias of minus infinity bans the token.
    """

    starts: Int32s  # [rows + 1]
    token_ids: Int32s
    bias: Float32s
    repetition: Float32s
    penalty: Float32s


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """Allowed tokens: bit `t % 32` of word `t // 32`."""

    index: Int32s  # [rows]: the row of `bits`, or -1 for no mask
    bits: Int32s  # [masks, ceil(vocab / 32)]


class ScoreMode(IntFlag):
    """What a row's "logprobs" are. With neither flag they are the log-softmax of the raw logits."""

    LOGITS = 1  # the logits themselves, with no log-softmax
    # The row of logits is first replaced with those that its token was drawn from: after masks and
    # edits, divided by the temperature, and minus infinity where cut. Without `LOGITS`, the largest
    # is subtracted before the division. A greedy row is only masked and edited, and a row with a
    # forced token is left as it is.
    PROCESSED = 2


@dataclass(frozen=True, slots=True)
class SamplingInputs:
    """How to pick one token from each logit row. Every array is [rows].

    The order is masks, edits, temperature, min-p, top-k, top-p. Tokens tied with the last one
    kept are kept too. The pick is the first kept token, in id order, at which the running
    probability passes `uniform`. Greedy breaks ties by lowest id.
    """

    temperature: Float32s  # 0 is greedy
    top_k: Int32s  # 0 is off
    top_p: Float32s
    min_p: Float32s
    uniform: NDArray[np.float64]  # in [0, 1)
    forced_ids: Int32s  # a token to score instead of picking one, or -1
    num_logprobs: Int32s  # -1: none; 0: the picked token's; n: also the top n
    edits: LogitEdits | None = None
    masks: TokenMasks | None = None
    # By row, the tokens whose logprobs replace the top n. The runner reads this, not a back end.
    named_ids: dict[int, tuple[int, ...]] | None = None
    modes: Int32s | None = None  # of `ScoreMode`, for the rows that are scored; None is all 0


class RowStatus(IntEnum):
    """Whether a row gave a token. A failed row leaves the others alone."""

    OK = 0
    NOT_FINITE = 1
    NOTHING_ALLOWED = 2


@dataclass(frozen=True, slots=True)
class Samples:
    """Picked tokens. Logprobs and ranks follow each row's mode, and are set only if asked for."""

    token_ids: Int32s  # [rows]; 0 in a row that failed
    status: Int32s  # [rows] of `RowStatus`
    logprobs: Float32s  # [rows]
    ranks: Int32s  # [rows]: 1 + the number of tokens with a greater logit
    top_ids: Int32s  # [rows, max(num_logprobs, 0)], most likely first, ties by lowest id
    top_logprobs: Float32s  # likewise
    # By row, the ids and logprobs that replace the two above. The runner fills this.
    listed: dict[int, tuple[NDArray[np.int64], Float32s]] | None = None

    def result(self) -> "Samples":
        """Finished samples are their own `PendingSamples`."""
        return self


class PendingSamples(Protocol):
    """Samples that a device may still be computing."""

    def result(self) -> Samples:
        """Wait for them: the one host synchronisation of a step."""
