"""A workload as the scripts take it: by its name, or as SEQUENCESxIN,OUT."""

import argparse
import re

from lockstep.bench.workloads import WORKLOADS, Workload


def workload_of(text: str) -> Workload:
    if text in WORKLOADS:
        return WORKLOADS[text]
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*,[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected SEQUENCESxIN,OUT or {', '.join(WORKLOADS)}")
    return Workload(text, *map(int, re.split("[x,]", text)))
