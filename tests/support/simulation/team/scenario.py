"""One seed's team: its models and tenants, its deploys and disasters, and what must hold."""

import asyncio
import gc
import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from unittest import mock

from lockstep.cluster.directory import Visit
from lockstep.cluster.router import backend
from lockstep.cluster.router.decisions import core
from lockstep.cluster.stats import catalog
from lockstep.protos.errors import (
    DeployError,
    TenantLimitError,
    UnavailableError,
    UnknownModelError,
)
from lockstep.protos.tenants import Sender, Tenant
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import RequestRecord, Usage
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.engine.fake_engine import VOCAB_SIZE, expected_logprob, expected_output
from tests.support.simulation.network import Network
from tests.support.simulation.team.clock import SimulatedLoop
from tests.support.simulation.team.world import SHAPE, Checkpoint, World

TRAFFIC_S = 10.0
PATIENCE_S = 400.0
_NEWS_S = 1.0  # the longest that a word between the supervisor and the router can take
_REBUILD_S = 8.0  # two rebuilds, with their delays
FLAWS = ("no start", "wrong bits", "one group only")
CHANGES = ("new weights", "new weights", "same weights", *FLAWS, "undeploy")


def simulate_team(seed):
    """Run one seed and return a tally of what happened. A failure names the seed."""
    loop = SimulatedLoop(network := Network(seed))
    team = Team(network, loop.faults)
    logging.disable(logging.CRITICAL)
    try:
        # The router survives a sink or a tick that raises, but here that is a fault.
        with (
            team.world.standing_in(),
            mock.patch.object(core.logger, "exception", loop.faults.append),
            mock.patch.object(backend.logger, "exception", loop.faults.append),
        ):
            return loop.run(team.run())
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error
    finally:
        logging.disable(logging.NOTSET)


@dataclass
class Name:
    """What the team knows of one served name."""

    most_replicas: int
    checkpoint: Checkpoint | None  # None while it is not deployed
    settled_at: float | None = 0.0  # None during a change
    rolling_since: float | None = None
    killed_at: list = field(default_factory=list)


