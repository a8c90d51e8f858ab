from lockstep.cluster.supervision.models.idling import Demand, Idler
from lockstep.cluster.views import Census

SERVING, NONE = Census(1, 1), Census()


def states(idler, *looks):
    found = []
    for now_s, demand, census in looks:
        idler.advance(now_s, demand, census)
        found.append(idler.state)
    return found


def test_calls_that_came_and_went_or_still_run_keep_a_model_awake():
    brief = [(now_s, Demand(0, 0, now_s), SERVING) for now_s in range(0, 100, 5)]
    long = [(now_s, Demand(1, 0, 95), SERVING) for now_s in range(100, 200, 5)]
    assert set(states(Idler(10), *brief, *long)) == {"awake"}


def test_only_a_model_that_may_have_no_group_is_parked():
    assert states(Idler(None), *((s, Demand(0), SERVING) for s in (0, 10**6))) == ["awake"] * 2


def test_groups_go_only_once_the_doors_hold_new_calls_and_the_others_have_ended():
    calls = [0, 0, None, 1, 0]
    looks = [(10 * n, Demand(count), SERVING) for n, count in enumerate(calls)]
    assert states(Idler(10), *looks) == ["awake", *["closing"] * 3, "parked"]


def test_a_call_that_comes_while_it_closes_keeps_its_groups():
    (idler := Idler(10)).park()
    assert states(idler, (0, Demand(0, 1, 1), SERVING)) == ["awake"]


def test_a_call_waits_until_a_group_serves_or_is_known_not_to_start():
    for end in (SERVING, Census(1, error="no weights")):
        looks = [(n, Demand(0, 1, 1), census) for n, census in enumerate((NONE, Census(1), end))]
        assert states(Idler(10, parked=True), *looks) == ["waking", "waking", "awake"]


def test_a_model_that_found_no_room_stops_asking_when_its_callers_have_left():
    looks = (0, Demand(0, 1, 1), NONE), (1, Demand(0, 0, 1), NONE)
    assert states(Idler(10, parked=True), *looks) == ["waking", "parked"]
