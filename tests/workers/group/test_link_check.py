"""What a link that fails at start is blamed on, and what is tried next."""

import pickle
import threading
from types import SimpleNamespace

import pytest

from lockstep.protos.config import GroupConfig
from lockstep.workers.group import link_check
from lockstep.workers.group.errors import LinkError, LinkRetries
from lockstep.workers.group.link_check import check_link
from lockstep.workers.rank.peers import Peers
from tests.support.cuda.host_nccl import HostNccl, join_all

ONE_HOST, TWO_HOSTS = ["a", "a"], ["a", "b"]


@pytest.fixture(autouse=True)
def peer_to_peer_on(monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    monkeypatch.setenv("NCCL_P2P_LEVEL", "SYS")


@pytest.fixture
def hang():
    over = threading.Event()
    yield lambda *_: over.wait()
    over.set()


def fail():
    raise RuntimeError("unhandled system error")


def failure(hosts, launch=lambda: None, arrived=lambda: True, peers=None, last_resort=None):
    with pytest.raises(LinkError) as raised:
        check_link("it", HostNccl(0), peers or Peers(), hosts, launch, arrived, last_resort)
    return pickle.loads(pickle.dumps(raised.value))  # as it reaches the supervisor


@pytest.mark.parametrize("hosts", [ONE_HOST, TWO_HOSTS])
@pytest.mark.parametrize("how", ["hangs", "hangs on another rank", "raises"])
def test_the_set_up_is_never_blamed_on_peer_to_peer(hosts, how, hang, monkeypatch):
    if how == "raises":
        error = failure(hosts, launch=fail)
        assert "unhandled system error" in str(error)
    else:
        monkeypatch.setattr(link_check, "SET_UP_TIMEOUT_S", 0)
        where = {"launch": hang} if how == "hangs" else {"peers": SimpleNamespace(poll=hang)}
        error = failure(hosts, **where)
    assert error.suspect is None and "set-up of it failed" in str(error)
    assert ("NCCL_SOCKET_IFNAME" in str(error)) == (hosts == TWO_HOSTS)
    assert ("/dev/shm" in str(error)) == (hosts == ONE_HOST)


@pytest.mark.parametrize("last_resort", [None, "nccl_handover"])
@pytest.mark.parametrize("how", ["hangs", "is wrong"])
@pytest.mark.parametrize(
    ("hosts", "disabled", "is_suspect"),
    [
        (ONE_HOST, "0", True),
        (ONE_HOST + TWO_HOSTS, "0", True),
        (ONE_HOST, "1", False),
        (TWO_HOSTS, "0", False),
    ],
)
def test_a_first_message_is_blamed_on_peer_to_peer_only_where_that_is_used(
    hosts, disabled, is_suspect, how, last_resort, hang, monkeypatch
):
    monkeypatch.setenv("NCCL_P2P_DISABLE", disabled)
    if how == "hangs":
        monkeypatch.setattr(link_check, "FIRST_MESSAGE_TIMEOUT_S", 0)
    arrived = hang if how == "hangs" else lambda: False
    error = failure(hosts, arrived=arrived, last_resort=last_resort)
    assert "first message failed" in str(error) and error.link == "it"
    assert error.suspect == ("peer_to_peer" if is_suspect else last_resort)


def test_the_death_of_a_peer_is_blamed_on_no_shortcut():
    def poll(_):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        check_link("it", HostNccl(0), SimpleNamespace(poll=poll), ONE_HOST, list, list, "one_shot")


def test_ranks_whose_first_sum_is_wrong_do_not_start(monkeypatch):
    monkeypatch.setattr("torch.distributed.all_reduce", lambda *_, **__: None)
    ranks = join_all(GroupConfig(2), [HostNccl(0), HostNccl(1)])
    assert [rank.exception().suspect for rank in ranks] == ["peer_to_peer"] * 2


def test_a_shortcut_stays_off_only_while_that_mends_its_link():
    retries = LinkRetries()
    for link, suspect, tried, without in [
        ("ranks", "peer_to_peer", True, {"peer_to_peer"}),
        ("ranks", None, False, set()),
        ("stages", "peer_to_peer", True, {"peer_to_peer"}),
        ("stages", "nccl_handover", True, {"nccl_handover"}),
        ("ranks", "peer_to_peer", True, {"nccl_handover", "peer_to_peer"}),
        ("ranks", "peer_to_peer", False, {"nccl_handover"}),
    ]:
        assert retries.blame(LinkError("", link, suspect)) == (suspect if tried else None)
        assert retries.without == without
