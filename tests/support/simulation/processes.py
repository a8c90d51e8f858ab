"""Simulated processes around the real engine, router, ledger, aggregator and codec."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

from lockstep.cluster.router.decisions.core import IDS_PER_INCARNATION, TICK_S, Router, heartbeat_s
from lockstep.cluster.router.editions import gauges_of
from lockstep.cluster.stats.aggregator import Aggregator
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import GroupInfo
from lockstep.protos.config import GroupConfig, RouterConfig, SchedulerConfig
from lockstep.protos.errors import GenerationError
from lockstep.protos.group_wire import codec
from lockstep.protos.tokens.sequences import SequenceUpdate, StepReport
from lockstep.workers.engine.scheduling.replays import with_room_for_replays
from lockstep.workers.group.stream import PrefixNews, merge_steps
from tests.support.engine.fake_engine import check_pages, fake_engine, fake_limits
from tests.support.simulation.corruption import CorruptibleModel
from tests.support.simulation.network import Pipe
from tests.support.simulation.pages import SharedFolder, store_for

KILLER = (7, 7, 7, 7, 7, 7)  # a prompt that starts so kills the group that computes it
PERIOD_S = 0.5  # of stats reports and the supervisor's rounds


@dataclass(frozen=True)
class Shape:
    """The cluster to simulate."""

    groups: int = 2
    num_pages: int = 64
    page_size: int = 4
    seats: int = 4
    step_tokens: int = 32
    max_model_len: int = 64
    router: RouterConfig = RouterConfig(heartbeat_timeout_s=1.5, step_timeout_s=1.5)
    odd_epoch_pages: int | None = None  # the pool of every other rebuilt group, if it is smaller
    windows: tuple = (None,)  # of the model's page tables
    state_slots: int = 0  # above 0, the model is a hybrid
    audit_fraction: float = 0.0
    kinds_of_card: int = 1  # each has a fingerprint of its own, and slots take them in turn
    prefill_groups: int = 0  # the last so many of the groups
    memory_bytes: int = 0  # of each group's tier
    has_folder: bool = False


class Stream:
    def __init__(self, network, router, leader):
        self.router, self.leader = router, leader
        self.down, self.up = Pipe(network), Pipe(network)
        self.steps = []
        self.held = {}  # the unfinished submissions that the router has sent on it


class Leader:
    """A group. It can be killed, frozen (as by SIGSTOP), cut off, or stuck in one step."""

    def __init__(self, network, shape, slot, epoch):
        limits = fake_limits(
            shape.page_size, shape.seats, shape.step_tokens, max_model_len=shape.max_model_len
        )
        smaller = shape.odd_epoch_pages if epoch % 2 and network.now else None
        options = {"windows": shape.windows, "clock": lambda: network.now}
        options["state_slots"] = shape.state_slots
        card = slot % shape.kinds_of_card
        if shape.audit_fraction:
            self.model = CorruptibleModel(with_room_for_replays(limits), shape.windows, epoch, card)
            options |= {"model": self.model, "check_weights": self.model.check_weights}
        self.engine = fake_engine(smaller or shape.num_pages, limits, **options)
        address = f"{slot}/{epoch}"
        self.info = GroupInfo(slot, epoch, address, self.engine.capacity, fingerprint=str(card))
        if slot >= shape.groups - shape.prefill_groups:
            self.info = replace(self.info, role="prefill")
        self.store = None  # the cluster gives it one
        self._prefixes = PrefixNews()
        self.alive, self.frozen, self.stuck_at = True, False, None
        self.refuses_until = 0.0  # it has no room for replays, as with full adapter slots
        self._network = network
        self._stream = None
        self._incarnation = 0
        self._stepping = False
        self._inbox = []
        self.steps_taken = {}  # by sequence id: the steps from its arrival to its latest update
        self._arrival_steps = {}
        self._heartbeat_s = heartbeat_s(shape.router)
        self._beat()

    def connect(self, stream):
        if not self.alive or stream.router.incarnation < self._incarnation:
            stream.up.send(stream.router.on_break, stream)
        elif not self.frozen:
            self._incarnation = stream.router.incarnation
            self.disconnect(self._stream)
            self._stream = stream
            self._prefixes.start_over()
            self._send(stream)

    def disconnect(self, stream):
        if stream is not None and stream is self._stream:
            self._stream = None
            self._post(self.engine.abort_all)

    def receive(self, stream, data):
        if stream is self._stream:
            orders = codec.decode_orders(data)
            self._post(self.engine.abort, orders.aborts)
            self._post(self._submit, orders.submissions)

    def kill(self):
        if self.alive and self._stream is not None:
            self._stream.up.send(self._stream.router.on_break, self._stream)
        self.alive = False

    def cut_off(self):
        if self._stream is not None:
            self._stream.up.cut = self._stream.down.cut = True

    @property
    def is_cut_off(self):
        return self._stream is not None and self._stream.up.cut

    @property
    def can_be_reached(self):
        return self.alive and not (self.frozen or self.is_cut_off)

    def wake(self):
        if not self._stepping:
            self._begin_step()

    def _submit(self, submissions):
        refuses = self._network.now < self.refuses_until
        self.engine.submit([s for s in submissions if not (refuses and s.replayed_ids)])
        self.engine._updates += [
            SequenceUpdate(s.sequence_id, s.attempt, (), "error", error=GenerationError("no room"))
            for s in submissions
            if refuses and s.replayed_ids
        ]
        steps = self.engine.load.steps
        self._arrival_steps.update((submission.sequence_id, steps) for submission in submissions)
        if any(submission.prompt.ids[: len(KILLER)] == KILLER for submission in submissions):
            self.kill()

    def _post(self, command, *args):
        self._inbox.append((command, args))
        self.wake()

    def _begin_step(self):
        self._stepping = True
        if self.frozen or self.stuck_at is not None:
            return
        inbox, self._inbox = self._inbox, []
        for command, args in inbox:
            command(*args)
        if self.alive and self.engine.has_work:
            self._network.after(self._network.rng.uniform(0.01, 0.06), self._end_step)
        else:
            self._stepping = False

    def _end_step(self):
        report, stream = self.engine.step(), self._stream
        check_pages(self.engine)
        if report is None:  # all that it has waits for pages
            self._begin_step()
            return
        if report.prefixes:
            self._prefixes.add(report.prefixes)
        for i in (update.sequence_id for update in report.updates):
            self.steps_taken[i] = report.load.steps - self._arrival_steps[i]
        if stream is not None:
            stream.steps.append(report.updates)
            # Now and then the router has no credit left, and steps are merged.
            self._network.after(self._network.rng.choice((0, 0, 0, 0.1)), self._send, stream, True)
        self._begin_step()

    def _beat(self):
        if self.alive:
            self._send(self._stream)
            self._network.after(self._heartbeat_s, self._beat)

    def _send(self, stream, only_steps=False):
        if stream is None or not self.alive or self.frozen or (only_steps and not stream.steps):
            return
        steps, stream.steps = stream.steps, []
        stalled_s = 0.0 if self.stuck_at is None else self._network.now - self.stuck_at
        # As in `GroupServer`, a report that is late for its router takes no news from the next.
        prefixes = self._prefixes.take() if stream is self._stream else None
        report = StepReport(merge_steps(steps), self.engine.load, prefixes)
        data = codec.encode_report(report, stalled_s)
        stream.up.send(stream.router.on_data, stream, data)


class RouterProcess:
    """One incarnation of the router, and its `Links`."""

    def __init__(self, cluster, incarnation):
        self.incarnation = incarnation
        self.alive = True
        self.ledger = Ledger(incarnation)
        self.acknowledged = Counter()
        self.failures_met = Counter()  # by sequence id
        self.sequence_ids = count()
        self.down_s = 0.0  # how long no group has served
        shape = cluster.shape
        scheduler = SchedulerConfig(shape.seats, shape.step_tokens)
        group = GroupConfig(scheduler=scheduler, audit_fraction=shape.audit_fraction)
        self.core = Router(shape.router, group, incarnation, self, self.ledger)
        self._cluster, self._network = cluster, cluster.network
        self._streams = {}
        self._family_streams = {}
        self._accounts = []  # of every group that it has known, each with its leader
        self._tick()
        self._report()

    def open(self, info):
        leader = self._cluster.leaders[info.address]
        self._streams[info.slot] = stream = Stream(self._network, self, leader)
        stream.down.send(leader.connect, stream)
        self._accounts.append((self.core._groups[info.slot], leader))

    def close(self, slot):
        stream = self._streams.pop(slot)
        self.failures_met.update(i % IDS_PER_INCARNATION for i in stream.held)
        stream.held.clear()
        stream.down.send(stream.leader.disconnect, stream)

    def report_failed(self, slot, epoch, reason):
        self._network.call(self._cluster.on_failed, slot, epoch)

    def submit(self, slot, submissions):
        stream, family = self._streams[slot], submissions[0].family
        last = self._family_streams.get(family, stream)
        if family is not None and last is not stream:
            assert all(s.family != family for s in last.held.values()), "a family was split"
        self._family_streams[family] = stream
        stream.held.update((submission.sequence_id, submission) for submission in submissions)
        self._order(stream, codec.Orders(submissions=submissions))

    def abort(self, slot, sequence_ids):
        for sequence_id in sequence_ids:
            self._streams[slot].held.pop(sequence_id, None)
        self._order(self._streams[slot], codec.Orders(aborts=sequence_ids))

    def longest_sequence(self):
        """The most tokens that a group which takes work could hold."""
        targets = self.core._dispatcher.targets()
        return max((group.capacity.max_sequence_tokens for group in targets), default=0)

    def set_groups(self, version, infos):
        if self.alive:
            self.core.set_groups(version, infos, self._network.now)

    def on_data(self, stream, data):
        # Closed streams are read too: the router must not depend on their going quiet at once.
        if self.alive:
            report, stalled_s = codec.decode_report(data)
            for update in report.updates:
                held = stream.held.get(update.sequence_id)
                if update.finish and held is not None and held.attempt == update.attempt:
                    del stream.held[update.sequence_id]
            info = stream.leader.info
            self.core.on_report(info.slot, info.epoch, report, stalled_s, self._network.now)

    def on_break(self, stream):
        if self.alive:
            info = stream.leader.info
            self.core.on_failure(info.slot, info.epoch, "its stream broke", self._network.now)

    def on_acknowledged(self, report):
        if self.alive:
            self.ledger.acknowledge(report)
            self.acknowledged |= Counter(report.router.values)

    def kill(self):
        self._check_convictions()
        self.alive = False
        for stream in self._streams.values():
            if self._network.rng.random() < 0.5:  # or the leader learns only from the next router
                stream.down.send(stream.leader.disconnect, stream)

    def _order(self, stream, orders):
        stream.down.send(stream.leader.receive, stream, codec.encode_orders(orders))

    def _check_convictions(self):
        for account, leader in self._accounts:
            assert not account.at_fault or leader.model.was_corrupted, "a sound group was convicted"

    def _tick(self):
        if self.alive:
            self.down_s = 0.0 if self.core.serving else self.down_s + TICK_S
            self._check_convictions()
            self.core.tick(self._network.now)
            self._network.after(TICK_S, self._tick)

    def _report(self):
        if self.alive:
            report = self.ledger.report(gauges_of(self.core.view(), False), self._network.now)
            self._network.call(self._cluster.stats.receive, self, report)
            self._network.after(PERIOD_S, self._report)


class StatsProcess:
    """Adds a report, then checkpoints, then shows and acknowledges. It may die in between."""

    def __init__(self, network):
        self.shown = Counter()
        self._network = network
        self._aggregator = Aggregator()
        self._checkpoint = None

    def restart(self):
        self._aggregator = Aggregator(self._checkpoint)

    def receive(self, router, report):
        self._aggregator.add(report)
        if self._network.hostile and self._network.rng.random() < 0.1:
            self.restart()
            return
        self._checkpoint, totals = self._aggregator.checkpoint(), self._aggregator.totals
        if totals.items() != self.shown.items():
            fallen = [key for key, n in self.shown.items() - totals.items() if totals[key] < n]
            assert not fallen, f"counters fell: {fallen}"
            self.shown = totals.copy()
        self._network.call(router.on_acknowledged, report)


class Cluster:
    """The supervisor, and all that it starts."""

    def __init__(self, network, shape):
        self.network, self.shape = network, shape
        self.leaders = {}  # every one there has been, by address
        self.listed = {}  # by slot
        self.folder = SharedFolder(network) if shape.has_folder else None
        self.stats = StatsProcess(network)
        self.routers = [RouterProcess(self, 1)]
        self._numbers = count(1)
        for slot in range(shape.groups):
            self._start(slot)
        self._round()

    @property
    def router(self):
        return self.routers[-1]

    def restart_router(self):
        self.router.kill()
        self.routers.append(RouterProcess(self, self.router.incarnation + 1))
        self._publish()

    def drain(self, leader):
        leader.info = replace(leader.info, draining=True)
        self._publish()

    def on_failed(self, slot, epoch):
        if slot in self.listed and self.listed[slot].info.epoch == epoch:
            self._replace(slot)

    def _start(self, slot):
        self.listed[slot] = leader = Leader(self.network, self.shape, slot, next(self._numbers))
        self.leaders[leader.info.address] = leader
        leader.store = store_for(self, leader)

    def _replace(self, slot):
        self.network.after(self.network.latency_s(), self.listed.pop(slot).kill)
        self.network.after(self.network.rng.uniform(0.05, 1.0), self._start, slot)
        self._publish()

    def _publish(self):
        infos = [leader.info for leader in self.listed.values()]
        self.network.call(self.router.set_groups, next(self._numbers), infos)

    def _round(self):
        for view in self.router.core.view().groups:
            if view.draining and not (view.assigned or view.lending):
                self.on_failed(view.slot, view.epoch)
        for slot, leader in list(self.listed.items()):
            if not leader.alive and self.network.rng.random() < 0.5:
                self._replace(slot)
        self._publish()
        self.network.after(PERIOD_S, self._round)
