"""The CUDA back end beside the reference. Each check runs on a card or under the interpreter."""

import math
from dataclasses import replace

import numpy as np
import torch

from lockstep.kernels.cuda.checks.selfcheck import TOLERANCE
from lockstep.kernels.inputs import LogitEdits, SamplingInputs, StepInputs, StepLimits, TokenMasks
from lockstep.kernels.interface import Attention, Norm, Rotary, Rows
from lockstep.kernels.reference import ReferenceKernels
from lockstep.workers.models.decoder import load_decoder

# (settings, page size): grouped, ungrouped with an odd head size, and two with the most options.
ATTENTION_CASES = {
    "grouped": ({"heads": 4, "kv_heads": 1, "head_dim": 32, "pairs": 16}, 16),
    "latent": (
        {"heads": 3, "kv_heads": 1, "head_dim": 32, "latent": 24, "pairs": 4, "interleaved": True},
        16,
    ),
    "plain": ({"heads": 2, "kv_heads": 2, "head_dim": 24}, 5),
    "gemma": (
        {"heads": 3, "kv_heads": 1, "head_dim": 32, "pairs": 4, "interleaved": True}
        | {"window": 100, "softcap": 3.0, "norms": True},
        32,
    ),
    "variants": (
        {"heads": 2, "kv_heads": 1, "head_dim": 24, "pairs": 4, "gap": 8, "clip": 1.5}
        | {"window": 600, "sinks": True, "v_norm": True, "query_scales": True},
        16,
    ),
}


def step_inputs(sequences, token_ids=None, logit_rows=None):
    """A batch of (new tokens, length, pages). By default each sequence's last row gives logits."""
    starts = np.cumsum([0, *(new for new, _, _ in sequences)])
    table = np.zeros((len(sequences), max(len(pages) for _, _, pages in sequences)))
    for row, (_, _, pages) in zip(table, sequences, strict=True):
        row[: len(pages)] = pages
    fields = (
        np.arange(starts[-1]) if token_ids is None else token_ids,
        starts,
        [length for _, length, _ in sequences],
        table,
        starts[1:] - 1 if logit_rows is None else logit_rows,
    )
    return StepInputs(*(np.array(field, np.int32) for field in fields))


class Side:
    """One back end with a step, and seeded data that both sides' types can hold exactly."""

    def __init__(self, kernels, dtype, limits):
        self.kernels, self.dtype = kernels, dtype
        self.step = kernels.new_step(limits)
        self.tokens = Rows(self.step, "tokens")
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape, scale=1.0):
        return (scale * torch.randn(shape, generator=self._generator)).to(self.dtype)

    def buffer(self, rows, width, dtype=None):
        """Random columns from the middle of a wider buffer, whose edges are NaN."""
        whole = self.kernels.buffer(rows, width + 32, dtype).fill_(torch.nan)
        return whole[:, 16:-16].copy_(self.random(rows, width))

    def norm(self, kind, width):
        weight, bias = (self.random(width).float().to(self.kernels.device) for _ in range(2))
        return Norm(kind, weight, bias if kind == "layer" else None, 1e-5)

    def attention(self, heads, kv_heads, head_dim, pairs=0, interleaved=False, norms=False, **rest):
        angles = self.random(2048, pairs).float().to(self.kernels.device)
        q_norm, k_norm = (self.norm("rms", head_dim) if norms else None for _ in range(2))
        gap = rest.pop("gap", 0)
        rotary = Rotary(angles.cos(), angles.sin(), interleaved, gap) if pairs else None
        if rest.get("v_norm"):
            rest["v_norm"] = self.norm("rms", head_dim)
        for name, length, mean in (("sinks", heads, 6), ("query_scales", 2048, 1)):
            if rest.get(name):
                rest[name] = mean + self.random(length, scale=0.2).float().to(self.kernels.device)
        rest |= {"rotary": rotary, "q_norm": q_norm, "k_norm": k_norm}
        return Attention(heads, kv_heads, head_dim, 2 * head_dim**-0.5, **rest)


