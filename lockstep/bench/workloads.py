"""What is measured, and how any engine is timed on it. Standard library only: peers load it too."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

Generate = Callable[[list[list[int]], int], int]  # (prompts, tokens for each) -> tokens made

_FIRST_PLAIN_ID = 3  # the lowest ids are often special tokens


@dataclass(frozen=True)
class Workload:
    """Random prompts sent all at once, each answered greedily to its full length."""

    name: str
    sequences: int
    input_tokens: int
    output_tokens: int
    prefix_tokens: int = 0  # These come before each prompt, and are already cached.

    @property
    def decode_only(self) -> bool:
        """Behind a prefix, the prompts and the first token of each reply are not timed."""
        return self.prefix_tokens > 0 and self.output_tokens > 1

    @property
    def counted_tokens(self) -> int:
        """The tokens in the rate: the prompt's for a pure prefill, else the generated ones."""
        if self.output_tokens == 1:
            return self.sequences * self.input_tokens
        return self.sequences * (self.output_tokens - self.decode_only)

    @property
    def context_tokens(self) -> int:
        return self.prefix_tokens + self.input_tokens + self.output_tokens


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("one-stream", 1, 16, 256),
        Workload("prompt", 1, 512, 1),
        Workload("batch", 32, 128, 128),
        Workload("shared-prefix", 32, 4, 33, prefix_tokens=4096),
    )
}


def random_tokens(rng: random.Random, count: int, vocab_size: int) -> list[int]:
    return [rng.randrange(_FIRST_PLAIN_ID, vocab_size) for _ in range(count)]


def time_workload(generate: Generate, workload: Workload, vocab_size: int, seed: int) -> float:
    """Seconds for the counted tokens. Each seed has new prompts, so no cache can answer them."""
    rng = random.Random(f"{workload.name}/{seed}")
    prefix = random_tokens(random.Random(0), workload.prefix_tokens, vocab_size)

    def timed(sequences: int, output_tokens: int) -> float:
        prompts = [
            prefix + random_tokens(rng, workload.input_tokens, vocab_size) for _ in range(sequences)
        ]
        started_s = time.perf_counter()
        made = generate(prompts, output_tokens)
        elapsed_s = time.perf_counter() - started_s
        if made != sequences * output_tokens:
            raise RuntimeError(f"asked for {sequences * output_tokens} tokens and got {made}")
        return elapsed_s

    if prefix:
        timed(1, 1)  # fills the cache
    untimed_s = timed(workload.sequences, 1) if workload.decode_only else 0.0
    return timed(workload.sequences, workload.output_tokens) - untimed_s
