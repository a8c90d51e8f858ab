from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Ints = NDArray[np.int32]
_Codes = tuple[NDArray[np.uint8], NDArray[Any], _Floats]
_Levels = tuple[NDArray[np.uint8], _Floats, _Floats]

def supported_isas() -> list[str]: ...

class Format(Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    int4 = 4
    float8_e4m3fn = 6
    float8_e5m2 = 8

class Activation(Enum):
    none = 0
    relu = 1
    silu = 2
    gelu = 3
    gelu_tanh = 4
    sigmoid = 5
    relu2 = 6

class Device:
    def __init__(self, threads: int, isa: str, compacts: bool = True, /) -> None: ...
    def sample(
        self,
        logits: _Floats,
        temperature: _Floats,
        top_k: _Ints,
        top_p: _Floats,
        min_p: _Floats,
        uniform: NDArray[np.float64],
        forced_ids: _Ints,
        num_logprobs: _Ints,
        edits: tuple[_Ints, _Ints, _Floats, _Floats, _Floats] | None,
        masks: tuple[_Ints, _Ints] | None,
        modes: _Ints | None,
        /,
    ) -> tuple[_Ints, _Ints, _Floats, _Ints, _Ints, _Floats]: ...
    def measure_read_bytes_per_s(self, buffer_bytes: int, /) -> float: ...
    def measure_fma_flops_per_s(self) -> float: ...

class PoolMode(Enum):
    first = 0
    last = 1
    mean = 2
    mean_sqrt = 3
    weighted_mean = 4
    max = 5

class Step:
    def __init__(
        self, device: Device, tokens: int, seqs: int, logits: int, page_size: int, tables: int, /
    ) -> None: ...
    def load(
        self,
        token_ids: _Ints,
        starts: _Ints,
        lens: _Ints,
        table: _Ints,
        logit_rows: _Ints,
        adapter_slots: _Ints,
        more_tables: _Ints,
        state_sources: _Ints,
        state_targets: _Ints,
        token_types: _Ints,
        pictures: _Ints,
        /,
    ) -> None: ...

class Weight:
    def __init__(
        self,
        device: Device,
        weight: NDArray[Any],
        gate: NDArray[Any] | None,
        bias: _Floats | None,
        format: Format,
        activation: Activation,
        quantization: Format | None,
        /,
    ) -> None: ...
    def regions(self) -> list[NDArray[np.uint8]]: ...
    @property
    def nbytes(self) -> int: ...

def pack_blocks(
    device: Device,
    blocks: Iterable[NDArray[Any]],
    outputs: int,
    inputs: int,
    format: Format,
    quantization: Format | None,
    /,
) -> Weight: ...
def pack_integers(
    device: Device,
    weight: _Levels,
    gate: _Levels | None,
    bias: _Floats | None,
    activation: Activation,
    bits: int,
    group_size: int,
    order: _Ints | None,
    /,
) -> Weight: ...
def pack_minifloats(
    device: Device,
    weight: _Codes,
    gate: _Codes | None,
    bias: _Floats | None,
    activation: Activation,
    bits: int,
    group_size: int,
    /,
) -> Weight: ...

class Experts:
    def __init__(self, weights: Sequence[Weight], alpha: float, limit: float, /) -> None: ...

class Routes:
    def __init__(self, device: Device, capacity: int, experts: int, picks: int, /) -> None: ...

class Adapters:
    def __init__(
        self, device: Device, slots: int, max_rank: int, outputs: int, inputs: int, /
    ) -> None: ...
    def load(self, slot: int, down: _Floats, up: _Floats, /) -> None: ...
    def clear(self, slot: int, /) -> None: ...

class KVCache:
    def __init__(
        self,
        device: Device,
        pages: int,
        page_size: int,
        heads: int,
        dim: int,
        format: Format,
        latent: int,
        /,
    ) -> None: ...
    def memory(self) -> NDArray[np.uint8]: ...
    # Pages, elements from one to the next, heads, their width, a tile's keys, and whether latent.
    def layout(self) -> tuple[int, int, int, int, int, bool]: ...

def narrow_cache(wider: KVCache, heads: int, dim: int, /) -> KVCache: ...

class States:
    def __init__(
        self,
        device: Device,
        slots: int,
        groups: int,
        heads: int,
        key_dim: int,
        value_dim: int,
        taps: int,
        /,
    ) -> None: ...
    def memory(self) -> NDArray[np.uint8]: ...
    # Slots, floats from one to the next, and the columns of a strip.
    def layout(self) -> tuple[int, int, int]: ...

class Norm:
    def __init__(
        self, weight: _Floats, bias: _Floats | None, eps: float, centered: bool, /
    ) -> None: ...

class ExchangeClosedError(ConnectionError): ...

class Exchange:
    def __init__(self, memory: NDArray[np.uint8], rank: int, size: int, /) -> None: ...
    @staticmethod
    def bytes_for(size: int, /) -> int: ...
    def all_gather(self, buffer: _Floats, bounds: Sequence[int], /) -> None: ...
    def all_reduce(self, buffer: _Floats, /) -> None: ...
    def broadcast(self, message: bytes, source: int, /) -> bytes: ...
    def close(self) -> None: ...

class Program:
    def __init__(self, device: Device, /) -> None: ...
    def run(self) -> None: ...
    def embed_tokens(
        self, step: Step, table: Weight, out: _Floats, first_id: int, scale: float, /
    ) -> None: ...
    def add_positions(self, step: Step, table: Weight, out: _Floats, /) -> None: ...
    def norm(
        self,
        step: Step,
        logits: bool,
        x: _Floats,
        norm: Norm | None,
        out: _Floats,
        residual: _Floats | None,
        /,
    ) -> None: ...
    def linear(
        self, step: Step, logits: bool, x: _Floats, weight: Weight, out: _Floats, /
    ) -> None: ...
    def attend_spans(
        self,
        step: Step,
        qkv: _Floats,
        out: _Floats,
        bias: _Floats,
        rotates_by_row: bool,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int,
        scale: float,
        softcap: float,
        cos: _Floats,
        sin: _Floats,
        interleaved: bool,
        q_norm: Norm | None,
        k_norm: Norm | None,
        v_norm: Norm | None,
        rotary_gap: int,
        clip: float,
    ) -> None: ...
    def add_token_types(self, step: Step, table: Weight, out: _Floats, /) -> None: ...
    def pool_rows(self, step: Step, x: _Floats, mode: PoolMode, out: _Floats, /) -> None: ...
    def attend(
        self,
        step: Step,
        qkv: _Floats,
        cache: KVCache,
        out: _Floats,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int,
        scale: float,
        softcap: float,
        cos: _Floats,
        sin: _Floats,
        interleaved: bool,
        q_norm: Norm | None,
        k_norm: Norm | None,
        table: int,
        v_norm: Norm | None,
        rotary_gap: int,
        clip: float,
        query_scales: _Floats,
        sinks: _Floats,
        queries_only: bool,
        exchange: Exchange | None = None,
        all_kv_heads: int = 0,
        sees_ahead: bool = False,
        axes: Sequence[int] = (),
    ) -> None: ...
    def scale(self, step: Step, logits: bool, x: _Floats, factor: float, /) -> None: ...
    def recur(
        self,
        step: Step,
        x: _Floats,
        delta: bool,
        filters: _Floats,
        filter_bias: _Floats,
        log_rate: _Floats,
        step_bias: _Floats,
        skip: _Floats,
        min_step: float,
        max_step: float,
        norm: Norm,
        states: States,
        out: _Floats,
        /,
    ) -> None: ...
    def place_pictures(self, step: Step, encoded: _Floats, out: _Floats, add: bool, /) -> None: ...
    def clamp(
        self, step: Step, logits: bool, x: _Floats, low: float, high: float, out: _Floats, /
    ) -> None: ...
    def select_logit_rows(self, step: Step, x: _Floats, out: _Floats, /) -> None: ...
    def activate(
        self,
        step: Step,
        logits: bool,
        x: _Floats,
        kind: Activation,
        out: _Floats,
        gate: _Floats | None,
        /,
    ) -> None: ...
    def adapt(
        self, step: Step, logits: bool, x: _Floats, slots: Adapters, out: _Floats, /
    ) -> None: ...
    def route(
        self,
        step: Step,
        logits: bool,
        scores: _Floats,
        routes: Routes,
        renormalize: bool,
        bias: _Floats | None,
        groups: int,
        kept_groups: int,
        scales: _Floats | None,
        /,
    ) -> None: ...
    def expand(
        self, step: Step, logits: bool, x: _Floats, routes: Routes, by: Experts, out: _Floats, /
    ) -> None: ...
    def combine(
        self,
        step: Step,
        logits: bool,
        x: _Floats,
        routes: Routes,
        by: Experts,
        out: _Floats,
        shared: _Floats | None,
        gate: _Floats | None,
        /,
    ) -> None: ...
    def linear_by_head(
        self, step: Step, logits: bool, x: _Floats, heads: Experts, out: _Floats, kept: int, /
    ) -> None: ...
    def softcap(self, step: Step, logits: bool, x: _Floats, cap: float, /) -> None: ...
    def all_gather(
        self,
        step: Step,
        logits: bool,
        repeat: int,
        link: Exchange,
        buffer: _Floats,
        bounds: Sequence[int],
        /,
    ) -> None: ...
    def all_reduce(self, step: Step, logits: bool, link: Exchange, buffer: _Floats, /) -> None: ...