class Team:
    def __init__(self, network, faults):
        self.network, self.rng, self.tally = network, network.rng, Counter()
        self._faults = faults
        self._versions, self._ids = count(1), count()
        self._usage = Counter()  # by router, model and counter
        self.names = {}
        for name in "abc"[: self.rng.randint(1, 3)]:
            self.names[name] = known = Name(self.rng.choice((1, 1, 2, 3)), None)
            if name == "a" or self.rng.random() < 0.8:
                known.checkpoint = self._new_checkpoint(known)
        needed = sum(known.most_replicas for known in self.names.values())
        self.world = World(network, needed + self.rng.choice((0, 0, 0, 1, 3)))
        self.tenants = [
            Tenant("large", weight=3),
            Tenant("narrow", models=("a",)),
            Tenant("limited", max_concurrent_requests=2),
        ]

    async def run(self):
        world, rng = self.world, self.rng
        await world.start({n: x.checkpoint for n, x in self.names.items() if x.checkpoint})
        self.network.hostile = True
        work = [self._change(name) for name in self.names]
        work += [self._call() for _ in range(rng.randint(10, 30))]
        work += [self._strike("rank") for _ in range(rng.choice((0, 0, 1, 2)))]
        work += [self._strike("router")] if rng.random() < 0.15 else []
        tasks = [*map(world.spawn, work)]
        await self._until(lambda: all(task.done() for task in tasks), "everything has an outcome")
        self.network.hostile = False
        await self._until(self._is_at_rest, "the cluster has come to rest")
        self._check_usage()
        gc.collect(1)  # A task's lost error is reported only when the task is freed.
        assert not self._faults, self._faults
        return self.tally

    async def _until(self, condition, what):
        while True:
            for task in self.world.tasks:
                if task.done() and not task.cancelled():
                    task.result()
            assert not self._faults, self._faults
            self._look_at_rollouts()
            if condition():
                return
            assert self.network.now < PATIENCE_S, f"gave up waiting until {what}"
            await asyncio.sleep(0.25)

    def _look_at_rollouts(self):
        for name, known in self.names.items():
            model = self.world.models._models.get(name)
            is_rolling = model is not None and model.is_rolling
            known.rolling_since = (known.rolling_since or self.network.now) * is_rolling or None
            self.tally["paused"] |= is_rolling and model.held_because == "is being replaced"
            self.tally["parked"] |= not is_rolling and bool(model and model.held_because)

    # The platform team.

    def _new_checkpoint(self, known):
        replicas = self.rng.choice((known.most_replicas, self.rng.randint(1, known.most_replicas)))
        return Checkpoint(next(self._versions), replicas, parks=self.rng.random() < 0.25)

    async def _change(self, name):
        known = self.names[name]
        for _ in range(self.rng.choice((0, 1, 1, 2))):
            await asyncio.sleep(self.rng.uniform(0, TRAFFIC_S / 2))
            change = self.rng.choice(CHANGES) if known.checkpoint else "new model"
            known.settled_at = None
            if change == "undeploy":
                await self.world.models.undeploy(name)
                known.checkpoint = None
            else:
                change = await self._deploy(name, known, change)
            known.settled_at, known.rolling_since = self.network.now, None
            self.tally[change] += 1

    async def _deploy(self, name, known, change):
        new = self._new_checkpoint(known)
        if change in ("same weights", "wrong bits"):
            new = replace(new, version=known.checkpoint.version)
        if change == "one group only" and new.replicas == 1:
            change = "new weights"
        try:
            await self.world.deploy(name, replace(new, flaw=change if change in FLAWS else ""))
        except DeployError as error:
            if change in FLAWS:
                cause = "other bits" if change == "wrong bits" else "cannot be read"
                assert cause in str(error) or len(known.killed_at) > 1, error
                return change
            assert len(known.killed_at) > 1, error  # a group that dies twice is not trusted
            return "killed twice"
        assert change not in FLAWS, f"an edition with {change} was deployed"
        known.checkpoint = new
        return change

    async def _strike(self, victim):
        await asyncio.sleep(self.rng.uniform(0, TRAFFIC_S))
        if victim == "router":
            self.world.router.kill()
        elif self.world.ranks:
            ranks = self.rng.choice(self.world.ranks)
            self.names[ranks.model].killed_at.append(self.network.now)
            ranks.kill()
        self.tally[f"{victim} killed"] += 1

    # The tenants.

    async def _call(self):
        rng = self.rng
        name, tenant = rng.choice(list(self.names)), rng.choice(self.tenants)
        await asyncio.sleep(rng.choice((TRAFFIC_S / 2, *[rng.uniform(0, TRAFFIC_S)] * 3)))
        router, known, sent_at = self.world.router, self.names[name], self.network.now
        if not router.alive:
            return
        router.tasks.add(asyncio.current_task())  # its connection breaks with the router
        visit = Visit(f"call {next(self._ids)}")
        if rng.random() < 0.1:
            self.network.after(rng.uniform(0, 0.5), router.directory.abort_held, visit.key)
        try:
            async with router.directory.serving(name, tenant.models, visit) as edition:
                assert name in (tenant.models or self.names), "a tenant reached another's model"
                if visit.is_aborted:
                    assert visit.held_s <= 0.5, "an aborted call went on waiting"
                    self.tally["aborted while held"] += 1
                    return
                if known.settled_at is not None:
                    assert edition.fingerprint == known.checkpoint.fingerprint, "a stale edition"
                await self._generate(router, edition, name, tenant)
            self.tally["answered"] += 1
        except UnknownModelError:
            is_served = known.checkpoint and known.settled_at is not None
            is_served = is_served and known.settled_at < sent_at
            assert not (is_served and name in (tenant.models or self.names)), "a model is missing"
            self.tally["unknown model"] += 1
        except TenantLimitError:
            assert tenant.max_concurrent_requests
            self.tally["tenant's limit"] += 1
        except UnavailableError as error:
            self._check_refusal(router, known, error)
            self.tally["refused"] += 1

    def _check_refusal(self, router, known, error):
        """Only a model's own lost group, outside a rollout, or a new router may refuse a call."""
        self._look_at_rollouts()  # one may have ended since the last look
        now = self.network.now
        assert "no group is able to serve" in str(error), error
        lost_a_group = any(now - killed_at < _REBUILD_S for killed_at in known.killed_at)
        is_rolling = known.rolling_since is not None and now - known.rolling_since > _NEWS_S
        excused = lost_a_group and (not is_rolling or len(known.killed_at) > 1)
        assert excused or now - router.started_at < 3 * _NEWS_S, "a call was refused"

    async def _generate(self, router, edition, name, tenant):
        rng, number = self.rng, next(self._ids)
        ids = tuple(rng.choices(range(8, VOCAB_SIZE), k=rng.randint(1, 12)))
        task = TokenSampling(rng.choice((1, 3, 5, 30)), number, 1.0, logprobs=0, ignore_eos=True)
        submission = Submission(number, TokenPrompt(ids), task, tenant=tenant)
        updates, sender, tokens = asyncio.Queue(), Sender(tenant, number + 1), []
        edition.gate.check(tenant)
        try:
            await edition.gate.enter(str(number), sender)
            edition.backend.submit([submission], updates.put_nowait)
            while True:
                update = await updates.get()
                assert update.finish != "error", f"a request failed: {update.error}"
                version = int(edition.fingerprint.removeprefix("fp_"))
                for token, logprobs in zip(update.token_ids, update.logprobs or (), strict=True):
                    right = expected_logprob((*ids, *tokens)) - version / 2
                    assert logprobs.logprob == right, "a token is not of its reply's fingerprint"
                    tokens.append(token)
                if update.finish:
                    break
        finally:
            edition.gate.leave(str(number), sender)
        assert tuple(tokens) == expected_output(submission, SHAPE.max_model_len)
        metrics = RequestMetrics(*[self.network.now] * 5, *[0.0] * 4)
        usage = Usage(len(ids), len(tokens), 0)
        edition.ledger.finish(RequestRecord(usage, metrics, ("length",), tenant=tenant.name))
        counter = catalog.TENANT_USAGE["completion_tokens"]
        self._usage[router, name, counter.key(tenant.name)] += len(tokens)

    # What must hold in the end.

    def _is_at_rest(self):
        """Whether each name has one edition, with its own groups and no other's device."""
        world, devices = self.world, 0
        found = {model["name"]: model for model in world.models.status()}
        assert found.keys() == {name for name, known in self.names.items() if known.checkpoint}
        for name, model in found.items():
            checkpoint = self.names[name].checkpoint
            assert model["fingerprint"] == checkpoint.fingerprint
            wanted = ("parked", 0) if checkpoint.parks else ("ready", checkpoint.replicas)
            if (model["state"], model["replicas"]) != wanted:
                return False
            devices += model["replicas"]
        serving = sum(edition.fleet.census().serving for edition in world.models.editions)
        held = len(world.devices.placed), len(world.devices.pending), len(world.ranks), serving
        if held != (devices, 0, devices, devices) or not world.router.alive:
            return False
        assert len(world.router.tokens.editions) == len(found), "the router has kept an edition"
        assert not world.router.tokens.register.in_flight(), "a tenant's place leaked"
        return True

    def _check_usage(self):
        for (router, name, key), tokens in self._usage.items():
            counted = router.tokens.ledger_of(name)._counts[key]
            assert counted == tokens, f"{key} of {name} is {counted}, not {tokens}"
