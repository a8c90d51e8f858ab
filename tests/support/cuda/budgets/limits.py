"""The budgets. Each function yields a `Verdict` for everything that it measures."""

from dataclasses import dataclass
from unittest import mock

from triton import knobs

from tests.support.cuda.budgets.machine_code import Cost, cost
from tests.support.cuda.budgets.traces import all_reduce_bytes
from tests.support.cuda.fake_gpu import compile_launches

SHARED_MEMORY_KB = {80: 163, 86: 99, 90: 227}
# Commit 3548e2b, by `Cost.per_weight` with Triton 3.9: 640 instructions, 64 of them I2F, for each
# 64 by 64 tile of a bf16 model's 4-bit weights in groups of 128, on sm_80.
BASELINE_PER_WEIGHT = 20.0
# By a binary's hash, since cases share kernels and disassembly is slow.
_COSTS: dict[str, Cost] = {}


@dataclass(frozen=True)
class Verdict:
    budget: str
    subject: str
    value: float
    most: float

    @property
    def passes(self):
        return self.value <= self.most


@dataclass(frozen=True)
class Kernel:
    """One compiled kernel, and the first step that launches it."""

    name: str
    options: dict
    step: str
    cost: Cost
    minifloats: bool = False

    @property
    def tile(self):
        """A matmul's rows, columns and depth."""
        if self.name == "_matmul":
            return tuple(self.options[f"BLOCK_{axis}"] for axis in "MNK")

    @property
    def per_weight(self):
        return self.tile and self.cost.per_weight(*self.tile)

    def __str__(self):
        name, options = self.name.lstrip("_"), self.options
        if not self.tile:
            return name
        kind = "fp" if self.minifloats else "int"
        traits = (
            f"{kind}{options['BITS']}" if options["BITS"] else "float",
            f"K={options['DEPTH']}",
            "gated" * options["GATED"],
            f"of {options['GROUPS']}" * (options["GROUPS"] > 1),
            "x".join(map(str, self.tile)),
        )
        return " ".join(filter(None, (name, *traits)))


def variants(launches, capability):
    """Each launch by the key under which Triton would compile it. Nothing is compiled."""
    launches, keys = list(dict.fromkeys(launches)), []

    def skip(*, key, fn, **details):
        keys.append((fn.module, fn.name, str(key)))
        return True

    # A kernel that this process has compiled would never reach the hook.
    with mock.patch.object(knobs.runtime, "jit_cache_hook", skip):
        for launch in launches:
            launch.kernel.device_caches.get(capability, [{}])[0].clear()
        compile_launches(launches, capability)
    return dict(zip(keys, launches, strict=True))


def compiled_kernels(trace, capability):
    """Every kernel that the steps launch."""
    found = {}
    for name, step in trace.steps.items():
        for key, launch in variants(step.kernels, capability).items():
            found.setdefault(key, (name, launch))
    for name, launch in found.values():
        [binary] = compile_launches([launch], capability)
        if binary.hash not in _COSTS:
            _COSTS[binary.hash] = cost(binary)
        minifloats = binary.src.signature.get("factors") == "*fp32"
        options, used = dict(launch.options), _COSTS[binary.hash]
        yield Kernel(launch.kernel.__name__, options, name, used, minifloats)


def of_kernel(kernel, capability):
    subject, used = str(kernel), kernel.cost
    yield Verdict("nothing spills", subject, used.spilled_bytes, 0)
    yield Verdict(
        "shared memory fits", subject, used.shared_bytes, SHARED_MEMORY_KB[capability] << 10
    )
    if kernel.tile and kernel.options["BITS"]:
        yield Verdict("no I2F in a loop over quantized weights", subject, used.count("I2F"), 0)
        if (capability, kernel.options["BITS"], kernel.step) == (80, 4, "1 decode"):
            # A code's sign and its size move apart, which costs FP4 one more instruction.
            kind, part, parts = (
                ("FP4", "quarter", 4) if kernel.minifloats else ("4-bit", "fifth", 5)
            )
            budget = f"{kind} decode on sm_80 takes a {part} of the baseline's instructions"
            yield Verdict(budget, subject, kernel.per_weight, BASELINE_PER_WEIGHT / parts)


def of_steps(case, trace, capability):
    compiled = variants(trace.start_up, capability)
    for name, step in trace.steps.items():
        late = variants(step.kernels, capability).keys() - compiled.keys()
        yield Verdict("no step compiles a kernel", name, len(late), 0)
        budget = (
            f"a {'step with a prompt' if step.has_prompt else 'decode step'} is one graph launch"
        )
        yield Verdict(budget, name, step.served.graphs + step.served.launches, 1)
        # One order of summation costs gathers, which is the price that --deterministic states.
        if case.ranks > 1 and not case.deterministic:
            dense = 2 * all_reduce_bytes(2 * step.tokens * trace.hidden_size, case.ranks)
            budget = "no layer exchanges more than a dense 16-bit one"
            yield Verdict(budget, f"{name}, bytes", step.layer.sent_bytes, dense)
            yield Verdict(budget, f"{name}, calls", step.layer.exchanges, 2)


def of_unused_lora(trace, without):
    for name, step in without.steps.items():
        extra = trace.steps[name].inside.launches - step.inside.launches
        yield Verdict("LoRA that is on and unused costs no launches", name, extra, 0)
