"""NCCL's settings, which it reads once in each process."""

import ipaddress
import os
import pwd
from contextlib import suppress
from pathlib import Path

_SYSTEM_FILE = "/etc/nccl.conf"


def setting(name: str) -> str | None:
    """The value that NCCL will see: the environment's, or else the first in one of its files."""
    if name in os.environ:
        return os.environ[name]
    own_file = os.environ.get("NCCL_CONF_FILE", "")
    with suppress(KeyError):  # NCCL ignores `HOME`, and a container's user may have no entry
        own_file = own_file or f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf"
    for path in (own_file, _SYSTEM_FILE):
        with suppress(OSError):
            for line in Path(path).read_text(errors="replace").splitlines():
                if line.startswith(f"{name}="):
                    return line.partition("=")[2]
    return None


def peer_to_peer_is_off() -> bool:
    return setting("NCCL_P2P_DISABLE") == "1" or setting("NCCL_P2P_LEVEL") in ("LOC", "0")


def choose_interface(host: str) -> None:
    """Point NCCL at the interface that has the address `host`, unless the user has chosen one.

    The other ranks are known to reach that address. Left alone, NCCL takes the first interface
    whose name it likes, which may be a bridge or a VPN that leads to none of them.
    """
    if setting("NCCL_SOCKET_IFNAME") is None and (name := _interface_of(host)):
        # NCCL reads a colon as the start of a port, so it finds an alias only by its prefix.
        prefix, colon, _ = name.partition(":")
        os.environ["NCCL_SOCKET_IFNAME"] = prefix if colon else f"={name}"


def _interface_of(host: str) -> str | None:
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return "lo"
    import psutil  # `gpu-check` stays on loopback, so it can do without this package

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if host in (a.address for a in own)), None)
