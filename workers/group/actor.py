"""The rank actor: one process of a group.

Its methods block, and Ray runs them on several threads, so a ping is answered while it loads.
"""

import contextlib
import importlib
import logging
import os
import queue
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import ray

from lockstep.kernels.arithmetic import ARITHMETIC_VERSION
from lockstep.protos.config import GroupConfig, RequestConfig
from lockstep.protos.model import Adapter, ModelBundle, ResolvedModel
from lockstep.protos.tokens.sequences import GroupCapacity
from lockstep.workers.group.activity import Activity, read_activity
from lockstep.workers.group.errors import Shortcut
from lockstep.workers.group.links import Invitation, LinkKind
from lockstep.workers.group.member import Member
from lockstep.workers.group.ring import Address
from lockstep.workers.loading.updates.copies import HostCopies
from lockstep.workers.loading.version import fingerprint_of, proving_version
from lockstep.workers.rank.numa import bind_to_numa

if TYPE_CHECKING:
    from lockstep.kernels.interface import Exchange
    from lockstep.workers.engine.engine import Engine
    from lockstep.workers.engine.thread import EngineThread
    from lockstep.workers.group.stream import GroupServer
    from lockstep.workers.rank.host import HostShare
    from lockstep.workers.rank.peers import Stage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankPlace:
    """Where Ray put a rank."""

    pid: int
    node_id: str
    host: str
    gpu_id: str | None


@dataclass(frozen=True)
class RankPlan:
    """What a rank is told once its whole group is placed."""

    config: GroupConfig
    invitation: Invitation | None  # of its stage; None in a stage of one rank
    ranks_on_host: int  # of every group
    first_on_host: bool  # of its group's ranks there
    visible_gpus: tuple[str, ...]  # its group's, on its host
    without: frozenset[Shortcut]
    secret: str = field(repr=False)
    next_stage: Address | None = field(default=None, repr=False)  # for a stage's first rank
    number_on_host: int = 0  # among `ranks_on_host`
    # The fingerprint covers some of these.
    requests: RequestConfig = field(default_factory=RequestConfig, repr=False)


