"""Random calls of every binding of the CPU kernels' module, with an argument spoilt in some.

A call either works or is refused. Half of the buffers lie within a frame, which shows a stray write
in any build. The others fill their allocation, so that AddressSanitizer sees a stray read too.
"""

import random
from collections import deque
from contextlib import suppress
from enum import Enum

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu._native import Activation, Format

REFUSALS = (ValueError, TypeError, MemoryError, _native.ExchangeClosedError)
INTS = [-(2**63), -(2**31), -2, -1, 0, 1, 2**16 + 1, 2**26 + 1, 2**31 - 1, 2**31, 2**62, 2**63 - 1]
FLOATS = [np.nan, np.inf, -np.inf, -1.0, 0.0, 1e-44, 1.0, 3e38, -3e38]
DTYPES = [np.uint8, np.int16, np.int32, np.int64, np.float16, np.float32, np.float64, ">f4"]
FLOAT_FORMATS = [Format.float32, Format.bfloat16, Format.float16]
# Around the ends of vectors, panels and quantization groups.
WIDTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 100]
FRAME = 12345.0
STATE_SLOTS = 13


class RefusedError(Exception):
    """Ends the action that needed the call."""


def exchange_memory(size):
    """On the heap, where sanitizers see it. Torch aligns it as the exchange asks."""
    return torch.zeros(_native.Exchange.bytes_for(size), dtype=torch.uint8).numpy()


def misaligned(array):
    raw = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    raw[...] = array
    return raw


class Caller:
    """Makes arguments, spoils some, and notes what became of each binding's calls."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.choice, self.randint = self.random.choice, self.random.randint
        self.accepted, self.refused = set(), set()
        self.frames = []
        # Few, so that most objects soon live only through the programs that use them.
        self.strangers = deque([None], maxlen=6)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def floats(self, *shape):
        values = self.numbers.standard_normal(shape, np.float32)
        if values.size and self.chance(0.1):
            values.flat[self.random.randrange(values.size)] = self.choice(FLOATS)
        return values

    def ints(self, low, high, *shape):
        return self.numbers.integers(low, high, shape, np.int32, endpoint=True)

    def buffer(self, rows, cols):
        if self.chance():
            return self.floats(rows, cols)
        frame = np.full((rows + 2, cols + 2), FRAME, np.float32)
        frame[1:-1, 1:-1] = self.floats(rows, cols)
        self.frames.append(frame)
        return frame[1:-1, 1:-1]

    def check_frames(self):
        for frame in self.frames:
            assert (frame[[0, -1]] == FRAME).all() and (frame[:, [0, -1]] == FRAME).all()

    def resized(self, array):
        shape, axis = list(array.shape), self.random.randrange(array.ndim)
        shape[axis] = self.choice([0, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis]])
        if array.ndim == 2 and array.dtype == np.float32:
            return self.buffer(*shape)
        return np.resize(array, shape).copy()

    def with_odd_entry(self, array):
        array = array.copy()
        if array.size:
            odd = FLOATS if array.dtype.kind == "f" else [*INTS, int(array.max()) + 1]
            array.flat[self.random.randrange(array.size)] = np.array(self.choice(odd)).astype(
                array.dtype
            )
        return array

    def spoil_array(self, array):
        forms = [
            lambda a: a[::-1],
            lambda a: a[..., ::-1],
            lambda a: a.repeat(2, -1)[..., ::2],
            lambda a: as_strided(a, strides=(0, *a.strides[1:])),
            lambda a: as_strided(a, writeable=False),
            lambda a: a.astype(self.choice(DTYPES)),
            lambda a: a[None],
            lambda a: torch.from_numpy(a.copy()),
            np.ravel,
            np.asfortranarray,
            np.ndarray.tolist,
            memoryview,
            misaligned,
        ]
        return self.choice([self.resized, self.with_odd_entry, self.choice(forms)])(array)

    def spoil(self, value):
        if value is None or self.chance(0.05):
            return self.choice([None, "text", 1, *self.strangers])
        if isinstance(value, np.ndarray):
            return self.spoil_array(value)
        if isinstance(value, tuple | list):
            if not value or self.chance(0.2):
                return self.choice([value[1:], value + value[:1], value[::-1]])
            at = self.random.randrange(len(value))
            return type(value)([*value[:at], self.spoil(value[at]), *value[at + 1 :]])
        if isinstance(value, Enum):
            return self.choice([*type(value), 5, -1])
        if isinstance(value, bool):
            return not value
        if isinstance(value, int):
            return self.choice(INTS if self.chance() else [value - 1, value + 1, 2 * value])
        if isinstance(value, float):
            return self.choice(FLOATS)
        if isinstance(value, str | bytes):
            return value[1:]
        kin = [other for other in self.strangers if type(other) is type(value)]
        return self.choice([*kin, type(value).__new__(type(value))])

    def __call__(self, name, *arguments, risk=0.15):
        """Call a binding such as "Step" or "Step.load". A method's first argument is its object."""
        binding, arguments = _native, list(arguments)
        for part in name.split("."):
            binding = getattr(binding, part)
        if isinstance(binding, property):
            binding = binding.fget
        for at in self.random.sample(range(len(arguments)), len(arguments)):
            if not self.chance(risk):
                break
            arguments[at] = self.spoil(arguments[at])
        try:
            result = binding(*arguments)
        except REFUSALS:
            self.refused.add(name)
            raise RefusedError from None
        self.accepted.add(name)
        if type(result).__module__ == _native.__name__:
            self.strangers.append(result)
        return result


