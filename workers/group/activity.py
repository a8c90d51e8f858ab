"""Signs that a starting rank is at work, by which a long load is told from one that hangs."""

import contextlib
import os
import resource
import sys
import traceback
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Activity:
    """What a process has done since it began, and where it is."""

    cpu_s: float  # its compilers' time is included
    moved_bytes: int  # to or from a disk, or into memory
    downloading: bool  # the hub's client has time-outs of its own, and may wait for another's file
    where: str


def read_activity(thread_id: int | None) -> Activity:
    """This process's activity. `where` is the line that the given thread is on."""
    usage, cpu_s = resource.getrusage(resource.RUSAGE_SELF), sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            cpu_s += sum(child.cpu_times()[:4])
    frames = sys._current_frames()
    names = {f.f_code.co_name for top in frames.values() for f, _ in traceback.walk_stack(top)}
    where = "an unknown place"
    if thread_id in frames:
        frame = frames[thread_id]
        where = f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})"
    moved_bytes = 512 * (usage.ru_inblock + usage.ru_oublock) + 1024 * usage.ru_maxrss
    return Activity(cpu_s, moved_bytes, "hf_hub_download" in names, where)
