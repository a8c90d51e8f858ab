"""What `LLM` and `AsyncLLMEngine` run on: a request service, embedded or on a cluster."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from lockstep.cluster.requests.seeds import arrival_seed
from lockstep.options.args import EngineArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.config import ClusterConfig, DoorConfig
from lockstep.protos.errors import (
    InvalidRequestError,
    LockstepError,
    QueueFullError,
    UnavailableError,
)
from lockstep.protos.media.parts import has_pictures
from lockstep.protos.text.pooling import PoolingReply, PoolingRequest
from lockstep.protos.text.requests import Request, RequestService, RequestStream
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.training import Command, GetTrainingState, TrainingState
from lockstep.runtime.logs import show_logs
from lockstep.runtime.loop_thread import LoopThread

if TYPE_CHECKING:
    from lockstep.cluster.embedded import EmbeddedBackend
    from lockstep.cluster.stats.ledger import Ledger
    from lockstep.protos.model import ModelBundle

logger = logging.getLogger(__name__)

R = TypeVar("R")
T = TypeVar("T")

_RETRY_S = 0.1
_HOLD_S = 0.05
_REPORT_INTERVAL_S = 0.5
_MIN_WINDOW = 1024
_PICTURE_STARTS = 16  # Any more would only wait with their files in memory, or be sent again.
_IMPORTED_IN = os.getpid()


def is_embedded(args: EngineArgs) -> bool:
    """Whether the model runs on a thread of this process, and not on a cluster."""
    groups = args.replicas + args.prefill_replicas
    ranks = args.tensor_parallel_size * args.pipeline_parallel_size * groups
    # It is the router that audits, and only a supervisor can rebuild a group.
    return ranks == 1 and args.address is None and not args.audit_fraction


def import_engine(_: "ModelBundle") -> None:
    """Import torch and the rest, which takes the seconds in which a model's weights are hashed."""
    importlib.import_module("lockstep.cluster.embedded")


@dataclasses.dataclass(frozen=True)
class Seeds:
    """One call's arrival numbers. They follow its prompts, not the order that they reach a door."""

    engine_seed: int | None
    first: int

    def apply(self, params: SamplingParams, index: int) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            message = f"sampling_params must be SamplingParams, got {type(params).__name__}"
            raise InvalidRequestError(message, "sampling_params")
        if self.engine_seed is None or params.seed is not None:
            return params
        return dataclasses.replace(params, seed=arrival_seed(self.engine_seed, self.first + index))


