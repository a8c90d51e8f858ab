"""Tries a link between GPUs at start, under time limits, and says what to blame if it fails."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from lockstep.workers.group.errors import LinkError, Shortcut
from lockstep.workers.group.nccl import Nccl
from lockstep.workers.group.nccl_settings import peer_to_peer_is_off, setting
from lockstep.workers.rank.peers import Peers

T = TypeVar("T")

SET_UP_TIMEOUT_S = 180.0
FIRST_MESSAGE_TIMEOUT_S = 30.0
FIRST_MESSAGE_VALUES = 2**18


def within(timeout_s: float, nccl: Nccl, work: Callable[[], T]) -> T:
    """Do `work` on a thread of its own, which a hang loses. The process must then be replaced."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            nccl.activate()
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="link-check", daemon=True).start()
    if not wait([outcome], timeout_s).done:
        raise RuntimeError(f"it did not finish in {timeout_s:g} s")
    return outcome.result()


def check_link(
    link: str,
    nccl: Nccl,
    peers: Peers,
    hosts: Sequence[str],
    launch: Callable[[], None],
    arrived: Callable[[], bool],
    last_resort: Shortcut | None = None,
) -> None:
    """On all of `peers` at once: send a link's first message, or raise `LinkError`.

    NCCL sets a link up inside the first call that uses it, on the host, and then queues a kernel
    that moves the data. So the time until `launch` has returned on every rank is the set-up's,
    and only the time from there until `arrived` returns can be broken peer-to-peer access.
    `hosts` has the address of each GPU that the link joins.
    """

    def set_up() -> None:
        launch()
        peers.poll(None)

    def finish() -> None:
        nccl.synchronize()
        if not arrived():
            raise RuntimeError("it gave wrong values")

    try:
        within(SET_UP_TIMEOUT_S, nccl, set_up)
    except RuntimeError as error:
        message = f"NCCL's set-up of {link} failed: {error}. {_advice(hosts)}"
        raise LinkError(message, link, last_resort) from error
    try:
        within(FIRST_MESSAGE_TIMEOUT_S, nccl, finish)
    except RuntimeError as error:
        message = f"NCCL set up {link}, but its first message failed: {error}"
        if len(set(hosts)) < len(hosts) and not peer_to_peer_is_off():
            raise LinkError(message, link, "peer_to_peer") from error
        message += f". It does not use GPU peer-to-peer, so that is not the cause. {_advice(hosts)}"
        raise LinkError(message, link, last_resort) from error


def _advice(hosts: Sequence[str]) -> str:
    if len(set(hosts)) == 1:
        check = "Check that /dev/shm has room (Docker's --shm-size) and that each rank has a GPU"
    else:
        check = (
            f"Check that {', '.join(sorted(set(hosts)))} reach each other on every port of the "
            f"interface in NCCL_SOCKET_IFNAME (here {setting('NCCL_SOCKET_IFNAME')!r}), and over "
            "InfiniBand unless NCCL_IB_DISABLE=1"
        )
    return f"{check}; NCCL_DEBUG=INFO shows more"
