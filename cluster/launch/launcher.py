"""Starting a cluster, and finding one that runs. The calling process never imports Ray."""

import errno
import logging
import os
import re
import socket
import sys

from lockstep.cluster.doors.access.keys import Keyring
from lockstep.cluster.launch.handle import ClusterHandle
from lockstep.cluster.supervision.messages import LaunchOrder
from lockstep.cluster.supervision.recipes import (
    MAX_MODELS,
    Recipes,
    check_distinct,
    check_model,
    names_of,
    resolve,
)
from lockstep.cluster.supervision.scaling import ReplicaRange
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import ConfigError, StartupError

__all__ = ["ClusterHandle", "attach", "launch"]

logger = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_REACH_TIMEOUT_S = 10.0


def launch(
    config: ClusterConfig, *further_models: ClusterConfig, recipes: Recipes | None = None
) -> ClusterHandle:
    """Start a cluster and return once every group serves. If that fails, nothing is left."""
    deployment, configs = config.deployment, (config, *further_models)
    address = _running_ray(deployment.address)
    _check_models(configs)
    _check(config, address)
    handle = ClusterHandle(LaunchOrder(address, deployment.name, config, further_models, recipes))
    try:
        for index, each in enumerate(configs):
            handle.call("set_bundle", index, resolve(each))  # meanwhile Ray and the ranks start
            groups = _count(ReplicaRange.of(each.deployment).start, "group")
            whose = f" for {each.model_name!r}" if further_models else ""
            logger.info("Starting %s of %s%s", groups, _count(each.group.ranks, "rank"), whose)
        handle.ready.result()
        handle.follow_tenants()
    except BaseException:
        handle.close()
        raise
    return handle


def attach(address: str | None = None, name: str = "default") -> ClusterHandle:
    """Find the cluster `name` on a running Ray. Call it on one of that Ray's nodes."""
    handle = ClusterHandle(LaunchOrder(_running_ray(address) or "auto", name))
    try:
        handle.ready.result()
    except BaseException:
        handle.close()
        raise
    return handle


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _running_ray(address: str | None) -> str | None:
    """The Ray that was named, or that this process is connected to. None asks for a local one."""
    ray = sys.modules.get("ray")
    if address is None and ray is not None and ray.is_initialized():
        address = ray.get_runtime_context().gcs_address
    address = address or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        return None
    if "://" in address:
        raise ConfigError(
            f"address {address!r} is a Ray client or dashboard URL. Run on a node of that Ray, "
            "through `ray job submit` for instance, and give its head's HOST:PORT or 'auto'."
        )
    if address != "auto":
        _check_reachable(address)
    return address


def _check_reachable(address: str) -> None:
    """Refuse a dead address quickly, since `ray.init` would keep trying it for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"address must be HOST:PORT or 'auto', not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"No Ray answers at {address}: {error}") from None


def _check(config: ClusterConfig, address: str | None) -> None:
    deployment = config.deployment
    if not _NAME.fullmatch(deployment.name):
        raise ConfigError(
            f"name must be 1 to 64 letters, digits, '_', '.' or '-', not {deployment.name!r}"
        )
    if deployment.detach and address is None:
        raise ConfigError(
            "detach needs a running Ray to stay on: run `ray start --head`, and give address='auto'"
        )
    if deployment.dashboard_port is not None and address is not None:
        raise ConfigError(f"dashboard_port is for a local Ray; the one at {address} has its own")
    if config.doors.spread_api_servers and address is None:
        raise ConfigError("spread_api_servers needs a running Ray of several nodes: give address")
    _check_doors(config)


def _check_models(configs: tuple[ClusterConfig, ...]) -> None:
    if len(configs) > MAX_MODELS:
        raise ConfigError(f"a cluster serves at most {MAX_MODELS} models, not {len(configs)}")
    taken: dict[str, str] = {}
    for config in configs:
        check_model(config)
        check_distinct(names_of(config), taken)
        taken |= dict.fromkeys(names_of(config), config.model_name)


def _check_doors(config: ClusterConfig) -> None:
    """The router runs on this machine, so its refusals are known before anything starts."""
    deployment, doors = config.deployment, config.doors
    Keyring(doors)
    if doors.ssl_certfile or doors.ssl_keyfile or doors.ssl_ca_certs:
        from lockstep.cluster.doors.access.tls import load_server_tls  # imports gRPC

        load_server_tls(doors)
    ports = {"port": doors.port, "grpc_port": doors.grpc_port}
    if deployment.dashboard_port is not None:
        ports["dashboard_port"] = deployment.dashboard_port
    for field, port in ports.items():
        if port and (twins := [other for other in ports if ports[other] == port])[1:]:
            raise ConfigError(f"{' and '.join(twins)} are both {port}; they must differ")
        _check_free("127.0.0.1" if field == "dashboard_port" else doors.host, port, field)


def _check_free(host: str, port: int, field: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            flag = "--" + field.replace("_", "-")
            message = f"Port {port} on {host} is already in use. Choose another with {flag}."
            raise StartupError(message) from None
        raise StartupError(f"Cannot listen on host {host!r}, {field} {port}: {error}") from None
