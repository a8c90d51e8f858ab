"""How each peer is started and timed."""

import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from lockstep.bench.runners import Timer
from lockstep.bench.workloads import Workload

Ask = Callable[[dict[str, Any]], Any]  # gives a worker a job, and returns its answer

# A row of llama-batched-bench's table: four counts, then the prompt's seconds and rate, and the
# replies' seconds.
_LLAMA_ROW = re.compile(r"^\|(?: *\d+ \|){4} *([\d.]+) \|[^|]+\| *([\d.]+) \|", re.MULTILINE)


def time_llama(command: list[str], shared_flags: str, workload: Workload, seed: int) -> float:
    """llama-batched-bench makes its own tokens, and does no sampling or detokenizing."""
    shared = workload.decode_only
    prompt = workload.prefix_tokens if shared else workload.input_tokens
    steps = workload.output_tokens - 1  # as for us, the prompt's pass gives the first token
    own = steps if shared else prompt + steps
    context = workload.prefix_tokens + workload.sequences * (own + 16)
    shape = ["-c", context, "-npp", prompt, "-ntg", steps, "-npl", workload.sequences]
    words = [*command, *map(str, shape), *(shared_flags.split() if shared else [])]
    run = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = run.stdout.decode(errors="replace")
    if not (row := _LLAMA_ROW.search(output)):
        sys.exit(f"{' '.join(words)} gave no result:\n{output[-2000:]}")
    prompt_s, replies_s = map(float, row.groups())
    return replies_s if shared else prompt_s + replies_s


@contextlib.contextmanager
def worker_timer(
    python: str, peer: str, options: dict[str, Any], vocab_size: int, env: Mapping[str, str] | None
) -> Iterator[Timer]:
    with suspended_worker(python, peer, options, env) as ask:
        yield lambda workload, seed: float(
            ask({"workload": vars(workload), "vocab_size": vocab_size, "seed": seed})
        )


@contextlib.contextmanager
def suspended_worker(
    python: str, peer: str, options: dict[str, Any], env: Mapping[str, str] | None
) -> Iterator[Ask]:
    """A peer in Python, suspended between its turns so that its idle threads cost no one."""
    script = Path(__file__).with_name(f"{peer.lower()}_worker.py")
    with subprocess.Popen(
        [python, str(script), json.dumps(options)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=env,
    ) as worker:
        if not worker.stdout.readline():
            sys.exit(f"{peer} did not start with {options}")
        processes = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(True)]

        def every(action: str) -> None:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, action)()

        def ask(job: dict[str, Any]) -> Any:
            every("resume")
            print(json.dumps(job), file=worker.stdin, flush=True)
            answer = json.loads(worker.stdout.readline())
            every("suspend")
            return answer

        every("suspend")
        try:
            yield ask
        finally:
            every("resume")
