"""How a tower's work is cut into passes that fit in a step, and the memory that it has. No torch.

The leader's scheduler and every rank's tower work from this one description.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lockstep.kernels.inputs import Int32s
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.towers.tower import Tower

CACHE_BYTES = 256 * 2**20  # of encoded pictures, counted as f32
_PASSES_PER_STEP = 4  # a pass is cut to this share of a step's budget, as far as it can be
_SMALL_SHARE = 8  # a picture of up to this share of the largest has a track of its own


class Pass(NamedTuple):
    """Either some heads of a layer's attention, or all that some rows need ahead of it.

    The second kind ends the layer before or embeds the patches. After the last layer, it merges.
    """

    layer: int
    rows: range | None
    heads_part: int
    cost: float  # in the decoder's tokens


@dataclass(frozen=True, slots=True)
class Encoding:
    """One step's work on one picture: its passes from `first` up to `stop`."""

    height: int
    width: int
    first: int
    stop: int
    # These two are empty unless `first` is 0.
    pixels: bytes
    slots: Int32s  # where each of its tokens goes among the encoded pictures


@dataclass(frozen=True)
class TowerLayout:
    """A tower, sized for pictures of up to `max_tokens` and for steps of `step_tokens`."""

    tower: Tower
    max_tokens: int
    step_tokens: int
    token_products: int  # the decoder's multiplications for one token

    @cached_property
    def tracks(self) -> tuple[int, ...]:
        """The tokens of the largest picture in each track, which encodes one at a time."""
        small = self.max_tokens // _SMALL_SHARE
        # The other families make all pictures about equally large.
        is_varied = self.tower.family.startswith("qwen")
        return (small, self.max_tokens) if is_varied and small else (self.max_tokens,)

    def track_of(self, tokens: int) -> int:
        return int(tokens > self.tracks[0])

    @property
    def slot_width(self) -> int:
        """The values that one token of an encoded picture has."""
        return self.tower.width * (1 + len(self.tower.deepstack))

    @property
    def slots(self) -> int:
        """The tokens of encoded pictures that are kept. Every track can be at work at once."""
        return max(CACHE_BYTES // (4 * self.slot_width), sum(self.tracks))

    @property
    def overdraft(self) -> int:
        """How far one picture may take a step past its budget, since no step may end within it."""
        return 0 if self.tower.sees_whole == "nowhere" else self.max_tokens

    @cached_property
    def pass_rows(self) -> int:
        """The most patches in a pass. They make whole tokens."""
        rows = min(
            2 * self.step_tokens, self._pass_products // token_products(self.tower.blocks, 1)
        )
        unit = self.tower.token_patches
        return min(max(rows // unit, 1), self.max_tokens) * unit

    @cached_property
    def heads_parts(self) -> int:
        """Into how many passes a layer's attention is cut."""
        patches = self.max_tokens * self.tower.token_patches
        parts = -(-self._attention_products(patches, patches) // self._pass_products)
        return min(parts, self.tower.blocks.kv_heads)

    def passes(self, tokens: int) -> list[Pass]:
        """All the work on a picture of so many tokens, in order."""
        tower, patches = self.tower, tokens * self.tower.token_patches
        row_cost = token_products(tower.blocks, 1) / self.token_products
        firsts = range(0, patches, self.pass_rows)
        chunks = [range(first, min(first + self.pass_rows, patches)) for first in firsts]
        passes, depth = [], len(tower.blocks.layers)
        for layer in range(depth + 1):
            share = 1 if 0 < layer < depth else 0.5
            passes += [Pass(layer, rows, 0, share * row_cost * len(rows)) for rows in chunks]
            if layer < depth:
                in_window = tower.window * tower.window * tower.token_patches
                seen = in_window if layer in tower.windowed else patches
                products = self._attention_products(patches, min(seen, patches))
                cost = products / self.heads_parts / self.token_products
                passes += [Pass(layer, None, part, cost) for part in range(self.heads_parts)]
        return passes

    def fault(self, height: int, width: int) -> str | None:
        """Why the tower cannot take a picture of this size, if it cannot."""
        tower = self.tower
        rows, columns = tower.grid(height, width)
        if tower.side is not None and (height, width) != (tower.side, tower.side):
            return f"the tower takes only {tower.side} by {tower.side}"
        if not 1 <= rows * columns <= self.max_tokens:
            return f"the tower takes from 1 to {self.max_tokens} tokens"
        table = tower.positions
        if table and table.kind == "by_axis" and max(rows, columns) * tower.merge > table.side:
            return f"the tower takes at most {table.side} patches a side"
        return None

    @property
    def _pass_products(self) -> int:
        return max(self.step_tokens * self.token_products // _PASSES_PER_STEP, 1)

    def _attention_products(self, queries: int, keys: int) -> int:
        return 2 * queries * keys * self.tower.blocks.heads * self.tower.blocks.head_dim


def token_products(model: Architecture, layers: int) -> int:
    """About how many multiplications one row takes in the matrices of so many layers."""
    mixture = model.mixture
    inner = mixture.picks * mixture.size + mixture.shared_size if mixture else model.mlp_size
    mixer = 2 * (model.heads + model.kv_heads) * model.head_dim
    return layers * model.hidden_size * (mixer + (2 + model.gated_mlp) * inner)
