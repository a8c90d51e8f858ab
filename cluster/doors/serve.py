"""Opens and closes both doors together."""

import asyncio
import socket

from lockstep.cluster.apis.responses.store import Responses, ResponseStore
from lockstep.cluster.directory import Directory
from lockstep.cluster.doors.access.keys import Keyring
from lockstep.cluster.doors.access.tls import load_server_tls
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.http.server import HttpDoor
from lockstep.cluster.doors.rpc.server import GrpcDoor
from lockstep.cluster.monitor import Monitor
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import StartupError


class Doors:
    """The open listeners."""

    def __init__(
        self, http: HttpDoor, grpc: GrpcDoor, http_port: int, grpc_port: int, keys: Keyring
    ) -> None:
        self._doors = (http, grpc)
        self.keys = keys
        self.http_port = http_port
        self.grpc_port = grpc_port

    async def close(self, grace_s: float = 0.0) -> None:
        """Stop listening, give replies in flight `grace_s` to finish, and cut off the rest."""
        await asyncio.gather(*(door.close(grace_s) for door in self._doors))


async def open_doors(
    directory: Directory, config: DoorConfig, monitor: Monitor, store: Responses | None = None
) -> Doors:
    """Serve these models on the running event loop. If either door cannot open, neither does."""
    desk = Desk(directory, Keyring(config), monitor)
    tls = load_server_tls(config)
    host = await _resolve(config.host)
    http = HttpDoor(desk, monitor, store or ResponseStore.of(config), config)
    http_port = await http.open(host, config.port, tls.http if tls else None)
    try:
        grpc = GrpcDoor(desk, monitor, config)
        grpc_port = await grpc.open(host, config.grpc_port, tls.grpc if tls else None)
    except BaseException:
        await http.close(0.0)
        raise
    return Doors(http, grpc, http_port, grpc_port, desk.keys)


async def _resolve(host: str) -> str:
    """One address for both doors, IPv4 where the name has one."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--host {host!r} is not an address: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
