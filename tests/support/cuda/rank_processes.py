"""A CUDA group whose ranks are processes, on the product's own links and with no Ray."""

import logging
import logging.handlers
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack, closing, nullcontext
from functools import cache

import torch

from lockstep.kernels.cuda.checks.selfcheck import Operation
from lockstep.workers.group.member import Member
from lockstep.workers.group.nccl import Nccl
from lockstep.workers.rank.start import HostShare, start_engine, start_follower
from tests.support.engine.groups import introduce
from tests.support.engine.runs import run

PATIENCE_S = 400


def run_group(bundle, config, submissions, interpret):
    """Each submission's outcome. Ranks take the cards in turn, and any warning is an error."""
    context = multiprocessing.get_context("forkserver")  # CUDA does not survive a plain fork
    context.set_forkserver_preload(["torch", "triton", "lockstep.workers.rank.start"])
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(config.ranks)]
        # A rank that failed leaves the others waiting for it.
        stack.callback(lambda: [child.kill() for child in multiprocessing.active_children()])

        def ask(rank, *call):
            return pools[rank].submit(_ask, rank, *call).result()

        ranks = [
            pools[rank].submit(_serve, rank, bundle, config, contacts, submissions, interpret)
            for rank, contacts in enumerate(introduce(config, ask, "nccl"))
        ]
        for rank in as_completed(ranks, PATIENCE_S):
            rank.result()
        for closed in [pool.submit(_ask, rank, "close") for rank, pool in enumerate(pools)]:
            closed.result(PATIENCE_S)
        return ranks[0].result()


@cache
def _member(rank):
    return Member(rank, "127.0.0.1")


def _ask(rank, method, *arguments):
    return getattr(_member(rank), method)(*arguments)


def _serve(rank, bundle, config, contacts, submissions, interpret):
    warnings = logging.handlers.BufferingHandler(10**6)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("lockstep").addHandler(warnings)
    host = HostShare(cuda_index=0 if interpret else rank % torch.cuda.device_count())
    if interpret:
        from tests.support.cuda.host_nccl import HostNccl
    nccl = HostNccl(rank) if interpret else Nccl(host.cuda_index, "127.0.0.1")
    exchange, stage = _member(rank).join(config, *contacts, nccl)
    card, outcomes = nullcontext(), None
    if interpret:
        from tests.support.cuda.interpreted_gpu import CapturedExchange, SharedGpu, as_the_card

        Operation._fault = lambda *_: None  # interpreting the self-check on every rank is slow
        card, exchange = as_the_card(SharedGpu()), exchange and CapturedExchange(exchange)
    with card:
        if rank:
            start_follower(bundle, config, exchange, host, stage).run()
        else:
            with closing(start_engine(bundle, config, exchange, host, stage)) as engine:
                outcomes = run(engine, submissions)
    assert not warnings.buffer, [record.getMessage() for record in warnings.buffer]
    return outcomes
