"""The link between a door and the router, on a pair of sockets."""

import asyncio
import contextlib
import socket

import pytest

from lockstep.cluster.router.relay.wire import Wire
from lockstep.protos.errors import UnavailableError

pytestmark = pytest.mark.timeout(60)


@contextlib.asynccontextmanager
async def linked(handlers, secrets=("s", "s"), servers=(False, True)):
    ends = zip(secrets, servers, strict=True)
    wires = [Wire(secret, handlers, lambda: None, is_server=side) for secret, side in ends]
    for wire, end in zip(wires, socket.socketpair(), strict=True):
        await asyncio.get_running_loop().create_connection(lambda wire=wire: wire, sock=end)
    yield wires
    for wire in wires:
        wire.close()
    await asyncio.sleep(0)


@pytest.mark.parametrize(
    "ends", [{"secrets": ("s", "a guess")}, {"servers": (True, True)}, {"servers": (False, False)}]
)
async def test_neither_end_hears_a_peer_that_has_not_proved_itself(ends):
    heard = []
    async with linked({"note": heard.append}, **ends) as wires:
        calls = [wire.ask("note", "a word") for wire in wires]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert ([*map(type, outcomes)], heard) == ([UnavailableError] * 2, [])


async def test_a_value_that_cannot_be_sent_leaves_no_call_waiting():
    async with linked({"double": lambda n: 2 * n, "view": lambda: memoryview(b"")}) as wires:
        assert await asyncio.gather(*(wire.ask("double", 2) for wire in wires)) == [4, 4]
        with pytest.raises(UnavailableError):
            await wires[0].ask("view")
