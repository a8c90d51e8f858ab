"""Which edition a call gets, and how calls wait for a model that is held."""

import asyncio
from dataclasses import replace

import pytest

from lockstep.cluster.directory import MAX_HELD_BYTES, Directory, Visit
from lockstep.cluster.requests.bounds.portions import WORKING_FOR
from lockstep.cluster.views import Lineup, Listing
from lockstep.protos.errors import (
    DeadlineError,
    InvalidRequestError,
    QueueFullError,
    UnavailableError,
    UnknownModelError,
)
from lockstep.protos.tenants import Tenant
from tests.support.cluster.actors import eventually

CHAT = Listing(("chat", "gpt-4", "sql"), 1, max_waiting=2, wait_s=3600)
EMBED = Listing(("embed",), 2)
HELD = replace(CHAT, held="is being replaced")


@pytest.fixture
def directory():
    directory = Directory(lambda model, error: directory.refusals.append((model, type(error))))
    directory.refusals = []
    for edition in (1, 2, 3):
        directory.add(edition, f"service {edition}")
    directory.set_lineup(Lineup(1, (CHAT, EMBED)))
    return directory


async def served_by(directory, name, among=None, computes=True, **visit):
    async with directory.serving(name, among, Visit(**visit) if computes else None) as service:
        return service


async def waiting_call(directory, **options):
    before, call = directory.num_waiting, served_by(directory, "chat", **options)
    task = asyncio.ensure_future(call)
    await eventually(lambda: directory.num_waiting > before)
    return task


async def test_any_name_finds_its_model_and_no_name_finds_the_first(directory):
    found = [await served_by(directory, name) for name in ("embed", "gpt-4", "sql", None, "")]
    assert found == ["service 2", *["service 1"] * 4]
    assert await served_by(directory, None, ["embed"]) == "service 2"


async def test_an_unknown_name_is_told_the_names_that_its_caller_may_use(directory):
    with pytest.raises(UnknownModelError, match=r"'x' is not served; use 'chat' or 'embed'$"):
        await served_by(directory, "x")
    with pytest.raises(UnknownModelError, match=r"'chat' is not served; use 'embed'$"):
        await served_by(directory, "chat", ["embed"])
    with pytest.raises(InvalidRequestError, match="model must be a string"):
        await served_by(directory, 7)
    assert directory.refusals[0] == ("chat", UnknownModelError)


async def test_a_call_keeps_its_edition_and_is_counted_until_it_ends(directory):
    async with directory.serving("chat", None, Visit()) as service:
        directory.set_lineup(Lineup(3, (replace(CHAT, edition=3),)))
        directory.set_lineup(Lineup(2, (CHAT,)))  # it was overtaken
        assert (service, await served_by(directory, "chat")) == ("service 1", "service 3")
        assert (directory.view().serial, directory.view().calls) == (3, {1: 1})
    assert (directory.view().calls, directory.view().arrivals) == ({}, {"chat": 2})


async def test_held_calls_get_the_edition_that_ends_the_hold_and_others_do_not_wait(directory):
    directory.set_lineup(Lineup(2, (HELD, EMBED)))
    calls = [await waiting_call(directory) for _ in range(2)]
    with pytest.raises(QueueFullError, match="'chat' is being replaced, and the queue is full"):
        await served_by(directory, "chat")
    assert await served_by(directory, "embed") == "service 2"
    assert await served_by(directory, "chat", computes=False) == "service 1"
    assert (directory.view().waiting, directory.view().calls) == ({"chat": 2}, {})
    directory.set_lineup(Lineup(3, (replace(CHAT, edition=3),)))
    assert await asyncio.gather(*calls) == ["service 3"] * 2


async def test_held_calls_have_a_limit_in_bytes_which_comes_back_when_they_leave(directory):
    directory.set_lineup(Lineup(2, (HELD, EMBED)))
    for _ in range(2):
        call = await waiting_call(directory, size_bytes=MAX_HELD_BYTES)
        with pytest.raises(QueueFullError, match=f"full, with {MAX_HELD_BYTES} bytes"):
            await served_by(directory, "chat", size_bytes=1)
        assert await served_by(directory, "embed", size_bytes=MAX_HELD_BYTES) == "service 2"
        call.cancel()
        await eventually(lambda: not directory.num_waiting)


async def test_one_tenants_held_calls_leave_room_for_anothers(directory):
    directory.set_lineup(Lineup(2, (replace(HELD, max_waiting=8),)))
    WORKING_FOR.set(Tenant("ann"))
    calls = [await waiting_call(directory) for _ in range(7)]
    with pytest.raises(QueueFullError):
        await served_by(directory, "chat")
    WORKING_FOR.set(Tenant("bob"))
    calls.append(await waiting_call(directory))
    directory.set_lineup(Lineup(3, (CHAT,)))
    assert await asyncio.gather(*calls) == ["service 1"] * 8


async def test_an_abort_ends_the_wait_of_the_oldest_call_that_has_its_key(directory):
    directory.set_lineup(Lineup(2, (HELD,)))
    calls = [await waiting_call(directory, key="twin") for _ in range(2)]
    assert not directory.abort_held("other") and directory.abort_held("twin")
    assert await calls[0] == "service 1" and directory.num_waiting == 1
    assert [directory.abort_held("twin") for _ in range(2)] == [True, False]
    await calls[1]
    assert not (directory.num_waiting or directory.abort_held("twin"))


async def test_every_wait_ends(directory):
    directory.set_lineup(Lineup(2, (replace(HELD, wait_s=0.001),)))
    with pytest.raises(UnavailableError, match=r"was not ready in 0\.001 s"):
        await served_by(directory, "chat")
    directory.set_lineup(Lineup(3, (HELD,)))
    with pytest.raises(DeadlineError):
        await served_by(directory, "chat", timeout_s=0.001)
    (await waiting_call(directory)).cancel()
    await eventually(lambda: not directory.num_waiting)
    call = await waiting_call(directory)
    directory.set_lineup(Lineup(4, (EMBED,)))
    with pytest.raises(UnknownModelError):
        await call
    directory.set_lineup(Lineup(5, (HELD,)))
    call = await waiting_call(directory)
    directory.close()
    with pytest.raises(UnavailableError, match="shutting down"):
        await call
