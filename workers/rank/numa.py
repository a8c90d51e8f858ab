"""Deals a host's CPU ranks out to its NUMA nodes, so that each reads its weights from near by."""

import contextlib
import logging
import os
from collections.abc import Sequence, Set
from pathlib import Path
from typing import NamedTuple

from lockstep.workers.rank.host import usable_cpus

logger = logging.getLogger(__name__)

Node = frozenset[int]  # the CPUs of one NUMA node that this process may use


class Binding(NamedTuple):
    """Where a rank runs."""

    cpus: frozenset[int]
    threads: int


def read_nodes(allowed: Set[int], root: Path = Path("/")) -> list[Node]:
    """Those nodes that have any of the `allowed` CPUs, in the order of their first CPU."""
    folders = (root / "sys/devices/system/node").glob("node[0-9]*")
    nodes = (Node(int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")) for folder in folders)
    return sorted((node & allowed for node in nodes if node & allowed), key=min)


def choose_binding(
    nodes: Sequence[Node], number: int, ranks: int, quota: int, threads: int | None = None
) -> Binding | None:
    """For rank `number` of a host's `ranks`, which may use `quota` CPUs together. None is unbound.

    Ranks take the nodes in turn. Where there are fewer ranks than nodes, each gets several, but
    keeps only as many as its threads need.
    """
    if len(nodes) < 2 or ranks < 2:
        return None
    if ranks >= len(nodes):
        turn = number % len(nodes)
        own, sharers = [nodes[turn]], len(range(turn, ranks, len(nodes)))
    else:
        first, end = ((number % ranks + i) * len(nodes) // ranks for i in (0, 1))
        own, sharers = list(nodes[first:end]), 1
    room = sum(map(len, own)) // sharers
    if threads is None:
        is_rationed = quota < sum(map(len, nodes))
        threads = max(1, min(room, quota // ranks) if is_rationed else room)
    if threads > room:
        return None  # crowded onto these CPUs, its threads would wait for each other
    while sum(map(len, own[:-1])) >= threads:
        own.pop()
    return Binding(frozenset().union(*own), threads)


def bind_to_numa(number: int, ranks: int, threads: int | None) -> int | None:
    """Move this process to its nodes, and give its thread count, or None if it stays unbound.

    Linux takes a page from the node that first writes it. So call this before the weights load.
    """
    nodes = read_nodes(os.sched_getaffinity(0))
    binding = choose_binding(nodes, number, ranks, usable_cpus(), threads)
    if binding is None:
        return None
    try:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), binding.cpus)
    except OSError as error:  # a sandbox may forbid it, and the rank works all the same
        logger.warning("Stays on every NUMA node, since it cannot be moved: %s", error)
        return None
    firsts = ", ".join(str(min(node)) for node in nodes if node <= binding.cpus)
    logger.info("Runs %d threads on the NUMA node of CPU %s", binding.threads, firsts)
    return binding.threads


def advise_lone_rank() -> None:
    """A host's only rank uses all of it, since one node would leave the others idle."""
    if (count := len(read_nodes(os.sched_getaffinity(0)))) > 1:
        logger.info(
            "One rank spans %d NUMA nodes. With --tensor-parallel-size %d or --replicas %d, each "
            "rank reads only its own node's memory.",
            *[count] * 3,
        )
