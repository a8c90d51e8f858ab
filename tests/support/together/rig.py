"""A cluster in this process, in which a model starts in a moment.

The doors, the router, the stats, the streams and the engines are the real ones. Ranks are threads,
and `Rig` does the supervisor's work.
"""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from lockstep.cluster.requests.grammars import builder
from lockstep.cluster.requests.grammars.checker import GrammarChecker
from lockstep.cluster.router import collector
from lockstep.cluster.router.actor import RouterActor
from lockstep.cluster.router.relay.actor import DoorActor
from lockstep.cluster.stats.actor import StatsActor
from lockstep.cluster.supervision import recipes
from lockstep.cluster.views import EditionGroups, GroupInfo, Lineup, Listing, Roster
from lockstep.options.args import ServerArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.config import ClusterConfig, DoorConfig, ModelConfig
from lockstep.protos.tenants import Tenant
from lockstep.runtime.loop_thread import LoopThread
from lockstep.workers.engine.speculation.speculator import Speculator
from lockstep.workers.engine.thread import EngineThread
from lockstep.workers.group.stream import GroupServer
from lockstep.workers.loading.version import fingerprint_of
from lockstep.workers.pages.neighbours import Access
from tests.support.backends import scripted_bundle
from tests.support.cluster.actors import LocalHandle, RecordingSupervisor
from tests.support.cluster.clusters import PATIENCE_S, until
from tests.support.engine.groups import engine_of, shared_memory_seats
from tests.support.tenants import key_of, table_of
from tests.support.together.asks import ADMIN
from tests.support.together.play import EVERYONE, NAME

_HOST, _SECRET = "127.0.0.1", "a secret of this cluster"
_UPDATES_BEFORE_A_FAULT = 4


class Killed(Exception):
    """Ends an engine's thread in the middle of its work."""


class _Group:
    """`on_report(group, report)` hears each step first, on the engine's thread."""

    def __init__(self, edition, number, role, on_report):
        config, self.edition = edition.config.group, edition
        if role == "prefill" and (size := edition.config.deployment.prefill_tensor_parallel_size):
            config = replace(config, tensor_parallel_size=size)
        self._stack = contextlib.ExitStack()
        starting = engine_of(edition.bundle, config, shared_memory_seats, _HOST)
        engine, server = self._stack.enter_context(starting), GroupServer(_SECRET, _HOST)
        engine.open_pages(edition.fingerprint, Access(_HOST, _SECRET))

        def report(step):
            on_report(self, step)
            server.on_report(step)

        self.thread = EngineThread(engine, report, server.on_failure)
        self._stack.callback(self.thread.stop)
        address = server.start(self.thread)
        self._stack.callback(server.stop)
        capacity, fingerprint = engine.capacity, edition.fingerprint
        self.info = GroupInfo(number, number, address, capacity, False, fingerprint, role)

    def stop(self):
        self._stack.close()


class _Edition:
    def __init__(self, number, options):
        own = {"heartbeat_timeout_s": PATIENCE_S, "served_model_name": NAME, "num_threads": 1}
        self.number, self.config = number, cluster_config(ServerArgs(**options, **own))
        self.bundle = recipes.resolve(self.config)
        self.fingerprint = fingerprint_of(self.bundle, self.config.group, self.config.requests)
        self.groups = []


class _Supervisor(RecordingSupervisor):
    def __init__(self, on_failed):
        super().__init__()
        self._on_failed = on_failed

    async def report_failed(self, slot, epoch, reason):
        self._on_failed(slot)


