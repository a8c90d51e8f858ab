"""Stages that hand their rows over from GPU to GPU, with no wait on the host.

A stage's first rank sends to the next stage's first, which broadcasts to its others. All of it is
ordered with the forward passes on the card, so no two of a card's NCCL kernels run at once, and a
send ends only when the next stage has reached that batch. That cannot deadlock: rows only travel
towards the last stage, each stage takes batches in one order, and it has passed a batch's order on,
over TCP, before it begins the batch. If a stage dies, its neighbours' cards wait until the
supervisor ends the group.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.workers.group.collectives import NcclExchange
from lockstep.workers.group.link_check import FIRST_MESSAGE_VALUES, check_link
from lockstep.workers.group.links import open_store
from lockstep.workers.group.nccl import Nccl
from lockstep.workers.pages.wire import listen
from lockstep.workers.rank.peers import Peers

logger = logging.getLogger(__name__)

_LINK = "the hand-over between stages"


class NcclHandover:
    """A `Handover`. Only a stage's first rank has `firsts`, the group of all such ranks."""

    def __init__(self, firsts: Any, exchange: NcclExchange | None) -> None:
        self._firsts = firsts
        self._exchange = exchange

    def send(self, parts: Sequence[Tensor]) -> None:
        if self._firsts is not None:
            for rows in parts:
                # NCCL's `wait` holds back the card's later work, and returns at once.
                self._firsts.send([rows], self._firsts.rank() + 1, 0).wait()

    def receive(self, parts: Sequence[Tensor]) -> None:
        if self._firsts is not None:
            for rows in parts:
                self._firsts.recv([rows], self._firsts.rank() - 1, 0).wait()
        if self._exchange is not None:
            for rows in parts:
                self._exchange.copy_from_first(rows)

    def close(self) -> None:
        if self._firsts is not None:
            self._firsts.abort()


def start_nccl_handover(nccl: Nccl, peers: Peers) -> NcclHandover | None:
    """On every rank of a pipeline at once. All get None if the stages must go through the host."""
    stage, exchange = peers.stage, peers.exchange
    assert exchange is None or isinstance(exchange, NcclExchange)
    cards = peers.poll(nccl.card)
    # NCCL refuses two ranks on one card.
    if "nccl_handover" in nccl.without or len(set(cards)) < len(cards):
        return None
    listener = listen(nccl.host) if stage.pipe and stage.is_last else None
    own = (stage.index, nccl.host, listener.getsockname()[1] if listener else 0)
    addresses = sorted(filter(None, peers.poll(own if stage.pipe else None)))
    _, hosts, ports = zip(*addresses, strict=True)
    firsts = None
    if stage.pipe:
        store = open_store(hosts[-1], ports[-1], stage.count, listener)
        firsts = nccl.join_stages(store, stage.index, stage.count)
    handover = NcclHandover(firsts, exchange)
    # One pair at a time, or a pair that hangs would hold up the next one's set-up.
    for sender in range(stage.count - 1):
        _check_pair(handover, nccl, peers, sender, hosts[sender : sender + 2])
    if listener:
        logger.info("The stages hand over through NCCL")
    return handover


def _check_pair(
    handover: NcclHandover, nccl: Nccl, peers: Peers, sender: int, hosts: Sequence[str]
) -> None:
    """This also makes NCCL take its buffers before the KV cache is given what memory is left."""
    sent = torch.arange(FIRST_MESSAGE_VALUES, dtype=torch.float32, device=nccl.device)
    receives = peers.stage.index == sender + 1
    rows = torch.zeros_like(sent) if receives else sent

    def launch() -> None:
        if peers.stage.index == sender:
            handover.send([rows])
        elif receives:
            handover.receive([rows])

    check_link(_LINK, nccl, peers, hosts, launch, lambda: rows.equal(sent), "nccl_handover")
