"""Runs in vLLM's own environment: times one workload for each line of JSON on standard input."""

import json
import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output
    shared = runpy.run_path(str(Path(__file__).parents[3] / "lockstep/bench/workloads.py"))
    from vllm import LLM, SamplingParams

    llm = LLM(**json.loads(sys.argv[1]))

    def generate(prompts: list[list[int]], count: int) -> int:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    print(generate([[5, 6, 7]], 1), file=answers)
    for line in sys.stdin:
        job = json.loads(line)
        workload = shared["Workload"](**job.pop("workload"))
        print(shared["time_workload"](generate, workload, **job), file=answers)


if __name__ == "__main__":
    main()