class Session:
    """One device, step and program, and what may be done with them in any order."""

    def __init__(self, call):
        self.call, self.recorded, self.ran = call, [], set()
        isa = call.choice(call("supported_isas"))
        self.device = call("Device", call.randint(1, 3), isa)
        self.page_size = call.choice([1, 3, 8, 16, 48, 256])
        self.length = call.choice([1, 9, 130, 300])
        self.pages = 4 * -(-self.length // self.page_size)
        self.tables = call.randint(1, 3)
        self.step = call("Step", self.device, 64, 4, 64, self.page_size, self.tables)
        self.program = call("Program", self.device)
        self.adapters = self.routes = None
        self.load()

    def load(self):
        call, width = self.call, self.pages // 4
        lens = call.ints(1, self.length, call.choice([0, 1, 1, 2, 3, 4]))
        lens[:1] = self.length
        counts = np.minimum(call.ints(call.choice([0, 1]), call.choice([1, 14]), len(lens)), lens)
        starts = np.cumsum([0, *counts], dtype=np.int32)
        table = call.numbers.permutation(self.pages).astype(np.int32).reshape(4, width)[: len(lens)]
        shared = call.choice([0, call.randint(0, width)])
        table[:, :shared] = table[:1, :shared]
        tokens = int(starts[-1])
        wanted = np.flatnonzero(call.numbers.random(tokens) < 0.7).astype(np.int32)
        slots = call.ints(-1, 2, call.choice([0, len(lens), len(lens)]))
        more = (table + np.arange(1, self.tables, dtype=np.int32)[:, None, None]) % self.pages
        ids = call.ints(-1, 100, tokens)
        # Each sequence has three state slots of its own, and all may start from the last one.
        sources = [call.choice([-1, 3 * seq, STATE_SLOTS - 1]) for seq in range(len(lens))]
        targets = np.full(tokens, -1, np.int32)
        for seq, count in enumerate(counts):
            rows = starts[seq] + call.numbers.permutation(count)[: call.randint(0, 3)]
            targets[rows] = 3 * seq + np.arange(len(rows))
        states = np.array(sources, np.int32), targets[: call.choice([0, tokens, tokens])]
        types = call.ints(0, 1, call.choice([0, tokens]))
        lens = counts.astype(np.int32) if call.chance(0.3) else lens  # whole, as spans must be
        ends = np.repeat(lens, counts)
        positions = np.arange(tokens) + ends - np.repeat(starts[1:], counts)
        fields = [call.ints(-1, 3, tokens), ends - 1, positions, positions // 2, positions // 3]
        pictures = np.stack(fields, 1).astype(np.int32)[: call.choice([0, tokens])]
        batch = (ids, starts, lens, table, wanted, slots, more, *states, types, pictures)
        call("Step.load", self.step, *batch)
        self.counts = {False: tokens, True: len(wanted)}

    def run(self):
        self.call("Program.run", self.program)
        if self.counts[True]:
            self.ran.update(self.recorded)

    def record(self, kernel, *arguments):
        self.call(f"Program.{kernel}", self.program, self.step, *arguments, risk=0.35)
        self.recorded.append(f"Program.{kernel}")

    def rows(self):
        logits = self.call.chance()
        return logits, self.counts[logits]

    def widths(self, count):
        return [self.call.choice(WIDTHS) for _ in range(count)]

    def float_weight(self, outputs, inputs, gated=False, kind=None):
        call = self.call
        stored, quantization = kind or self.float_kind()

        def matrix():
            values = (
                call.floats(inputs, outputs).T if call.chance() else call.floats(outputs, inputs)
            )
            return values if stored == Format.float32 else values.view(np.int32).astype(np.int16)

        if not gated and call.chance(0.3):
            blocks = np.split(matrix(), range(32, outputs, 32))
            return call("pack_blocks", self.device, blocks, outputs, inputs, stored, quantization)
        gate = matrix() if gated else None
        bias = call.floats(outputs * (1 + gated)) if call.chance() else None
        activation = call.choice(list(Activation))
        return call("Weight", self.device, matrix(), gate, bias, stored, activation, quantization)

    def float_kind(self):
        return self.call.choice(FLOAT_FORMATS), self.call.choice([None, Format.int8, Format.int4])

    def integer_weight(self, outputs, inputs, gated, bits):
        call = self.call
        size = call.choice([32, 64, inputs])
        groups = (outputs, -(-inputs // size))

        def matrix():
            levels = call.ints(0, 2**bits - 1, outputs, inputs).astype(np.uint8)
            return levels, call.floats(*groups), call.ints(0, 2**bits, *groups).astype(np.float32)

        gate = matrix() if gated else None
        bias = call.floats(outputs * (1 + gated)) if call.chance() else None
        order = call.ints(0, inputs - 1, inputs) if call.chance() else None
        activation = call.choice(list(Activation))
        return call(
            "pack_integers", self.device, matrix(), gate, bias, activation, bits, size, order
        )

    def minifloat_weight(self, outputs, inputs, gated, bits):
        call = self.call
        bits = 8 if inputs % 2 else bits
        size = call.choice([16, 32] if bits == 4 else [16, 48, inputs])
        groups = (outputs, -(-inputs // size))

        def matrix():
            codes = call.ints(0, 126, outputs, inputs * bits // 8).astype(np.uint8)
            scales = call.ints(8, 247, *groups).astype(np.uint8 if bits == 4 else np.float32)
            return codes, scales, call.floats(outputs)

        gate = matrix() if gated else None
        bias = call.floats(outputs) if not gated and call.chance() else None
        activation = call.choice(list(Activation))
        return call("pack_minifloats", self.device, matrix(), gate, bias, activation, bits, size)

    def weights(self, count, outputs, inputs):
        call = self.call
        if call.chance(0.3):
            pack = call.choice([self.integer_weight, self.minifloat_weight])
            kind = call.choice([4, 8])
        else:
            pack, kind = self.float_weight, self.float_kind()
        return [pack(outputs, inputs, call.chance(), kind) for _ in range(count)]

    def new_norm(self, width):
        call = self.call
        if call.chance(0.3):
            return None
        bias = call.floats(width) if call.chance() else None
        return call("Norm", call.floats(width), bias, 1e-5, call.chance())

    def embed_tokens(self):
        vocab, width = self.widths(2)
        table, out = self.float_weight(vocab, width), self.call.buffer(self.counts[False], width)
        self.record("embed_tokens", table, out, self.call.randint(0, 9), 2.0)

    def add_positions(self):
        [width] = self.widths(1)
        table = self.float_weight(self.length, width)
        self.record("add_positions", table, self.call.buffer(self.counts[False], width))

    def norm(self):
        call, (logits, rows), [width] = self.call, self.rows(), self.widths(1)
        x, out, residual = (call.buffer(rows, width) for _ in range(3))
        out, residual = call.choice([x, out, residual]), call.choice([None, residual])
        self.record("norm", logits, x, self.new_norm(width), out, residual)

    def linear(self):
        call, (logits, rows), (outputs, inputs) = self.call, self.rows(), self.widths(2)
        [weight] = self.weights(1, outputs, inputs)
        assert call("Weight.nbytes", weight) >= 0
        for region in call("Weight.regions", weight):
            region.tobytes()  # A sanitizer checks that all of it may be read.
        self.record("linear", logits, call.buffer(rows, inputs), weight, call.buffer(rows, outputs))

    def look_into(self, kind, cache):
        assert min(self.call(f"{kind}.layout", cache)) >= 0
        self.call(f"{kind}.memory", cache)[-1:].tobytes()  # A sanitizer checks that its end is its.

    def attend(self):
        call, tokens, [dim] = self.call, self.counts[False], self.widths(1)
        kv_heads = call.randint(1, 2)
        stored = call.choice([*FLOAT_FORMATS, Format.float8_e4m3fn, Format.float8_e5m2])
        heads, pairs = kv_heads * call.choice([1, 2, 7]), call.randint(0, dim // 2)
        shape = call.choice([(kv_heads, dim), (1, kv_heads * dim), (kv_heads + 1, dim + 3)])
        latent = call.randint(1, dim) if shape == (kv_heads, dim) and call.chance() else 0
        cache = call("KVCache", self.device, self.pages, self.page_size, *shape, stored, latent)
        if shape != (kv_heads, dim):
            cache = call("narrow_cache", cache, kv_heads, dim)
        self.look_into("KVCache", cache)
        queries_only = call.chance()
        read = heads if queries_only else heads + (1 if latent else 2) * kv_heads
        qkv, out = call.buffer(tokens, read * dim), call.buffer(tokens, heads * (latent or dim))
        layer = (
            heads,
            kv_heads,
            dim,
            call.choice([1, 5, 140, 2**31 - 1]),
            0.3,
            call.choice([0.0, 5.0]),
        )
        rotary = call.buffer(self.length, pairs), call.buffer(self.length, pairs), call.chance()
        norms, table = (self.new_norm(dim), self.new_norm(dim)), call.randint(0, self.tables - 1)
        variants = (
            None if latent else self.new_norm(dim),
            call.randint(0, dim - 2 * pairs),
            call.choice([0.0, 0.5]),
            *(call.buffer(1, call.choice([0, width])) for width in (self.length, heads)),
            queries_only,
        )
        axes = [call.randint(0, 2) for _ in range(call.choice([0, pairs]))]
        variants += call.choice([(), (None, 0, call.chance(), axes)])
        self.record("attend", qkv, cache, out, *layer, *rotary, *norms, table, *variants)

    def pictures(self):
        call, [width] = self.call, self.widths(1)
        x = call.buffer(self.counts[False], width)
        self.record("place_pictures", call.buffer(4, width), x, call.chance())
        self.record("clamp", False, x, -1.0, 0.5, x)

    def attend_spans(self):
        call, tokens, [dim] = self.call, self.counts[False], self.widths(1)
        kv_heads, pairs = call.randint(1, 2), call.randint(0, dim // 2)
        heads = kv_heads * call.choice([1, 3])
        qkv, out = (call.buffer(tokens, count * dim) for count in (heads + 2 * kv_heads, heads))
        bias, by_row = call.buffer(heads, call.choice([0, 1, 9])), call.chance()
        layer = (heads, kv_heads, dim, call.choice([1, 5, 2**31 - 1]), 0.3, call.choice([0.0, 5.0]))
        rotary = call.buffer(64, pairs), call.buffer(64, pairs), call.chance()
        others = (*(self.new_norm(dim) for _ in range(3)), call.randint(0, dim - 2 * pairs), 0.5)
        self.record("attend_spans", qkv, out, bias, by_row, *layer, *rotary, *others)

    def pool_rows(self):
        call, [width] = self.call, self.widths(1)
        x, out = (call.buffer(self.counts[logits], width) for logits in (False, True))
        self.record("add_token_types", self.float_weight(2, width), x)
        self.record("pool_rows", x, call.choice(list(_native.PoolMode)), out)

    def recur(self):
        call, tokens, (key_dim, value_dim) = self.call, self.counts[False], self.widths(2)
        groups, taps, delta = call.randint(1, 2), call.choice([1, 2, 4, 16]), call.chance()
        heads = groups * call.choice([1, 2, 9])
        states = call("States", self.device, STATE_SLOTS, groups, heads, key_dim, value_dim, taps)
        self.look_into("States", states)
        channels, width = 2 * groups * key_dim + heads * value_dim, heads * value_dim
        x, out = (
            call.buffer(tokens, channels + width + (1 + delta) * heads),
            call.buffer(tokens, width),
        )
        lengths = call.choice([0, channels]), heads, heads, 0 if delta else heads
        layer = call.buffer(taps, channels), *(call.buffer(1, length) for length in lengths)
        norm = call("Norm", call.floats(width), None, 1e-5, False)
        self.record("recur", x, delta, *layer, 0.0, 2.0, norm, states, out)

    def select_logit_rows(self):
        [width] = self.widths(1)
        x, out = (self.call.buffer(self.counts[logits], width) for logits in (False, True))
        self.record("select_logit_rows", x, out)

    def softcap(self):
        logits, rows = self.rows()
        kernel = self.call.choice(["softcap", "scale"])
        self.record(kernel, logits, self.call.buffer(rows, *self.widths(1)), 3.0)

    def activate(self):
        call, (logits, rows), [width] = self.call, self.rows(), self.widths(1)
        x, out, gate = (call.buffer(rows, width) for _ in range(3))
        activation = call.choice(list(Activation))
        self.record("activate", logits, x, activation, out, call.choice([None, gate]))

    def adapt(self):
        call, (logits, rows), (outputs, inputs) = self.call, self.rows(), self.widths(2)
        adapters = call("Adapters", self.device, 3, 17, outputs, inputs)
        self.adapters = adapters, outputs, inputs
        self.record(
            "adapt", logits, call.buffer(rows, inputs), adapters, call.buffer(rows, outputs)
        )
        for _ in range(3):
            self.change_adapter()

    def change_adapter(self):
        if self.adapters is None:
            return
        call, (adapters, outputs, inputs) = self.call, self.adapters
        slot, rank = call.randint(0, 2), call.choice([1, 8, 17])
        if call.chance(0.3):
            call("Adapters.clear", adapters, slot)
        else:
            call(
                "Adapters.load",
                adapters,
                slot,
                call.floats(rank, inputs),
                call.floats(outputs, rank),
            )

    def mixture(self):
        call, (logits, rows), (outputs, inputs) = self.call, self.rows(), self.widths(2)
        if self.routes is None:
            count = call.randint(1, 4)
            picks = call.randint(1, count)
            self.routes = call("Routes", self.device, rows, count, picks), count, picks
        routes, count, picks = self.routes
        if call.chance(0.8):
            bias, scales = (call.floats(count) if call.chance() else None for _ in range(2))
            groups = 2 if count == 4 and bias is not None else 1
            routing = (call.chance(), bias, groups, call.randint(1, groups), scales)
            self.record("route", logits, call.buffer(rows, count), routes, *routing)
        clamp = (1.7, 7.0) if call.chance(0.1) else (0.0, 0.0)
        experts = call("Experts", self.weights(count, outputs, inputs), *clamp)
        kernel, ins, outs = call.choice([("expand", 1, picks), ("combine", picks, 1)])
        x, out = call.buffer(rows * ins, inputs), call.buffer(rows * outs, outputs)
        shared = [call.buffer(rows, width) if call.chance() else None for width in (outputs, 1)]
        self.record(kernel, logits, x, routes, experts, out, *shared * (kernel == "combine"))

    def linear_by_head(self):
        call, (logits, rows), (outputs, inputs) = self.call, self.rows(), self.widths(2)
        count, kept, kind = call.randint(1, 3), call.randint(0, 5), call.choice(FLOAT_FORMATS)
        weights = [self.float_weight(outputs, inputs, kind=(kind, None)) for _ in range(count)]
        x, out = (call.buffer(rows, count * (width + kept)) for width in (inputs, outputs))
        self.record("linear_by_head", logits, x, call("Experts", weights, 0.0, 0.0), out, kept)

    def collectives(self):
        """With one rank, so that nothing waits. `rank_calls` has several."""
        call, (logits, rows), [width] = self.call, self.rows(), self.widths(1)
        call("Exchange.bytes_for", 1)
        link, repeat = call("Exchange", exchange_memory(1), 0, 1), call.randint(1, 3)
        if call.chance():
            self.record("all_reduce", logits, link, call.buffer(rows, width))
        else:
            buffer = call.buffer(repeat * rows, width)
            self.record("all_gather", logits, repeat, link, buffer, [0, width])
        for _ in range(3):
            with suppress(RefusedError):
                collective(call, call.random, link, 1, risk=0.4)
        if call.chance(0.3):
            call("Exchange.close", link, risk=0.4)

    def sample(self):
        call, rows = self.call, self.call.randint(0, 4)
        vocab = call.choice([*WIDTHS, 127, 128, 129, 700])

        def column(dtype, *values):
            return np.array(call.random.choices(values, k=rows), dtype)

        starts = np.cumsum([0, *call.ints(0, 5, rows)], dtype=np.int32)
        amounts = [
            np.array(call.random.choices(FLOATS, k=starts[-1]), np.float32) for _ in range(3)
        ]
        edits = starts, call.ints(0, vocab - 1, starts[-1]), *amounts
        masks = (
            call.ints(-1, 1, rows),
            call.ints(-1, call.choice([0, 2**31 - 1]), 2, -(-vocab // 32)),
        )
        logits = call.buffer(rows, vocab)
        logits[...] = call.choice([logits, logits.round(), np.sign(logits) * np.float32(3e38)])
        arguments = [
            column(np.float32, 0, 1e-44, 0.7, 3e38),
            column(np.int32, -1, 0, 1, 5, vocab - 1, vocab, 2**31 - 1),
            column(np.float32, 0, 1e-9, 0.9, 1),
            column(np.float32, 0, 0.1, 1),
            column(np.float64, 0, 0.5, np.nextafter(1, 0)),
            column(np.int32, -1, -1, -1, vocab - 1),
            column(np.int32, -1, 0, 3, vocab + 1),
            call.choice([None, edits]),
            call.choice([None, masks]),
            call.choice([None, column(np.int32, 0, 1, 2, 3)]),
        ]
        tokens, *_, top, _ = call("Device.sample", self.device, logits, *arguments, risk=0.4)
        # A spoilt buffer is at most twice as wide.
        assert all(((ids >= 0) & (ids < 2 * vocab)).all() for ids in (tokens, top))

    def play(self):
        kernels = [self.embed_tokens, self.add_positions, self.norm, self.select_logit_rows]
        kernels += [self.softcap, self.activate, self.adapt, self.collectives, self.recur]
        kernels += [self.linear, self.attend, self.mixture] * 2 + [self.linear_by_head]
        kernels += [self.attend_spans, self.pool_rows, self.pictures]
        others = [self.load, self.run, self.change_adapter, self.sample]
        actions = [self.call.choice(kernels), self.run]
        actions += self.call.random.choices(kernels + others * 3, k=self.call.randint(0, 6))
        for action in [*actions, self.run]:
            with suppress(RefusedError):
                action()


def collective(call, script, link, size, risk):
    """The collective that `script` picks, which is the same on every rank that shares its seed."""
    # Some fill a slot of 128 KiB exactly, and some need several.
    rows, cols = script.choice([(0, 3), (1, 1), (3, 17), (2, 2**14), (3, 11000)])
    bounds = sorted(script.randint(0, cols) for _ in range(size + 1))
    message = bytes(script.choice([0, 5, 2**17, 2**17 + 1]))
    buffer, source = call.buffer(rows, cols), script.randrange(size)
    name, *arguments = script.choice(
        [("all_gather", buffer, bounds), ("all_reduce", buffer), ("broadcast", message, source)]
    )
    call(f"Exchange.{name}", link, *arguments, risk=risk)


def rank_calls(link, rank, size, seed):
    """One rank's calls, which part from the others' as soon as one is spoilt."""
    call, script = Caller(seed * size + rank), random.Random(seed)
    try:
        for _ in range(12):
            with suppress(RefusedError):
                collective(call, script, link, size, risk=0.05)
    finally:
        link.close()
    call.check_frames()


def play(seed, sessions):
    """Gives the bindings that accepted a call, those that refused one, and the kernels that ran."""
    call, ran = Caller(seed), set()
    for _ in range(sessions):
        with suppress(RefusedError):
            session = Session(call)
            session.play()
            ran |= session.ran
        call.check_frames()
        call.frames.clear()
    return call.accepted, call.refused, ran
