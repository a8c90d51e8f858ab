import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from lockstep.cluster.router.link import GroupLink
from lockstep.cluster.router.pacing import Pacer
from lockstep.protos.group_wire import codec
from lockstep.workers.group.stream import GroupServer

METADATA = [(codec.SECRET_KEY, "s"), (codec.INCARNATION_KEY, "1"), (codec.HEARTBEAT_KEY, "3600")]


async def failure_heard(address, end):
    """What the router is told of a stream that ends under a steady flow of orders."""
    router, info = mock.Mock(), SimpleNamespace(slot=0, epoch=1, address=address)
    router.on_report.side_effect = lambda *_: end()
    link = GroupLink(info, METADATA, Pacer(), router)
    async with asyncio.timeout(60):
        while not link.task.done():
            link.abort([1])
            await asyncio.sleep(0)
    router.on_failure.assert_called_once()
    return router.on_failure.call_args.args[2]


@pytest.mark.parametrize("cause", ["no memory", "x" * 100_000], ids=["short", "long"])
def test_an_engines_failure_is_told_by_its_cause_while_orders_are_being_written(cause):
    async def fail_once():
        server = GroupServer("s", "127.0.0.1")
        address = server.start(mock.Mock(stalled_s=lambda: 0.0))
        try:
            return await failure_heard(address, lambda: server.on_failure(MemoryError(cause)))
        finally:
            server.stop()

    for _ in range(15):
        assert f"the engine stopped: MemoryError('{cause[:9]}" in asyncio.run(fail_once())
