"""Every wait in a start ends with its cause, and honest work is never cut short."""

import asyncio
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.exceptions import OutOfMemoryError, RayActorError

from lockstep.cluster.launch import contact
from lockstep.cluster.supervision import actors, launches
from lockstep.cluster.supervision.groups import ranks, stalls
from lockstep.cluster.supervision.hub import HubSettings
from lockstep.protos.errors import StartupError, UnavailableError
from lockstep.workers.group.activity import Activity, read_activity
from tests.support.cluster.actors import LocalHandle

IDLE = Activity(0.0, 0, False, "read (nfs.py:7)")


def watch_for_a_day(activity_at):
    watch = stalls.StallWatch()
    for second in range(0, 86_400, 10):
        watch.note([replace(IDLE, cpu_s=0.03 * second), activity_at(second)], 10)


@pytest.mark.parametrize(
    "activity_at",
    [
        lambda second: replace(IDLE, cpu_s=0.2 * second),
        lambda second: replace(IDLE, moved_bytes=100_000 * second),
        lambda second: replace(IDLE, downloading=True),
    ],
)
def test_one_rank_at_slow_work_keeps_a_start_alive(activity_at):
    watch_for_a_day(activity_at)


def test_a_start_that_stops_working_ends_and_says_where():
    with pytest.raises(StartupError, match=r"for 600 s: rank 0 is in read \(nfs.py:7\); rank 1"):
        watch_for_a_day(lambda second: replace(IDLE, cpu_s=min(second, 5000)))


def test_a_rank_tells_where_it_is_and_whether_it_downloads():
    def hf_hub_download():
        return read_activity(threading.get_ident())

    assert hf_hub_download().downloading
    activity = read_activity(threading.get_ident())
    assert not activity.downloading and activity.cpu_s > 0 and "activity.py" in activity.where


class HungRank:
    """It answers the calls that it is given, and no other."""

    def __init__(self, **answers):
        self._answers = answers

    def __getattr__(self, name):
        async def call(*_):
            return self._answers[name] if name in self._answers else await asyncio.Future()

        return call


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({}, "rank 0 did not answer .* Ray did not start its process"),
        ({"place": SimpleNamespace(node_id="other"), "activity": IDLE}, "rank 0 is in read"),
        (
            {"place": SimpleNamespace(node_id="other", host="10.0.0.2"), "prepare": 0},
            "rank 0 on 10.0.0.2 has version 0 of the arithmetic",
        ),
    ],
)
async def test_ranks_that_hang_or_have_other_arithmetic_fail_their_start(
    answers, words, monkeypatch
):
    rank = LocalHandle(HungRank(**answers))
    monkeypatch.setattr(ranks, "spawn", lambda *_, **__: rank)
    monkeypatch.setattr(ranks, "ray", mock.Mock())
    monkeypatch.setattr(ranks, "_LONGEST_BEAT_S", 0.001)
    monkeypatch.setattr(stalls, "STALL_S", 0.005)
    monkeypatch.setattr(launches, "LAUNCH_TIMEOUT_S", 600 if answers else 0.01)
    placer = mock.Mock(wait_placed=mock.AsyncMock())
    with pytest.raises(StartupError, match=words):
        await ranks.Ranks(mock.Mock(), placer, 0, 1, [mock.Mock()]).start(frozenset())


@pytest.mark.parametrize(
    ("is_new", "others", "slices"),
    [(True, 0, 10), (True, 30, 40), (True, 999, 100), (False, 30, 10)],
)
async def test_a_new_actor_s_wait_runs_only_while_no_other_comes_up(
    is_new, others, slices, monkeypatch
):
    wait, never, waited = asyncio.wait, asyncio.Future(), []

    async def pass_a_slice(futures, timeout):
        if futures != [never]:
            return await wait(futures)
        waited.append(timeout)
        if len(waited) <= others:
            await launches.launched(asyncio.sleep(0), "another")

    monkeypatch.setattr(actors.asyncio, "wait", pass_a_slice)
    with pytest.raises(StartupError, match="it did not answer for 120 s"):
        await (launches.answer_of_new if is_new else actors.answer)(never, "it", 120)
    assert waited == [12] * slices


def test_a_silent_supervisor_ends_the_driver_s_wait(monkeypatch):
    monkeypatch.setattr(contact, "ray", mock.Mock(**{"get.side_effect": contact.GetTimeoutError}))
    with pytest.raises(UnavailableError, match="supervisor did not answer for 180 s"):
        contact._hear(None)


LOW = "1 worker(s) were killed due to the node running low on memory. Refer to the documentation"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OutOfMemoryError(LOW), "ran out of memory"),
        (RayActorError(error_msg=f"Worker exit type: SYSTEM_ERROR {LOW}"), "ran out of memory"),
        (RayActorError(error_msg="The actor is dead because its node has died."), "node was lost"),
        (RayActorError(error_msg="The actor died.\nIt is a new cause."), "It is a new cause."),
    ],
)
def test_a_death_names_its_cause(error, words):
    message = str(actors.cause_of(error, "rank 1"))
    assert message.startswith("rank 1 died: ") and words in message


def test_hub_settings_carry_the_token_and_never_show_it(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    settings = HubSettings.of_this_process()
    assert settings.variables["HF_TOKEN"] == "hf_secret" and "PATH" not in settings.variables
    assert "hf_secret" not in repr(settings)
