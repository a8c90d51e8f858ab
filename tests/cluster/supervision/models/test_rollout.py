"""The order of a rollout's steps. The team's simulation runs them with requests and failures."""

from itertools import groupby, product

import pytest

from lockstep.cluster.supervision.models.rollout import Rollout, Side
from lockstep.cluster.views import Census

PAUSE_S, DRAIN_S = 20.0, 50.0


class Groups:
    """An edition's groups, each of which takes a step towards its aim every second."""

    def __init__(self, serving, size=1, starts=10**9, most=10**9):
        self.states, self.size, self._starts = ["serving"] * serving, size, starts
        self.error, self._most = "", most

    @property
    def devices(self):
        return self.size * sum(state != "unplaced" for state in self.states)

    def step(self, wanted, free):
        states = [state for state in self.states if state != "leaving"]
        states.sort(key=["serving", "starting", "unplaced"].index)
        left = ["leaving" for state in states[wanted:] if state != "unplaced"]
        states = states[:wanted] + ["unplaced"] * (wanted - len(states))
        for index, state in enumerate(states):
            if state == "starting" and self._starts and states.count("serving") < self._most:
                states[index], self._starts = "serving", self._starts - 1
            elif state == "starting":
                self.error = "it did not start"
            elif state == "unplaced" and free >= self.size:
                states[index], free = "starting", free - self.size
        self.states, self.error = states + left, self.error * ("starting" in states)

    def side(self, calls):
        counts = [*map(self.states.count, ("serving", "unplaced", "leaving"))]
        return Side(Census(len(self.states) - counts[2], *counts, self.error), calls, 1.0)


def roll(old, new, new_groups, devices, call_s=3):
    """Each call lasts `call_s`, and they come without pause. Give the rollout and its aims."""
    rollout, aims = Rollout(len(old.states), new_groups, PAUSE_S, DRAIN_S), []
    last_call_s = {old: 0, new: -call_s}
    for now_s in range(1000):
        aim = rollout.aim
        aims.append(aim)
        if rollout.done:
            return rollout, [aim for aim, _ in groupby(aims)]
        if not aim.held:
            last_call_s[taker := new if aim.to_new else old] = now_s
            assert "serving" in taker.states or rollout.cause, "calls went where no group serves"
        for groups, wanted in ((old, aim.old_groups), (new, aim.new_groups)):
            groups.step(wanted, devices - old.devices - new.devices)
        calls = {groups: int(now_s < at_s + call_s) for groups, at_s in last_call_s.items()}
        if call_s < PAUSE_S:
            assert all("serving" in groups.states for groups in calls if calls[groups]), "a cut"
        rollout.advance(now_s, old.side(calls[old]), new.side(calls[new]))
    raise AssertionError(f"it did not end: {aims[-1]}")


def test_with_room_the_old_groups_all_stay_until_the_new_ones_all_serve():
    rollout, aims = roll(Groups(2), Groups(0), 2, devices=4)
    assert aims == [(2, 2, False, False), (2, 2, True, False), (0, 2, True, False)]
    assert not rollout.cause


def test_with_no_spare_device_one_group_goes_at_a_time_and_calls_move_halfway():
    _, aims = roll(Groups(4), Groups(0), 4, devices=4)
    assert [aim.old_groups for aim in aims] == [4, 3, 2, 2, 1, 0]
    assert [aim.to_new for aim in aims] == [False] * 3 + [True] * 3
    assert not any(aim.held for aim in aims)


def test_a_lone_group_is_swapped_while_calls_are_held():
    _, aims = roll(Groups(1), Groups(0), 1, devices=1)
    assert aims == [
        (1, 1, False, False),
        (1, 1, False, True),
        (0, 1, False, True),
        (0, 1, True, False),
    ]


@pytest.mark.parametrize("spare", [0, 1, 4])
def test_it_ends_whole_on_one_edition_whatever_the_sizes_and_whenever_it_fails(spare):
    for before, after, old_size, new_size in product((1, 2, 3), (1, 2, 3), (1, 2), (1, 2)):
        devices = max(before * old_size, after * new_size) + spare
        for starts in range(after + 1):
            old, new = Groups(before, old_size), Groups(0, new_size, starts)
            rollout, aims = roll(old, new, after, devices)
            kept, gone, count = (new, old, after) if starts == after else (old, new, before)
            assert (kept.states, gone.states) == (["serving"] * count, [])
            assert rollout.cause == ("" if kept is new else "it did not start")
            assert aims[-1][2:] == (kept is new, False)


def test_calls_that_outlast_the_pause_end_the_rollout_rather_than_being_cut():
    rollout, aims = roll(old := Groups(1), Groups(0), 1, devices=1, call_s=500)
    assert "no spare device" in rollout.cause and old.states == ["serving"]
    assert all(aim.old_groups == 1 for aim in aims)


def test_calls_that_outlast_the_drain_do_not_keep_the_old_edition():
    rollout, _ = roll(old := Groups(1), Groups(0), 1, devices=2, call_s=500)
    assert (rollout.cause, old.states) == ("", [])


def test_groups_that_ray_never_places_are_rolled_back():
    rollout, _ = roll(old := Groups(2), Groups(0, size=3), 1, devices=2)
    assert "no room" in rollout.cause and old.states == ["serving"] * 2


@pytest.mark.parametrize(("old_groups", "old_size"), [(1, 2), (2, 1)])
def test_if_the_old_edition_cannot_come_back_the_new_groups_that_work_are_kept(
    old_groups, old_size
):
    old, new = Groups(old_groups, old_size, starts=0), Groups(0, most=1)
    rollout, aims = roll(old, new, 2, devices=2)
    assert "did not come back" in rollout.cause and aims[-1] == (0, 1, True, False)
    assert (old.states, new.states) == ([], ["serving"])
