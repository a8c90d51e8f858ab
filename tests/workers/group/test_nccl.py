"""NCCL's settings, and what a rank asks of its card, over stand-ins for torch and the driver."""

import ctypes
import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from lockstep.kernels.cuda.device.errors import GpuUnusableError
from lockstep.workers.group import nccl, nccl_settings
from lockstep.workers.group.nccl import Nccl
from lockstep.workers.group.nccl_settings import choose_interface, peer_to_peer_is_off

ADDRESSES = {"br-1": ["172.18.0.1"], "eth1": ["10.0.0.5", "fd00::5"], "eth2:0": ["10.1.0.5"]}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": str(tmp_path / "own")})
    monkeypatch.setattr(nccl_settings, "_SYSTEM_FILE", tmp_path / "system")
    listed = {name: [SimpleNamespace(address=a) for a in own] for name, own in ADDRESSES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.setattr(nccl, "check_software", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i))


@pytest.mark.parametrize(
    ("host", "chosen"),
    [
        ("127.0.0.2", "=lo"),
        ("10.0.0.5", "=eth1"),
        ("fd00::5", "=eth1"),
        ("10.1.0.5", "eth2"),
        ("10.0.0.50", None),
    ],
)
def test_the_interface_is_the_one_that_the_other_ranks_reach(host, chosen):
    choose_interface(host)
    assert os.environ.get("NCCL_SOCKET_IFNAME") == chosen


@pytest.mark.parametrize("place", ["environment", "own", "system"])
def test_the_users_settings_are_kept(place, tmp_path):
    assert not peer_to_peer_is_off()
    if place == "environment":
        os.environ |= {"NCCL_SOCKET_IFNAME": "ib0", "NCCL_P2P_DISABLE": "1"}
    else:
        lines = "#NCCL_SOCKET_IFNAME=x\nNCCL_SOCKET_IFNAME=ib0\nNCCL_P2P_LEVEL=LOC\n"
        (tmp_path / place).write_text(lines)
    choose_interface("10.0.0.5")
    assert nccl_settings.setting("NCCL_SOCKET_IFNAME") == "ib0"
    assert peer_to_peer_is_off()


@pytest.mark.parametrize("without", [{"one_shot"}, {"peer_to_peer"}])
def test_a_rank_sets_nccl_up_as_the_supervisor_says(cards, without):
    Nccl(0, "10.0.0.5", without)
    assert peer_to_peer_is_off() == ("peer_to_peer" in without)
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=eth1"


def test_only_a_bridged_card_of_this_host_has_atomics(cards, monkeypatch):
    def get(device, index):
        device._obj.value = index
        return 0

    def attribute(answer, which, own, other):
        answer._obj.value = which == 3 and own.value // 2 == other.value // 2
        return 0

    driver = SimpleNamespace(cuDeviceGet=get, cuDeviceGetP2PAttribute=attribute)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    assert list(filter(Nccl(2, "127.0.0.1").has_atomics_with, ["0", "1", "3", "far"])) == ["3"]


def test_a_torch_that_cannot_use_the_gpu_is_refused_with_the_fix_before_nccl_starts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(GpuUnusableError, match="--device cpu"):
        Nccl(0, "127.0.0.1")
