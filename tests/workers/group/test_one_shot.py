"""The one-shot all-reduce, its self-check and NCCL behind it, with gloo for both."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep.protos.config import GroupConfig
from lockstep.workers.group import one_shot
from tests.support.cuda.host_nccl import HostNccl, join_all

SIZE = 3
MOST_BYTES = one_shot.ALL_PARTS_BYTES // SIZE // 16 * 16


@pytest.fixture(scope="module", autouse=True)
def peer_to_peer_on():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_P2P_DISABLE", "0")
        patch.setenv("NCCL_P2P_LEVEL", "SYS")
        yield


def meet(*nccls):
    return nccls, [rank.result()[0] for rank in join_all(GroupConfig(len(nccls)), nccls)]


def add(ranks, parts):
    """Sum `parts` in place, and say how many one-shot all-reduces each rank made."""
    nccls, exchanges = ranks
    before = [nccl.one_shots for nccl in nccls]
    expected = parts.double().sum(0).to(parts.dtype)
    with ThreadPoolExecutor(len(nccls)) as pool:
        list(pool.map(lambda exchange: exchange.all_reduce(parts[exchange.rank]), exchanges))
    assert all(torch.equal(part, expected) for part in parts)
    return {nccl.one_shots - count for nccl, count in zip(nccls, before, strict=True)}


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-40, 40, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.fixture(scope="module")
def ranks():
    return meet(*map(HostNccl, range(SIZE)))


@pytest.mark.parametrize(
    ("dtype", "count", "is_small"),
    [
        (torch.bfloat16, 8, True),
        (torch.bfloat16, 9, False),
        (torch.bfloat16, MOST_BYTES // 2, True),
        (torch.bfloat16, MOST_BYTES // 2 + 8, False),
        (torch.float16, MOST_BYTES // 4, True),
        (torch.float16, MOST_BYTES // 4 + 8, False),
        (torch.float32, MOST_BYTES // 4, True),
        (torch.float32, MOST_BYTES // 4 + 4, False),
        (torch.int32, 8, False),
    ],
)
def test_small_sums_take_one_shot_and_others_nccl(ranks, dtype, count, is_small):
    assert add(ranks, whole_numbers(SIZE, 1, count, dtype=dtype)) == {int(is_small)}


@pytest.mark.parametrize("rows", [1, 3])
def test_columns_are_added_however_each_rank_aligns_them(ranks, rows):
    wide = whole_numbers(SIZE, rows, 11)
    before = wide.clone()
    assert add(ranks, wide[:, :, :8]) == {1}
    assert torch.equal(wide[:, :, 8:], before[:, :, 8:])


class NoNvlink(HostNccl):
    def has_atomics_with(self, card):
        return False


class Stale(HostNccl):
    """It gives the previous sum of that size again."""

    def add_up(self, own):
        return vars(self).setdefault(f"{own.dtype} {len(own)}", super().add_up(own))


class OwnOrder(HostNccl):
    """Its sums are as near to the truth as the others', but not the same."""

    def add_up(self, own):
        total = super().add_up(own)
        return total.nextafter(total + 1) if len(own) == 8 and own.itemsize == 4 else total


class WrongInGraphs(HostNccl):
    def capture(self, work):
        def replay():
            self.add_up = lambda own: HostNccl.add_up(self, own) * 2
            work()

        return replay


class NoMemory(HostNccl):
    def symmetric_memory(self, size_bytes, group):
        raise AttributeError("no such operator")


@pytest.mark.parametrize(
    ("odd_one", "warning"),
    [
        (NoNvlink(1), None),
        (HostNccl(1, without={"one_shot"}), None),
        (Stale(1), "rank 1: ValueError: a sum of 8 values"),
        (OwnOrder(1), "differ in their last bits"),
        (WrongInGraphs(1), "rank 1: ValueError: a sum of 8 values"),
        (NoMemory(1), "rank 1: AttributeError: no such operator"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_one_rank_that_cannot_use_it_leaves_all_with_nccl(odd_one, warning, caplog):
    assert add(meet(HostNccl(0), odd_one), whole_numbers(2, 1, 8)) == {0}
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in line for line in warnings] == ([True] if warning else [])


def test_it_is_not_tried_without_peer_to_peer(monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    nccls, _ = meet(HostNccl(0), HostNccl(1))
    assert [nccl.one_shots for nccl in nccls] == [0, 0]


@pytest.mark.parametrize("how", ["hangs", "spoils a capture"])
def test_a_self_check_that_harms_the_process_asks_for_a_start_without_it(how, monkeypatch):
    over = threading.Event()

    class Harmed(HostNccl):
        def symmetric_memory(self, *arguments):
            if how == "hangs":
                over.wait()
            return super().symmetric_memory(*arguments)

        def capture(self, work):
            raise RuntimeError("operation not permitted when stream is capturing")

    if how == "hangs":
        monkeypatch.setattr(one_shot, "SELF_CHECK_TIMEOUT_S", 0)
    ranks = join_all(GroupConfig(2), [Harmed(0), Harmed(1)])
    over.set()
    for thread in threading.enumerate():
        if thread.name == "link-check":
            thread.join()
    assert [rank.exception().suspect for rank in ranks] == ["one_shot"] * 2
