"""Whether a soak's server grows or slows as time goes by."""

import contextlib
import re
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

MAX_GROWTH_MIB = 16
MAX_SLOWING = 2.0


class _Interval(NamedTuple):
    """The time between two samples that no fault touched."""

    cpu_s: float
    requests_s: list  # how long each took


class Trends:
    """`report` has the `problems`."""

    def __init__(self, report):
        self._report = report
        self._memory = defaultdict(list)  # (time, MiB, name), by process
        self._cpu_s = {}  # by process, the dead too
        self._calm = defaultdict(list)  # intervals, by the ranks that a group then had
        self._last = None, 0.0, 0

    def sample(self, processes, calm_spell, sent, ranks):
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                self._cpu_s[process] = sum(process.cpu_times()[:2])
                # What a fault starts is still importing and loading until that fault is over.
                if calm_spell or process in self._memory:
                    sample = time.monotonic(), _own_mib(process), process.name()
                    self._memory[process].append(sample)
        last_spell, last_cpu_s, last_count = self._last
        self._last = _, cpu_s, count = calm_spell, sum(self._cpu_s.values()), len(sent)
        if calm_spell and calm_spell is last_spell:
            self._calm[ranks].append(_Interval(cpu_s - last_cpu_s, sent[last_count:count]))

    def check_speed(self):
        """Compare the first third of the calm with the last, in CPU time: hosts are shared."""
        print(f"The server used {sum(self._cpu_s.values()):.0f} s of CPU")
        for ranks, calm in self._calm.items():
            third = len(calm) // 3
            early, late = _costs_ms(calm[:third]), _costs_ms(calm[len(calm) - third :])
            if not (early and late):
                print(f"-tp {ranks}: too few undisturbed requests to judge the speed")
                continue
            print(
                f"-tp {ranks}: an undisturbed request cost {early[0]:.0f} ms of CPU, then "
                f"{late[0]:.0f} ms, and took {early[1]:.0f} ms, then {late[1]:.0f} ms"
            )
            if (slowing := late[0] / early[0]) > MAX_SLOWING:
                self._report.problems.append(f"requests became {slowing:.1f} times as costly")

    def check_memory(self):
        """Compare the second quarter of each long life with its last."""
        for process, samples in self._memory.items():
            times_s, sizes, names = zip(*samples, strict=True)
            name, pid = statistics.mode(names), process.pid  # Ray adds the method that is running.
            if (quarter := len(sizes) // 4) >= 10:
                early = statistics.median(sizes[quarter : 2 * quarter])
                late = statistics.median(sizes[-quarter:])
                life_s = times_s[-1] - times_s[0]
                print(f"{name:>20} {pid:>8}  {life_s:>4.0f} s  {early:.0f} -> {late:.0f} MiB")
                if late - early > MAX_GROWTH_MIB:
                    self._report.problems.append(f"{name} grew from {early:.0f} to {late:.0f} MiB")


def _own_mib(process):
    """Resident memory less mapped files, whose pages a busy host takes back, hiding a leak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) / 1024


def _costs_ms(intervals):
    """A request's mean CPU time and its median duration, if there were enough to tell."""
    took_s = [each for interval in intervals for each in interval.requests_s]
    if len(took_s) < 100:
        return None
    cpu_s = sum(interval.cpu_s for interval in intervals)
    return 1000 * cpu_s / len(took_s), 1000 * statistics.median(took_s)
