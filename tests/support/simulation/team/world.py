"""The real supervision of models, directory and routers, over a pretend Ray and pretend ranks.

A checkpoint's version is a number, which shifts each logprob. So a reply shows who computed it.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

from lockstep.cluster.directory import Directory
from lockstep.cluster.router import backend, examiner
from lockstep.cluster.router.decisions.exams import Exam
from lockstep.cluster.router.editions import TokenSide
from lockstep.cluster.router.examiner import Examiner
from lockstep.cluster.supervision.groups import fleet
from lockstep.cluster.supervision.models import edition, registry
from lockstep.cluster.supervision.placement import placer
from lockstep.cluster.supervision.services import service
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.site import Site
from lockstep.cluster.views import ClusterView, RouterAddress
from lockstep.protos import config
from lockstep.protos.errors import ModelError, StartupError
from lockstep.protos.group_wire import codec
from tests.support.engine.fake_engine import VOCAB_SIZE
from tests.support.simulation.processes import Leader, Shape, Stream

ROUTER = config.RouterConfig(heartbeat_timeout_s=1.5, step_timeout_s=1.5, failover_timeout_s=90)
# A leader of this shape has the model whose logprobs can be shifted. No router audits it.
SHAPE = Shape(router=ROUTER, audit_fraction=1.0)
IDLE_S = 1.5


@dataclass(frozen=True)
class Checkpoint:
    """What is deployed. Its `flaw` is "no start", "wrong bits" or "one group only"."""

    version: int
    replicas: int = 1
    parks: bool = False
    flaw: str = ""
    prefill_replicas: int = 0

    @property
    def fingerprint(self):
        return f"fp_{self.version}"

    def config(self, name):
        counts = {"min_replicas": 0, "max_replicas": self.replicas} if self.parks else {}
        counts["prefill_replicas"] = self.prefill_replicas
        return config.ClusterConfig(
            config.ModelConfig(f"v{self.version}"),
            config.GroupConfig(scheduler=config.SchedulerConfig(SHAPE.seats, SHAPE.step_tokens)),
            config.RequestConfig((name,)),
            router=ROUTER,
            deployment=config.DeploymentConfig(
                replicas=self.replicas, idle_timeout_s=IDLE_S, detach=True, **counts
            ),
        )

    def bundle(self):
        model = SimpleNamespace(
            max_model_len=SHAPE.max_model_len, vocab_size=VOCAB_SIZE, hf_config={}
        )
        slots = []  # in which its groups have started
        return SimpleNamespace(
            version=str(self.version), adapters={}, model=model, checkpoint=self, slots=slots
        )


class Devices:
    """Ray's placement groups, and the `RankDemand` of ranks that each need one device."""

    resource, amount = "device", 1

    def __init__(self, network, count):
        self.count, self.placed, self.pending = count, [], []
        self._network = network

    def placement_group(self, bundles, **_):
        self.pending.append(group := object())
        self._network.after(self._network.latency_s(), self._place)
        return group

    def remove_placement_group(self, group):
        (self.placed if group in self.placed else self.pending).remove(group)
        self._network.after(self._network.latency_s(), self._place)

    def table(self, group):
        state = "CREATED" if group in self.placed else "PENDING"
        return {"state": state, "bundles_to_node_id": ["node"]}

    def seats_by_node(self):
        return [self.count]

    def free(self):
        return self.count - len(self.placed)

    def can_grow(self):
        return False

    def describe(self, ranks):
        return f"{ranks} ranks, and {self.count} devices"

    def _place(self):
        while self.pending and self.free():
            self.placed.append(self.pending.pop(self._network.rng.randrange(len(self.pending))))


