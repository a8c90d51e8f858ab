"""Offline throughput of `LLM.generate`, beside this machine's limits."""

import platform
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.bench import runners
from lockstep.bench.report import Report
from lockstep.bench.roofline import ModelCost, limit_tokens_per_s
from lockstep.bench.workloads import Workload
from lockstep.llm import LLM
from lockstep.options.args import EngineArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import ConfigError
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.rank.host import usable_cpus


def measure_throughput(
    options: dict[str, Any], workloads: Sequence[Workload], repeats: int, baseline: bool
) -> Report:
    """Time each workload, in alternation with `transformers` if `baseline`."""
    config = cluster_config(EngineArgs(**options), log_hints=False)
    model = resolve_model(config.model)
    for workload in workloads:
        if workload.context_tokens > model.max_model_len:
            raise ConfigError(
                f"{workload.name} needs a context of {workload.context_tokens} tokens, "
                f"and max_model_len is {model.max_model_len}"
            )
    device, threads = config.group.device.device, _threads(config)
    machine = measure_cpu(threads) if device == "cpu" else {"name": "CUDA"}
    dtypes = runners.transformers_timers(model, device, threads) if baseline else {}
    rows = []
    with LLM(**options) as llm:
        runners.warm_up(llm)
        ours = runners.timer_of(partial(runners.lockstep_generate, llm), model.vocab_size)
        for workload in workloads:
            timers = {"lockstep": ours}
            if dtypes:
                dtype = runners.fastest(dtypes, workload)
                timers[f"transformers, {dtype}"] = dtypes[dtype]
            rates = runners.alternate(timers, workload, repeats)
            limit = limit_on(machine, model, workload, config.group.device.pack_weights)
            rows.append(runners.summary(workload, rates, limit))
    return {"model": model.name, "machine": machine, "rows": rows}


def measure_cpu(threads: int) -> Report:
    """The CPU's name, best instruction set, and read bandwidth and f32 FMA peak on `threads`."""
    from lockstep.kernels.cpu.isa import supported_isas
    from lockstep.kernels.cpu.limits import measure_limits

    limits = vars(measure_limits(threads))
    return {"name": _cpu_name(), "isa": supported_isas()[0], "threads": threads, **limits}


def limit_on(
    machine: Report, model: ResolvedModel, workload: Workload, pack_weights: bool = True
) -> float | None:
    """None on a GPU, for FP8 and FP4, and for experts, of which the tokens decide the reads."""
    shape = describe(model.hf_config)
    if "read_bytes_per_s" not in machine or shape.mixture or shape.minifloats:
        return None
    peaks = machine["read_bytes_per_s"], machine["fma_flops_per_s"]
    return limit_tokens_per_s(workload, ModelCost.of(model, machine["isa"], pack_weights), *peaks)


def _threads(config: ClusterConfig) -> int:
    ranks = config.group.ranks * config.deployment.replicas
    per_rank = config.group.device.num_threads
    return min(usable_cpus(), ranks * per_rank) if per_rank else usable_cpus()


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