def compare(kernels, limits, work):
    """`work(side)` yields buffers, which must be the same on both sides, edges and all."""
    sides = (Side(k, kernels.dtype, limits) for k in (kernels, ReferenceKernels()))
    margin = TOLERANCE[kernels.dtype] if kernels.dtype != torch.float32 else 5e-5
    for index, pair in enumerate(zip(*map(work, sides), strict=True)):
        got, want = (buffer._base.float().cpu() for buffer in pair)
        torch.testing.assert_close(
            got, want, rtol=margin, atol=margin, equal_nan=True, msg=f"result {index}: {{}}".format
        )


def check_rowwise(kernels, width=1100):
    def work(side):
        k, step = side.kernels, side.step
        step.load(step_inputs([(2, 7, [0]), (1, 3, [1])], token_ids=[12, 3, 30]))
        table, x = k.pack(side.random(20, width)), side.buffer(4, width)
        k.embed_tokens(step, table, x, first_id=5, scale=1.5)
        k.add_positions(step, table, x)
        yield x
        k.select_logit_rows(step, x, picked := side.buffer(4, width))
        k.softcap(Rows(step, "logits"), picked, 0.7)
        yield picked
        k.scale(side.tokens, x, 0.3)
        k.activate(side.tokens, x, "sigmoid", x, side.buffer(4, width))
        yield x
        for norm in (side.norm("rms", width), side.norm("layer", width), None):
            x, out, residual = (side.buffer(4, width) for _ in range(3))
            k.norm(side.tokens, x, norm, out, residual)
            yield from (out, residual)
            k.norm(side.tokens, x, norm, residual, residual)
            k.norm(side.tokens, x, norm, x)
            yield from (residual, x)

    compare(kernels, StepLimits(4, 2, 4, 1, 16), work)


def check_linear(kernels, rows=70, outputs=75, inputs=100):
    def work(side):
        k = side.kernels
        side.step.load(step_inputs([(rows, rows, [0])]))
        x, bias = side.buffer(rows + 1, inputs), side.random(outputs)
        matrix, gate = (side.random(inputs, outputs, scale=inputs**-0.5).T for _ in range(2))
        for weight, dtype, count in (
            (k.pack(matrix), torch.float32, side.tokens),
            (k.pack(matrix, bias), None, side.tokens),
            (k.pack(matrix, bias, activation="relu"), None, Rows(side.step, "logits")),
            (k.pack(matrix, bias, activation="gelu"), None, Rows(side.step, "logits")),
            (k.pack(matrix, activation="gelu_tanh", gate=gate), None, Rows(side.step, "logits")),
            (k.pack(matrix, activation="silu", gate=gate), None, Rows(side.step, "logits")),
        ):
            k.linear(count, x, weight, out := side.buffer(rows + 1, outputs, dtype))
            yield out

    compare(kernels, StepLimits(rows, 1, 1, 1, rows), work)


