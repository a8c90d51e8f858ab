"""The engines that can be timed in this process, and timing them in alternation."""

import logging
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lockstep.bench.workloads import Generate, Workload, time_workload
from lockstep.llm import LLM
from lockstep.protos.model import ResolvedModel
from lockstep.protos.text.sampling import SamplingParams

logger = logging.getLogger(__name__)

Timer = Callable[[Workload, int], float]  # (workload, seed) -> seconds


def timer_of(generate: Generate, vocab_size: int) -> Timer:
    return lambda workload, seed: time_workload(generate, workload, vocab_size, seed)


def warm_up(llm: LLM) -> None:
    """The prompt is text, since the reply to a stray token is often blank, which is logged."""
    llm.generate("Once upon", SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)


def lockstep_generate(llm: LLM, prompts: list[list[int]], count: int) -> int:
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs)


def transformers_timers(model: ResolvedModel, device: str, threads: int) -> dict[str, Timer]:
    """Batched `generate` at each dtype, for `fastest` to choose from."""
    import torch
    from transformers import AutoModelForCausalLM

    def generate(network: Any, prompts: list[list[int]], count: int) -> int:
        torch.set_num_threads(threads)
        ids = torch.tensor(prompts, device=device)
        out = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=count,
            min_new_tokens=count,
            pad_token_id=0,
        )
        return int(out[:, ids.shape[1] :].cpu().numel())

    source = model.config
    timers = {}
    for dtype in ("float32", "bfloat16", "float16"):
        network: Any = AutoModelForCausalLM.from_pretrained(
            source.model, revision=source.revision, cache_dir=source.download_dir, dtype=dtype
        )
        timers[dtype] = timer_of(partial(generate, network.to(device)), model.vocab_size)
    return timers


def fastest(timers: Mapping[str, Timer], workload: Workload) -> str:
    """The setting that runs a scaled-down trial of this workload soonest."""
    if len(timers) == 1:
        return next(iter(timers))
    trial = Workload(
        f"{workload.name} trial",
        min(workload.sequences, 8),
        min(workload.input_tokens, 256 // min(workload.sequences, 8)),
        max(min(workload.output_tokens, 8), workload.output_tokens // 8),
        workload.prefix_tokens // 4,
    )
    for timer in timers.values():
        timer(Workload("warm-up", 1, 4, 2), 0)
    return min(timers, key=lambda name: timers[name](trial, 0))


def alternate(
    timers: Mapping[str, Timer], workload: Workload, repeats: int
) -> dict[str, list[float]]:
    """Each engine's tokens/s per round. Taking turns spreads the machine's drift over them all."""
    rates: dict[str, list[float]] = {name: [] for name in timers}
    for seed in range(repeats):
        for name, timer in timers.items():
            rates[name].append(workload.counted_tokens / timer(workload, seed))
            logger.info("%s, %s: %.1f tokens/s", workload.name, name, rates[name][-1])
    return rates


def summary(workload: Workload, rates: Mapping[str, list[float]], limit: float | None) -> Any:
    """One row of a report: medians, their runs, and the machine's limit if it is known."""
    return {
        "workload": vars(workload),
        "limit_tokens_per_s": limit,
        "engines": {
            name: {"tokens_per_s": statistics.median(runs), "runs": runs}
            for name, runs in rates.items()
        },
    }
