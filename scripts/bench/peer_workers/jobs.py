"""Runs in a peer's own environment: times one workload for each line of JSON on standard input."""

import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Generate = Callable[[list[list[int]], int], int]  # (prompts, tokens for each) -> tokens made


def serve(start: Callable[[dict[str, Any]], Generate]) -> None:
    """`start` loads the engine, with the options that the command line gives as JSON."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # peers log to standard output
    shared = runpy.run_path(str(Path(__file__).parents[3] / "lockstep/bench/workloads.py"))
    generate = start(json.loads(sys.argv[1]))
    print(generate([[5, 6, 7]], 1), file=answers)
    for line in sys.stdin:
        job = json.loads(line)
        workload = shared["Workload"](**job.pop("workload"))
        print(shared["time_workload"](generate, workload, **job), file=answers)