class RankActor:
    """Rank 0 leads: it runs the engine and serves the router's stream. The others follow it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._place = RankPlace(
            pid=os.getpid(),
            node_id=ray.get_runtime_context().get_node_id(),
            host=ray.util.get_node_ip_address(),  # type: ignore[no-untyped-call]
            gpu_id=next(map(str, ray.get_gpu_ids()), None),
        )
        self._member = Member(rank, self._place.host)
        self._failures: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread: EngineThread | None = None
        self._server: GroupServer | None = None
        self._starting_on: int | None = None  # the thread that imports or loads
        self._fingerprint = ""
        self._follower: threading.Thread | None = None
        self._joined: tuple[RankPlan, Exchange | None, HostShare, Stage]  # from `start` on
        self._copies = HostCopies()

    def place(self) -> RankPlace:
        """Where this rank runs. Also its heartbeat."""
        return self._place

    def activity(self) -> Activity:
        """Its heartbeat while it starts."""
        return read_activity(self._starting_on)

    def prepare(self) -> int:
        """Do the slow imports, which need no model. Give the version of this host's arithmetic."""
        self._starting_on = threading.get_ident()
        importlib.import_module("lockstep.workers.rank.start")
        if self._rank == 0:
            importlib.import_module("lockstep.workers.group.stream")
        return ARITHMETIC_VERSION

    def invite(self, kind: LinkKind, size: int) -> Invitation:
        return self._member.invite(kind, size)

    def open_pipe(self) -> Address:
        return self._member.open_pipe()

    def start(
        self, bundle: ModelBundle, plan: RankPlan, with_tower: bool | None = None
    ) -> tuple[str, GroupCapacity] | None:
        """Join the others and load the model. The leader gives its address and capacity."""
        self._starting_on = threading.get_ident()
        from lockstep.workers.rank.start import HostShare

        config, cpus = plan.config, None
        if config.device.device == "cpu":
            cpus = bind_to_numa(plan.number_on_host, plan.ranks_on_host, config.device.num_threads)
        host = HostShare(plan.ranks_on_host, self._claim_gpu(plan), cpus, self._place.host)
        nccl = None
        if config.device.device == "cuda" and config.ranks > 1:
            from lockstep.workers.group.nccl import Nccl

            without = set(plan.without)
            if config.device.disable_custom_all_reduce:
                without.add("one_shot")
            nccl = Nccl(host.cuda_index, self._place.host, without)
        exchange, stage = self._member.join(config, plan.invitation, plan.next_stage, nccl)
        self._joined = plan, exchange, host, stage
        return self.load(bundle, with_tower)

    def load(
        self, bundle: ModelBundle, with_tower: bool | None
    ) -> tuple[str, GroupCapacity] | None:
        """The second half of `start`. After `unload` it may be called again, on every rank."""
        self._starting_on = threading.get_ident()
        from lockstep.workers.rank.start import start_engine, start_follower

        plan, exchange, host, stage = self._joined
        config = plan.config
        logger.debug("Loading %s", bundle.model.name)
        # No rank's start returns before every rank has loaded, so one proof covers a host.
        proof = proving_version(bundle) if plan.first_on_host else contextlib.nullcontext()
        if self._rank == 0:
            with proof:
                engine = start_engine(bundle, config, exchange, host, stage, with_tower)
            self._note_fingerprint(bundle, plan, host.cuda_index)
            return self._lead(engine, plan.secret)
        with proof:
            follower = start_follower(bundle, config, exchange, host, stage, with_tower)
        self._note_fingerprint(bundle, plan, host.cuda_index)

        def follow() -> None:
            try:
                follower.run()
            except BaseException as error:
                self._fail(error)

        self._follower = threading.Thread(target=follow, name="follower", daemon=True)
        self._follower.start()
        logger.debug("Following rank 0")
        return None

    def unload(self) -> None:
        """Free the model and its pages, and keep the links. Call it on every rank at once."""
        from lockstep.workers.rank.backends import return_memory

        logger.debug("Unloading")
        if self._server is not None:
            self._server.stop()
        if self._thread is not None:
            self._thread.finish()
        if self._follower is not None:
            self._follower.join()  # the leader's engine tells it to stop
        self._server = self._thread = self._follower = None
        return_memory(self._joined[0].config.device)

    def rehearse(self, model: ResolvedModel, adapter: Adapter | None) -> None:
        """Raise `ModelError` if a load would refuse the adapter, or with none the weights."""
        from lockstep.workers.rank.rehearsal import rehearse

        rehearse(model, adapter)

    def reset_prefix_cache(self, folder_too: bool) -> None:
        """On the leader. It takes effect before any later submission starts."""
        if (thread := self._thread) is not None:
            thread.reset_prefix_cache(folder_too)

    def keep_copies(self, folders: Sequence[str]) -> list[str]:
        """See `HostCopies`, for this and the next two."""
        return self._copies.keep(folders)

    def append_to_copy(self, folder: str, name: str, block: bytes) -> None:
        self._copies.append(folder, name, block)

    def complete_copy(self, folder: str) -> None:
        self._copies.complete(folder)

    def fingerprint(self) -> str:
        """Of what this rank has loaded, and of its own code and card."""
        return self._fingerprint

    def wait_failed(self) -> str:
        """Block until this rank's engine fails, and say why. If the process dies, Ray says so."""
        return self._failures.get()

    def stop(self) -> None:
        """Stop the engine and release the link. The supervisor then ends the process."""
        logger.debug("Stopping")
        if self._server is not None:
            self._server.stop()
        if self._thread is not None:
            self._thread.stop()
        self._member.close()
        self._copies.keep(())

    def _note_fingerprint(self, bundle: ModelBundle, plan: RankPlan, cuda_index: int) -> None:
        from lockstep.workers.rank.backends import card_of

        card = card_of(plan.config.device, cuda_index)
        self._fingerprint = fingerprint_of(bundle, plan.config, plan.requests, card)

    def _claim_gpu(self, plan: RankPlan) -> int:
        """Ray hides the other ranks' GPUs, which slows or hangs NCCL. CUDA has not started yet."""
        if self._place.gpu_id is None:
            return 0
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(plan.visible_gpus)
        return plan.visible_gpus.index(self._place.gpu_id)

    def _lead(self, engine: "Engine", secret: str) -> tuple[str, GroupCapacity]:
        from lockstep.workers.engine.thread import EngineThread
        from lockstep.workers.group.stream import GroupServer
        from lockstep.workers.pages.neighbours import Access

        engine.open_pages(self._fingerprint, Access(self._place.host, secret))
        server = self._server = GroupServer(secret, self._place.host)

        def on_failure(error: BaseException) -> None:
            server.on_failure(error)
            self._fail(error)

        self._thread = EngineThread(engine, server.on_report, on_failure)
        address = server.start(self._thread)
        logger.debug("Leading the group from %s", address)
        return address, engine.capacity

    def _fail(self, error: BaseException) -> None:
        logger.debug("Failed", exc_info=error)  # the supervisor logs the cause, and this the rest
        self._failures.put(f"{type(error).__name__}: {error}")