class Pages:
    """A cache whose first `filled` slots hold a random prefix, and whose other slots are NaN."""

    def __init__(self, side, attention, filled, count, dtype=None):
        dtype = dtype or side.dtype
        size, shape = side.step.limits.page_size, (attention.kv_heads, attention.head_dim)
        self.cache = side.kernels.new_kv_cache(count, size, *shape, dtype, attention.latent)
        if attention.v_norm:  # As in Gemma 4, the pages have room for a wider layer.
            wide = side.kernels.new_kv_cache(count, size, 3, math.prod(shape), dtype)
            self.cache = side.kernels.narrow_kv_cache(wide, *shape)
        self.prefix = list(range(filled // size))
        self._free = list(range(filled // size, count))
        for pages in [self.cache.keys] + [self.cache.values] * (not attention.latent):
            pages.fill_(torch.nan).view(-1, *shape)[:filled] = side.random(filled, *shape)

    def take(self, count):
        return [self._free.pop() for _ in range(count)]


def check_attention(kernels, settings, page_size, prefix=560, page_type=None):
    """Prompts, decodes and drafts together, over shared prefixes and split contexts."""

    def work(side):
        attention = side.attention(**settings)
        filled, count = prefix // page_size * page_size, 2 * limits.max_pages_per_seq
        pages = Pages(side, attention, filled, count, page_type)
        base = len(pages.prefix) * page_size
        tails = [pages.prefix + pages.take(-(-16 // page_size)) for _ in range(4)]
        fresh = pages.take(-(-140 // page_size))
        width = attention.qkv_width
        for sequences in (
            [(1, base + 1, tails[0]), (131, 131, fresh), (12, base + 12, tails[1])],
            [(1, base + n, tails[i]) for i, n in enumerate((2, 13, 1, 1))] + [(1, 132, fresh)],
            [(3, base + 4, tails[2]), (1, 133, fresh)],
        ):
            side.step.load(step_inputs(sequences))
            out = side.buffer(160, attention.heads * attention.value_dim)
            side.kernels.attend(side.step, side.buffer(160, width), attention, pages.cache, out)
            yield out
        # A layer that shares the cache reads what the last step wrote.
        reader = replace(attention, queries_only=True)
        side.kernels.attend(side.step, side.buffer(160, reader.qkv_width), reader, pages.cache, out)
        yield out

    limits = StepLimits(160, 8, 8, (prefix + 160) // page_size, page_size)
    compare(kernels, limits, work)


def check_page_tables(kernels, window=300):
    """A full layer and a windowed one, each with its table, over a prefix that five rows share.

    The windowed table has given back what each row has left behind, and page 0 holds NaN.
    """
    shared, size, lengths = 32, 16, (900, 530, 700, 515, 640)
    limits = StepLimits(32, 8, 8, 60, size, page_tables=2)
    side = Side(kernels, kernels.dtype, limits)
    settings = {"heads": 2, "kv_heads": 1, "head_dim": 16}
    full = np.zeros((len(lengths), 60), np.int32)
    full[:, :shared] = 1 + np.arange(shared)
    full[:, shared:] = 1 + shared + np.arange(full[:, shared:].size).reshape(len(lengths), -1)
    count = int(full.max()) + 1
    for windowed, counts in ((1, (1, 1, 1, 1, 1)), (0, (1, 2, 12, 1, 1))):
        kept = np.arange(60) >= ((np.subtract(lengths, counts) - window + 1) // size)[:, None]
        tables = [full, np.where(kept, count - full, 0).astype(np.int32)][:: 1 if windowed else -1]
        inputs = step_inputs(list(zip(counts, lengths, tables[0], strict=True)))
        side.step.load(replace(inputs, more_tables=tables[1][None]))
        assert side.step.batch.grid.wide_tiles
        for table, reach in ((windowed, window), (1 - windowed, None)):
            attention = side.attention(**settings, window=reach, table=table)
            cache = kernels.new_kv_cache(count, size, 1, 16, side.dtype)
            for pages in (cache.keys, cache.values):
                pages.copy_(side.random(*pages.shape))[0] = torch.nan
            qkv, out = side.buffer(32, 64), side.buffer(32, 32)
            kernels.attend(side.step, qkv, attention, cache, out)
            keys, values = (pages.float().cpu() for pages in (cache.keys, cache.values))
            for seq, length in enumerate(lengths):
                row, seen = (
                    inputs.seq_starts[seq + 1] - 1,
                    slice(length - (reach or length), length),
                )
                k, v = (t[tables[table][seq]].flatten(0, 2)[seen] for t in (keys, values))
                own = qkv[row].float().cpu().view(4, 16)
                assert k[-1].equal(own[2]) and v[-1].equal(own[3])
                want = (own[:2] @ k.T * attention.scale).softmax(1) @ v
                margin = TOLERANCE[side.dtype]
                got = out[row].float().cpu()
                torch.testing.assert_close(got, want.flatten(), rtol=margin, atol=margin)


def check_fixed_order(kernels, settings, prefix=1040):
    """A position's bits are the same in a prompt, in a split decode and beside its sharers."""
    side = Side(kernels, kernels.dtype, StepLimits(16, 8, 8, prefix // 16 + 1, 16))
    attention = side.attention(**settings)
    pages = Pages(side, attention, prefix, prefix // 16 + 1)
    table = pages.prefix + pages.take(1)
    qkv = side.buffer(10, (attention.heads + 2 * attention.kv_heads) * attention.head_dim)

    def attend(sequences, rows):
        side.step.load(step_inputs(sequences))
        out = side.buffer(len(rows), attention.heads * attention.head_dim)
        kernels.attend(side.step, qkv[rows], attention, pages.cache, out)
        return out

    whole = attend([(10, prefix + 10, table)], list(range(10)))
    assert whole.isfinite().all()
    assert torch.equal(attend([(1, prefix + 8, table)], [7]), whole[7:8])
    assert side.step.batch.grid.parts > 1 and not side.step.batch.grid.wide_tiles
    assert torch.equal(attend([(4, prefix + 6, table)], [2, 3, 4, 5]), whole[2:6])
    assert side.step.batch.grid.wide_tiles

    x, matrix = side.buffer(10, 200), side.random(150, 200)
    results = []
    for rows, columns in ((slice(0, 10), slice(0, 150)), (slice(7, 8), slice(83, 150))):
        side.step.load(step_inputs([(len(x[rows]), 10, [0])]))
        results.append(side.buffer(len(x[rows]), len(matrix[columns])))
        kernels.linear(side.tokens, x[rows], kernels.pack(matrix[columns]), results[-1])
    assert torch.equal(results[0][7:8, 83:], results[1])


def check_graphs(model, new_kernels, steps=2):
    """Three sequences, whose prompts and decodes are padded, against the same steps run eagerly."""
    prompts = [list(range(3, 14)), [9, 8], [5]]
    graphed, eager = (
        Batcher(model, new_kernels(enforce_eager=flag), seqs=4, length=32, max_tokens=16)
        for flag in (False, True)
    )
    assert sorted(shape.tokens for shape in graphed.run.graphs) == [1, 2, 4, 16]
    assert not eager.run.graphs
    (tokens, logits), (eager_tokens, eager_logits) = (
        batcher.generate(prompts, steps) for batcher in (graphed, eager)
    )
    assert (graphed.step.batch.tokens, eager.step.batch.tokens) == (4, 3)
    assert tokens == eager_tokens
    margin = TOLERANCE[graphed.kernels.dtype]
    torch.testing.assert_close(logits, eager_logits, rtol=margin, atol=margin)
    # Neither warming up nor the padding row wrote to a page, page 0 included.
    for cache, eager_cache in zip(graphed.caches, eager.caches, strict=True):
        torch.testing.assert_close(cache.values, eager_cache.values, rtol=margin, atol=margin)
        assert cache.keys.flatten(2).any(2).sum() == 14 + 3 * (steps - 1)
    return graphed


def random_sampling(rng, rows, vocab):
    def choose(dtype, *values):
        return rng.choice(values, rows).astype(dtype)

    counts = rng.integers(0, min(vocab, 300), rows)
    edits = int(counts.sum())
    bits = rng.integers(-(2**31), 2**31, (3, -(-vocab // 32))).astype(np.int32)
    bits[0] = 0
    return SamplingInputs(
        temperature=choose(np.float32, 0, 1e-30, 0.5, 1, 1, 2),
        top_k=choose(np.int32, 0, 0, 1, 7, 50, vocab + 1),
        top_p=choose(np.float32, 1, 1, 1e-6, 0.5, 0.9),
        min_p=choose(np.float32, 0, 0, 0.05, 1),
        uniform=choose(np.float64, 1e-9, *rng.random(9)),
        forced_ids=choose(np.int32, *[-1] * 7, vocab - 1),
        num_logprobs=choose(np.int32, -1, -1, 0, 3),
        edits=LogitEdits(
            starts=np.cumsum([0, *counts]).astype(np.int32),
            token_ids=np.concatenate([rng.permutation(vocab)[:n] for n in counts]).astype(np.int32),
            bias=rng.choice([0, 8, -np.inf], edits).astype(np.float32),
            repetition=rng.choice([1, 1.3], edits).astype(np.float32),
            penalty=rng.choice([0, 0.5], edits).astype(np.float32),
        ),
        masks=TokenMasks(choose(np.int32, -1, -1, -1, 0, 1, 1, 2, 2), bits),
    )


def check_score_modes(kernels, rows=32, vocab=150):
    rng = np.random.default_rng(0)
    inputs = replace(
        random_sampling(rng, rows, vocab),
        temperature=rng.choice([0, 0.5, 2], rows).astype(np.float32),
        num_logprobs=np.full(rows, 3, np.int32),
        modes=np.resize(np.int32([0, 1, 2, 3]), rows),
    )
    logits = torch.from_numpy(rng.normal(0, 3, (rows, vocab)).astype(np.float32))
    assert np.isneginf(assert_same_samples(kernels, logits, inputs).top_logprobs).any()


def assert_same_samples(kernels, logits, inputs):
    buffer = kernels.buffer(len(logits) + 1, logits.shape[1], torch.float32)
    buffer[:-1] = logits
    got = kernels.sample(buffer, inputs).result()
    want = ReferenceKernels().sample(logits, inputs)
    for name in ("status", "token_ids", "ranks", "top_ids"):
        np.testing.assert_array_equal(getattr(got, name), getattr(want, name), name)
    for name in ("logprobs", "top_logprobs"):
        np.testing.assert_allclose(
            getattr(got, name), getattr(want, name), 1e-5, 1e-4, err_msg=name
        )
    return got


def check_sampling(kernels, rows, vocab):
    rng = np.random.default_rng(vocab)
    logits = torch.from_numpy(rng.normal(0, 6, (rows, vocab)).astype(np.float32))
    logits[::2] = logits[::2].round()  # ties at every cut-off
    logits[1, -1], logits[3, 0], logits[5, vocab // 2] = torch.nan, torch.inf, -torch.inf
    inputs = random_sampling(rng, rows, vocab)
    assert_same_samples(kernels, logits, inputs)
    assert_same_samples(kernels, logits[:8], replace(random_sampling(rng, 8, vocab), masks=None))


class Batcher:
    """Greedy decoding of a batch on one model, with no engine."""

    def __init__(self, model, kernels, *, seqs, length, max_tokens, exchange=None):
        self.kernels, self.pages = kernels, -(-length // 16)
        self.step = kernels.new_step(StepLimits(max_tokens, seqs, seqs, self.pages, 16))
        self.decoder = load_decoder(model, kernels, self.step, exchange)
        dtype = getattr(kernels, "dtype", torch.float32)
        self.caches = caches = self.decoder.new_caches(seqs * self.pages, dtype)
        decoder = self.decoder
        self.run = kernels.record(self.step, lambda: decoder.forward(caches))

    def feed(self, chunks, lengths):
        """Append a chunk to each sequence, bringing it to its length. Returns the last logits."""
        sequences = [
            (len(chunk), length, range(seq * self.pages, (seq + 1) * self.pages))
            for seq, (chunk, length) in enumerate(zip(chunks, lengths, strict=True))
        ]
        self.step.load(step_inputs(sequences, [token for chunk in chunks for token in chunk]))
        self.run()
        return self.decoder.logits[: len(chunks)]

    def generate(self, prompts, steps):
        """The tokens [steps][sequences] and their logits [steps, sequences, vocab]."""
        chunks, lengths = prompts, np.array([len(prompt) for prompt in prompts])
        tokens, logits = [], []
        for done in range(steps):
            logits.append(self.feed(chunks, lengths + done).cpu().clone())
            samples = self.kernels.sample(self.decoder.logits, greedy(len(prompts))).result()
            tokens.append(samples.token_ids.tolist())
            chunks = [[token] for token in tokens[-1]]
        return tokens, torch.stack(logits)


def greedy(rows):
    zeros, none = np.zeros(rows, np.float32), np.full(rows, -1, np.int32)
    return SamplingInputs(zeros, none + 1, zeros + 1, zeros, np.zeros(rows), none, none)
