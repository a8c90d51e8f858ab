"""`scripts/gpu-budgets`, on a part of its cases."""

import runpy
from pathlib import Path

import pytest

from lockstep.kernels.cuda.checks import matrix_trials
from tests.support.cuda.budgets import limits, machine_code, traces
from tests.support.marks import slow

SCRIPT = runpy.run_path(str(Path(__file__).parents[4] / "scripts/gpu-budgets"))
ONE_STREAM = ["--case", "8b-awq", "--arch", "80", "--max-tokens", "1"]


def test_one_stream_of_a_4_bit_model_is_within_its_budgets(capsys):
    assert SCRIPT["main"](ONE_STREAM) == 0
    assert "PASS 4-bit decode on sm_80 takes a fifth" in capsys.readouterr().out


def test_it_exits_1_past_a_budget_and_names_the_kernel(capsys, monkeypatch):
    monkeypatch.setattr(limits, "BASELINE_PER_WEIGHT", 10.0)
    assert SCRIPT["main"]([*ONE_STREAM, "--only", "kernels"]) == 1
    printed = capsys.readouterr().out
    assert "FAIL 4-bit decode" in printed and "8b-awq on sm_80, matmul int4 K=14336" in printed
    assert "PASS nothing spills" in printed


def late_kernels(case):
    """Without graphs, start-up runs no step of most sizes, so the self-check alone compiles tiles.

    Attention's trial does not run on the fake card, so its kernels are left out.
    """
    trace = traces.trace(case, 90, enforce_eager=True)
    served = [launch for step in trace.steps.values() for launch in step.kernels]
    compiled = limits.variants(trace.start_up, 90)
    late = [key for key in limits.variants(served, 90) if key not in compiled]
    return {name for module, name, _ in late if not module.endswith("attention")}


@pytest.mark.parametrize(
    "case",
    [
        slow(traces.Case("mixtral", ranks=2, awq=True, lora=True)),
        traces.Case("llama-3-8b", deterministic=True),
    ],
    ids=["experts", "deterministic"],
)
def test_the_self_check_compiles_every_tile_that_a_step_chooses(case):
    assert late_kernels(case) == set()


def test_a_tile_that_the_self_check_left_out_would_be_noticed(monkeypatch):
    monkeypatch.setattr(matrix_trials, "tiles", lambda *args: [])
    assert {"_matmul", "_dequantize"} <= late_kernels(traces.Case("llama-3-8b", awq=True))


def test_the_inner_loop_is_the_one_that_holds_no_other():
    listing = """
.L_x_0:
        /*0000*/                   MOV R1, R2 ;
.L_x_1:
        /*0010*/                   I2F.U16 R1, R2 ;
        /*0020*/                   HMMA.16816.F32.BF16 R4, R8, R12, R4 ;
        /*0030*/                   HMMA.16816.F32.BF16 R4, R8, R12, R4 ;
        /*0040*/              @!P0 BRA `(.L_x_1) ;
        /*0050*/               @P1 BRA `(.L_x_0) ;
.L_x_2:
        /*0060*/                   BRA `(.L_x_2);
"""
    [loop] = machine_code.inner_loops(listing)
    used = machine_code.Cost(0, 0, 0, loop, warps=1)
    assert (loop.total(), used.count("I2F")) == (4, 1)
    # A tile that takes one such instruction has been unrolled twice.
    assert (used.per_weight(16, 16, 16), used.per_weight(8, 16, 16)) == (0.5, 0.25)