class Runtime(LoopThread):
    """Starts the model, and serves it on the loop. `service` may only be used there."""

    service: RequestService
    check_health: Callable[[], object]  # raises once the engine has stopped
    _train: Callable[[Command], Awaitable[TrainingState]]

    def __init__(self, args: EngineArgs, *, streams: bool = True) -> None:
        show_logs()
        self._hold_s = 0.0 if streams else _HOLD_S
        config = cluster_config(args)
        requests = dataclasses.replace(config.requests, trusted_clients=True)
        self._config = config = dataclasses.replace(config, requests=requests)
        self._starting: dict[str, bool] = {}  # True marks a request aborted while it starts.
        self._picture_starts = asyncio.Semaphore(_PICTURE_STARTS)
        self._is_open: asyncio.Event | None = None  # a cluster's doors hold requests themselves
        self._asleep = False
        self._arrivals = 0
        self._arrivals_lock = threading.Lock()
        self._resources = contextlib.AsyncExitStack()
        # Requests that one call keeps in flight: enough that no group ever runs short.
        self.window = max(_MIN_WINDOW, 2 * args.replicas * args.max_num_seqs)
        super().__init__(on_stop=self._resources.aclose)
        try:
            if not is_embedded(args):
                self._start_cluster(config)
            elif os.getpid() == _IMPORTED_IN and multiprocessing.parent_process() is None:
                self._start_embedded(config)
            else:
                # The thread that forked would wait for ever for OpenMP's workers, which stayed in
                # the parent. A new thread gets workers of its own.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(self._start_embedded, config).result()
            self.model_info = self.run(self.service.model_info())
        except BaseException:
            self.close()
            raise

    def take_seeds(self, count: int) -> Seeds:
        with self._arrivals_lock:
            self._arrivals += count
            return Seeds(self._config.requests.seed, self._arrivals - count)

    async def start_when_there_is_room(self, request: Request) -> RequestStream:
        request_id = request.request_id
        self._starting.setdefault(request_id, False)
        try:
            has_files = has_pictures(request.prompt)
            async with self._picture_starts if has_files else contextlib.nullcontext():
                stream = await self._when_there_is_room(lambda r: self.service.start(r), request)
        finally:
            aborted = self._starting.pop(request_id, False)
        if aborted:
            try:
                await self.service.abort(request_id)
            except BaseException:
                stream.close()
                raise
        return stream

    async def pool_when_there_is_room(self, request: PoolingRequest) -> PoolingReply:
        return await self._when_there_is_room(self.service.pool, request)

    async def abort(self, request_id: str) -> None:
        """Abort a request, even one that waits for room or is still on its way to the cluster."""
        if request_id in self._starting:
            self._starting[request_id] = True
        await self.service.abort(request_id)

    async def train(self, command: Command) -> TrainingState:
        """Carry out a trainer's command."""

        async def carry_out() -> TrainingState:
            try:
                state = await self._train(command)
            except LockstepError:
                self._asleep = (await self._train(GetTrainingState())).asleep
                raise
            self._asleep = state.asleep
            return state

        return await asyncio.shield(carry_out())  # it goes on after Ctrl-C, and so must be noted

    async def wait_until_open(self) -> None:
        """Wait out a pause or an update. With no `await` between, a request may then start."""
        while not self._asleep and self._is_open and not self._is_open.is_set():
            await asyncio.sleep(_HOLD_S)
        if self._asleep:
            raise UnavailableError("the model is asleep: call wake_up() first")

    async def _when_there_is_room(self, send: Callable[[R], Awaitable[T]], request: R) -> T:
        while True:
            await self.wait_until_open()
            try:
                return await send(request)
            except QueueFullError:
                await asyncio.sleep(_RETRY_S)

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        model = self._config.model
        return AutoTokenizer.from_pretrained(
            model.tokenizer or model.model,
            revision=model.tokenizer_revision or (None if model.tokenizer else model.revision),
            cache_dir=model.download_dir,
            trust_remote_code=model.trust_remote_code,
        )

    def close(self) -> None:
        """Fail the calls in flight, and free everything."""
        self.stop()
        gc.collect()  # the weights may sit in a cycle, and the next model needs their memory

    def _start_embedded(self, config: ClusterConfig) -> None:
        from lockstep.cluster.stats.ledger import Ledger
        from lockstep.workers.loading.resolve import resolve_bundle
        from lockstep.workers.loading.version import check_unchanged

        loaded: list[EmbeddedBackend] = []

        def load(unhashed: "ModelBundle") -> None:
            from lockstep.cluster.embedded import EmbeddedBackend

            loaded.append(EmbeddedBackend(unhashed, config.group, self._hold_s))
            self._resources.callback(loaded[0].close)

        bundle = resolve_bundle(config.model, config.group.speculative, meanwhile=load)
        check_unchanged(bundle)
        from lockstep.cluster.training.embedded import EmbeddedHost
        from lockstep.cluster.training.trainee import Trainee

        backend, ledger = loaded[0], Ledger(0)
        self.check_health = backend.check_health

        async def open_layer() -> None:
            host = EmbeddedHost(bundle, config, backend, ledger)
            self.service, self._is_open = host.layer, host.is_open
            self._resources.callback(host.layer.close)
            trainee = Trainee(host, config)
            self._train = trainee.carry_out
            self._resources.callback(trainee.close)
            self._books = asyncio.create_task(_keep_books(ledger, backend, config))

        self.run(open_layer())

    def _start_cluster(self, config: ClusterConfig) -> None:
        from lockstep.cluster.doors.rpc.client_loop import GRPC_LOOP
        from lockstep.cluster.doors.rpc.remote import OwnClusterClient
        from lockstep.cluster.launch.launcher import launch

        GRPC_LOOP.check_usable()  # before the long start
        # The cluster is ours alone, so its doors take a key that nobody else has.
        key = secrets.token_urlsafe()
        doors = DoorConfig(port=0, grpc_port=0, api_key=key, enable_training_routes=True)
        deployment = dataclasses.replace(config.deployment, name=f"llm-{secrets.token_hex(4)}")
        cluster = launch(dataclasses.replace(config, doors=doors, deployment=deployment))
        self._resources.callback(cluster.stop, drain_s=0)
        self.check_health = cluster.status
        self.service = client = OwnClusterClient(cluster.grpc_address, doors.api_key)
        self._train = client.train
        self._resources.push_async_callback(client.close)
        # Nothing restarts this cluster, so its end is no outage for a caller to wait out.
        cluster.failure.add_done_callback(lambda failure: self.stop(str(failure.result())))


async def _keep_books(ledger: "Ledger", backend: "EmbeddedBackend", config: ClusterConfig) -> None:
    """With no stats actor, empty the ledger here, and log the throughput line if asked to."""
    from lockstep.cluster.stats.throughput import ThroughputLog
    from lockstep.protos.stats import Gauges

    log = ThroughputLog()
    while True:
        load = backend.load
        gauges = Gauges(
            running=load.running,
            waiting=load.waiting,
            preempted=load.preempted,
            used_pages=load.used_pages,
            num_pages=backend.capacity.num_pages,
            on_gpu=config.group.device.device == "cuda",
        )
        report = ledger.report(gauges, time.monotonic())
        ledger.acknowledge(report)
        if not config.stats.disable_log_stats and (line := log.add(report)):
            logger.info(line)
        await asyncio.sleep(_REPORT_INTERVAL_S)