class Rig:
    """Serves one model at a time. It has what `play` needs of a cluster."""

    def __init__(self, doors):
        self._numbers, self._lock = itertools.count(1), threading.RLock()
        self._editions, self._listed = [], None
        self._fault, self._updates_left = None, 0
        self._chores, self._pending = ThreadPoolExecutor(2), []
        self._loop = LoopThread(on_stop=lambda: asyncio.sleep(0))
        self._loop.run(self._open(doors))

    def close(self):
        self._loop.run(self._router.drain(0))
        self._loop.stop()
        self._chores.shutdown()

    def deploy(self, options):
        """Start the model, or roll it over."""
        old, new = self._listed, _Edition(next(self._numbers), options)
        self._loop.run(self._router.add_edition(new.number, new.config, new.bundle))
        self._editions.append(new)
        exam = old and self._loop.run(self._router.set_exam(old.number, new.number))
        counts = new.config.deployment
        for role in ["decode"] * counts.replicas + ["prefill"] * counts.prefill_replicas:
            group = _Group(new, next(self._numbers), role, self._on_report)
            if old:
                with contextlib.ExitStack() as unproven:
                    unproven.callback(group.stop)
                    self._loop.run(self._router.examine(new.number, group.info, exam))
                    unproven.pop_all()
            new.groups.append(group)
        self._publish()
        assert self._loop.run(self._router.wait_serving(PATIENCE_S))
        self._listed = new
        if old:
            serial = self._publish()
            until(lambda: self._has_no_calls(old, serial), "the old edition's calls have ended")
            self._remove(old)
        else:
            self._publish()

    def undeploy(self):
        self._listed = None
        for edition in list(self._editions):
            self._remove(edition)

    @contextlib.contextmanager
    def suffering(self, fault):
        """Soon after the block's first tokens, the group that gives them is killed or drained."""
        self._fault, self._updates_left = fault, _UPDATES_BEFORE_A_FAULT
        try:
            yield
        finally:
            unsprung, self._fault = self._fault, None
            while self._pending:
                self._pending.pop().result()
        assert not unsprung

    def reset_prefix_cache(self):
        for group in self._listed.groups:
            group.thread.reset_prefix_cache()

    def is_auditing(self):
        audits = self._view().editions[self._listed.number].audits
        return bool(audits and (audits.pending or audits.open_cases))

    async def _open(self, count):
        tenants = table_of(*map(Tenant, EVERYONE))
        doors = DoorConfig(_HOST, 0, 0, None, key_of(ADMIN), tenants, api_server_count=count)
        config = ClusterConfig(ModelConfig(NAME), doors=doors)
        supervisor = LocalHandle(_Supervisor(lambda slot: self._soon(self._rebuild, slot)))
        self._router = RouterActor(config, _SECRET, 1, supervisor)
        address = await self._router.start()
        await self._router.set_stats(LocalHandle(StatsActor(config.stats, 1, None, supervisor)))
        self._doors = [DoorActor(doors, _SECRET, index) for index in range(count) if count > 1]
        for door in self._doors:
            await door.start(*address.relay)
        self.http_url = f"http://{_HOST}:{address.http_port}"
        self.grpc_address = f"{_HOST}:{address.grpc_port}"

    def _view(self):
        return self._loop.run(self._router.view())

    def _has_no_calls(self, edition, serial):
        doors = self._view().doors
        return doors.serial >= serial and not doors.calls.get(edition.number)

    def _publish(self):
        """Requests wait for a lone group's rebuild, as they do during a rollout."""
        with self._lock:
            serial, listed = next(self._numbers), self._listed
            listings = (Listing(recipes.names_of(listed.config), listed.number),) if listed else ()
            editions = {
                each.number: EditionGroups(
                    tuple(group.info for group in each.groups), each.fingerprint, patient=True
                )
                for each in self._editions
            }
            self._loop.run(self._router.set_roster(Roster(Lineup(serial, listings), editions)))
        return serial

    def _remove(self, edition):
        with self._lock:
            self._editions.remove(edition)
            groups, edition.groups = edition.groups, []
            self._publish()
        self._loop.run(self._router.remove_edition(edition.number))
        for group in groups:
            group.stop()

    def _soon(self, chore, *arguments):
        self._pending.append(self._chores.submit(chore, *arguments))

    def _on_report(self, group, report):
        if not self._fault or group.edition is not self._listed:
            return
        with self._lock:
            self._updates_left -= sum(bool(x.token_ids or x.pooled) for x in report.updates)
            if self._updates_left > 0:
                return
            fault, self._fault = self._fault, None
        if fault == "kill":
            raise Killed
        if fault == "drain":  # The group's step waits here, so it has requests to hand over.
            self._add_twin(group)
            assert self._loop.run(self._router.wait_serving(PATIENCE_S))
            group.info = replace(group.info, draining=True)
            self._publish()
            self._soon(self._retire, group)

    def _add_twin(self, group):
        twin = _Group(group.edition, next(self._numbers), group.info.role, self._on_report)
        group.edition.groups.append(twin)
        self._publish()

    def _withdraw(self, group):
        group.edition.groups.remove(group)
        self._publish()
        group.stop()

    def _rebuild(self, slot):
        for group in [g for each in self._editions for g in each.groups if g.info.slot == slot]:
            self._withdraw(group)
            self._add_twin(group)
            assert self._loop.run(self._router.wait_serving(PATIENCE_S))

    def _retire(self, group):
        def is_empty():
            views = self._view().editions[group.edition.number].groups
            return not any(x.assigned or x.lending for x in views if x.slot == group.info.slot)

        until(is_empty, "the draining group is empty")
        self._withdraw(group)


@contextlib.contextmanager
def rigs():
    """A `Rig` for each number of doors. Their groups draft whether or not that pays."""
    with contextlib.ExitStack() as stack:
        # Each request layer would start a process of its own to check grammars.
        checker = stack.enter_context(
            contextlib.closing(GrammarChecker(scripted_bundle().tokenizer))
        )
        shared = SimpleNamespace(check=checker.check, ask=checker.ask, close=lambda: None)
        for patch in (
            mock.patch.object(builder, "GrammarChecker", lambda _: shared),
            mock.patch.object(collector, "gc"),  # The process is not the router's own.
            mock.patch.object(Speculator, "_row_cost", lambda *_: -100.0),
        ):
            stack.enter_context(patch)
        yield {doors: stack.enter_context(contextlib.closing(Rig(doors))) for doors in (1, 2)}
