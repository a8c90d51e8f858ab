import pytest

from lockstep.protos.errors import StartupError
from lockstep.workers.rank.host import MemoryLimit
from lockstep.workers.rank.memory.host import count_host_pages, count_host_slots
from lockstep.workers.rank.memory.slots import SlotDemand, seats_for
from tests.support.engine.fake_engine import fake_limits

MIB = 2**20


def sizes(share_mib, max_seqs=256, pages_per_seq=64, replay_slots=0):
    """The slots of 20 MiB, and the pages of 1 MiB, in so much memory."""
    memory = [MemoryLimit(0, share_mib * MIB)]
    demand = SlotDemand(20 * MIB, max_seqs, replay_slots, pages_per_seq * MIB)
    slots = count_host_slots(memory, 1, demand)
    limits = fake_limits(1, max_seqs, max_tokens=512, max_model_len=pages_per_seq)
    return slots, count_host_pages(memory, 1, MIB, limits, None, demand.bytes_for(slots))


def test_slots_and_pages_each_take_half_of_the_pool():
    assert (sizes(8000), sizes(8000, replay_slots=1)) == ((100, 2000), (99, 2000))


def test_slots_are_no_more_than_the_seats_can_use():
    assert sizes(80_000, max_seqs=2, pages_per_seq=50_000) == (264, 50_000)


def test_slots_make_way_for_one_full_sequence_down_to_the_fewest():
    assert sizes(8000, pages_per_seq=7000) == (50, 7000)
    assert sizes(8000, pages_per_seq=9000) == (4, 7920)


def test_too_few_slots_are_refused_with_the_numbers():
    with pytest.raises(StartupError, match=r"needs 4 slots of 20\.0 MiB .* 70\.0 MiB is left"):
        sizes(70)


def test_few_slots_limit_the_seats():
    assert [seats_for(slots, 256) for slots in (4, 100, 1000)] == [3, 75, 256]