class Ranks:
    places = ()

    def __init__(self, world, deployment, placer, slot, epoch, seats):
        self.model = deployment.config.model_name
        self._world, self._deployment, self._slot, self._epoch = world, deployment, slot, epoch
        self._leader = None
        self._killed = asyncio.Event()
        world.ranks.append(self)

    async def start(self, without):
        network, bundle = self._world.network, await self._deployment.bundle
        checkpoint = bundle.checkpoint
        await asyncio.sleep(network.rng.uniform(0.1, 1.0))
        if self._killed.is_set():
            raise StartupError("rank 0 died")
        bundle.slots.append(self._slot)
        is_further = self._slot != bundle.slots[0]
        if checkpoint.flaw == "no start" or (checkpoint.flaw == "one group only" and is_further):
            raise ModelError("the weights cannot be read")
        self._leader = leader = Leader(network, SHAPE, self._slot, self._epoch)
        leader.model._kind_of_card = checkpoint.version
        if checkpoint.flaw == "wrong bits":
            leader.model.corrupt("bad card")
        self.fingerprint = checkpoint.fingerprint
        self._world.leaders[leader.info.address] = leader
        return leader.info.address, leader.engine.capacity

    def describe(self):
        return "pretend ranks"

    async def wait_failed(self):
        await self._killed.wait()
        return "rank 0 died"

    async def stop(self):
        await asyncio.sleep(self._world.network.latency_s())

    def kill(self):
        self._killed.set()
        if self._leader is not None:
            self._leader.kill()

    def fence(self):
        self.kill()
        if self in self._world.ranks:
            self._world.ranks.remove(self)


class Link:
    """A `GroupLink` over the simulated network."""

    def __init__(self, world, info, metadata, pacer, router):
        self.incarnation = int(dict(metadata)[codec.INCARNATION_KEY])
        self._network, self._info, self._router = world.network, info, router
        self._stream = stream = Stream(world.network, self, world.leaders[info.address])
        stream.down.send(stream.leader.connect, stream)
        self.task = asyncio.get_running_loop().create_future()
        self.task.add_done_callback(lambda _: stream.down.send(stream.leader.disconnect, stream))

    def submit(self, submissions):
        self._order(codec.Orders(submissions=submissions))

    def abort(self, sequence_ids):
        self._order(codec.Orders(aborts=sequence_ids))

    def on_data(self, stream, data):
        if not self.task.done():
            info, now = self._info, self._network.now
            self._router.on_report(info.slot, info.epoch, *codec.decode_report(data), now)

    def on_break(self, stream):
        if not self.task.done():
            info = self._info
            self._router.on_failure(info.slot, info.epoch, "its stream broke", self._network.now)

    def _order(self, orders):
        stream = self._stream
        stream.down.send(stream.leader.receive, stream, codec.encode_orders(orders))


class RouterProcess:
    """The router actor without its doors. An edition itself stands in for its request layer."""

    def __init__(self, world, incarnation):
        self.alive, self.started_at = True, world.network.now
        self.tasks = set()  # that die with it
        self.tokens = TokenSide("secret", incarnation, self._report_failed)
        self.directory = Directory()
        self._world = world
        self._examiner = Examiner(self.tokens)

    async def start(self):
        self._world.router = self
        return RouterAddress(1, 1, 2)

    async def add_edition(self, number, config, bundle):
        self.directory.add(number, self.tokens.add(number, config, bundle))

    async def remove_edition(self, number):
        await self.tokens.remove(number, "it was removed")
        self.directory.remove(number)

    async def set_roster(self, roster):
        self.tokens.set_roster(roster)
        self.directory.set_lineup(roster.lineup)

    async def set_exam(self, old, new):
        return await self._examiner.set_exam(old, new)

    async def examine(self, number, group, exam):
        return await self._examiner.examine(number, group, exam or Exam())

    async def view(self):
        return ClusterView(self.tokens.views(), self.directory.view())

    def kill(self):
        if self.alive:
            self.alive = False
            for task in self.tasks:
                task.cancel()
            self._world.spawn(self.tokens.close())

    def _report_failed(self, *report):
        if self.alive:
            self._world.network.call(self._world.models.report_failed, *report)


class Handle:
    """Ray's: calls take time and may overtake each other, and those of a dead actor fail."""

    def __init__(self, world, process):
        self.process, self._network = process, world.network

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *args: self._remote(name, args))

    def _remote(self, name, args):
        """A caller that cancels the answer does not stop the actor."""
        answer = asyncio.get_running_loop().create_future()
        self._network.after(self._network.latency_s(), self._begin, answer, name, args)
        return answer

    def _begin(self, answer, name, args):
        if not self.process.alive:
            return self._answer(answer, None)
        work = asyncio.create_task(getattr(self.process, name)(*args))
        self.process.tasks.add(work)
        work.add_done_callback(partial(self._end, answer))

    def _end(self, answer, work):
        self.process.tasks.discard(work)
        self._network.after(self._network.latency_s(), self._answer, answer, work)

    def _answer(self, answer, work):
        error = None if work is None or work.cancelled() else work.exception()
        if not self.process.alive or work.cancelled():
            error = ConnectionError("the actor died")
        if answer.cancelled():
            return
        if error is None:
            answer.set_result(work.result())
        else:
            answer.set_exception(error)
            answer.exception()  # As with Ray, nobody has to ask how a call ended.


class World:
    """One cluster. Use it inside `standing_in`."""

    def __init__(self, network, devices):
        self.network, self.devices = network, Devices(network, devices)
        self.ranks, self.leaders = [], {}
        self.router = None  # the last to have opened its doors
        self.tasks = set()  # an error in any of these fails the seed

    def spawn(self, work):
        self.tasks.add(task := asyncio.ensure_future(work))
        return task

    async def start(self, checkpoints):
        """Serve these, by name."""
        configs = [checkpoint.config(name) for name, checkpoint in checkpoints.items()]
        site = Site(configs[0], None, "secret", None, True, "")
        self.service = RouterService(site)
        recipes = SimpleNamespace(shared={}, own=[{}] * len(configs))
        self.models = registry.Models(configs, recipes, site, self.service)
        for index, checkpoint in enumerate(checkpoints.values()):
            self.models.set_bundle(index, checkpoint.bundle())
        await asyncio.gather(self.models.start(), self.service.start())
        self.spawn(self.service.keep())
        self.spawn(self.models.keep())
        while not all(each.fleet.census().serving for each in self.models.editions):
            await asyncio.sleep(0.1)
            await self.service.refresh()

    async def deploy(self, name, checkpoint):
        options = {"model": name, "served_model_name": name, "checkpoint": checkpoint}
        return await self.models.deploy(options, reset=True, guarded=False)

    @contextlib.contextmanager
    def standing_in(self):
        """For Ray, the ranks, the streams and the reading of checkpoints."""

        async def resolve(models, name, recipes, before, asked, guarded):
            await asyncio.sleep(self.network.rng.uniform(0, 0.3))
            return {}, asked["checkpoint"].config(name), asked["checkpoint"].bundle()

        def spawn(cls, name, supervisor, arguments, **_):
            return Handle(self, RouterProcess(self, incarnation=arguments[2]))

        stand_ins = [
            (registry.Models, "_resolve", resolve),
            (edition, "ray", SimpleNamespace(put=lambda bundle: bundle)),
            (edition, "RankDemand", SimpleNamespace(of=lambda *_: self.devices)),
            (placer, "ray", SimpleNamespace(util=self.devices)),
            (placer, "placement_group_table", self.devices.table),
            (fleet, "Ranks", lambda *args: Ranks(self, *args)),
            (backend, "GroupLink", lambda *args: Link(self, *args)),
            (examiner, "describe", lambda _: SimpleNamespace(pooling=None)),
            (service, "spawn", spawn),
            (service, "this_node", lambda: SimpleNamespace(node_id="node")),
            (service, "processes", SimpleNamespace(find=id, kill=id)),
            (service, "ray", SimpleNamespace(kill=lambda handle: handle.process.kill())),
        ]
        with contextlib.ExitStack() as stack:
            for stand_in in stand_ins:
                stack.enter_context(mock.patch.object(*stand_in))
            yield
