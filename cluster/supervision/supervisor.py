"""The supervisor actor. It owns every other actor and placement group, and carries no token."""

import asyncio
import dataclasses
import logging
import os
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import ray

from lockstep.cluster.supervision.actors import (
    all_of,
    cause_of,
    first_of,
    relay_logs,
    supervisor_name,
)
from lockstep.cluster.supervision.events import EventLog
from lockstep.cluster.supervision.hub import HubSettings
from lockstep.cluster.supervision.messages import Ended, Event, LogLine, Ready
from lockstep.cluster.supervision.models.registry import Models
from lockstep.cluster.supervision.processes import raise_file_limit
from lockstep.cluster.supervision.recipes import Options, Recipes
from lockstep.cluster.supervision.services.doors import door_services
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.services.stats import StatsService
from lockstep.cluster.supervision.site import Site
from lockstep.cluster.supervision.tenants import TenantWatch, tenant_rows
from lockstep.cluster.supervision.training.trainees import Trainees
from lockstep.cluster.views import AuditView
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import UnavailableError
from lockstep.protos.model import ModelBundle
from lockstep.protos.tenants import TenantTable
from lockstep.protos.training import Command, TrainingState

logger = logging.getLogger(__name__)

_LAST_WORD_S = 1.0  # for whoever follows a detached cluster to hear that it has ended


class Supervisor:
    """Starts as soon as it is made. Ranks import torch while the launcher resolves the models."""

    def __init__(
        self,
        configs: Sequence[ClusterConfig],
        recipes: Recipes | None,
        shared_ray: bool,
        hub: HubSettings,
    ) -> None:
        raise_file_limit()
        # Ray runs an async actor's constructor on its event loop.
        loop = asyncio.get_running_loop()
        self._config = config = configs[0]  # for what all models share
        self._events = EventLog()
        relay_logs(lambda line: loop.call_soon_threadsafe(self._events.add, line))
        myself = ray.get_runtime_context().current_actor
        label = ", ".join(each.model_name for each in configs)
        self._site = Site(config, myself, secrets.token_hex(32), hub, shared_ray, label)
        self._router = RouterService(self._site)
        self._stats = StatsService(self._site, self._router)
        self._doors = door_services(self._site, self._router)
        self._models = Models(configs, recipes, self._site, self._router)
        self._trainees = Trainees(self._models, self._router)
        self._ready: Ready | None = None
        self._stopping = asyncio.Event()
        self._drain_s = config.deployment.shutdown_timeout_s
        self._task = loop.create_task(self._run())

    def __repr__(self) -> str:
        return f"{supervisor_name(self._config.deployment.name)} ({self._site.label})"

    # For the launcher, and for the router's doors.

    async def set_bundle(self, index: int, bundle: ModelBundle) -> None:
        self._models.set_bundle(index, bundle)

    async def events(self, seen: int) -> tuple[int, list[Event]]:
        return await self._events.after(seen)

    async def greet(self) -> tuple[int, Ready | None]:
        """For a driver that attaches: how many events to skip, and the addresses if it serves."""
        return self._events.count - self._task.done(), self._ready

    async def status(self) -> dict[str, Any]:
        await self._router.refresh()
        ready, models, editions = self._ready, self._models.status(), self._models.editions
        tenants = self._router.doors.tenants
        audits = [view.audits for each in editions if (view := each.view) and view.audits]
        return {
            "name": self._config.deployment.name,
            "http_url": ready.http_url if ready else None,
            "grpc_address": ready.grpc_address if ready else None,
            "replicas": sum(model["replicas"] for model in models),
            "shutdown_timeout_s": self._config.deployment.shutdown_timeout_s,
            "supervisor": {"pid": os.getpid()},
            "router": {"pid": self._router.pid, "queued": sum(each["queued"] for each in models)},
            "stats": {"pid": self._stats.pid},
            **({"doors": [door.status() for door in self._doors]} if self._doors else {}),
            **({"tenants": tenant_rows(tenants, self._router.view)} if tenants else {}),
            "models": models,
            "groups": [group for edition in editions for group in edition.status()],
            **({"audits": dataclasses.asdict(_together(audits))} if audits else {}),
        }

    async def scale(self, replicas: int, model: str | None = None) -> None:
        self._check_serving("be scaled")
        self._models.find(model).scale(replicas)

    async def deploy(
        self, options: Options, reset: bool = False, by_door: bool = False
    ) -> dict[str, Any]:
        """Return once the model serves. A door has checked a key, which may be everyone's."""
        self._check_serving("deploy")
        guarded = by_door and self._config.doors.admin_key is None
        status = await self._models.deploy(options, reset, guarded)
        self._trainees.close_unused()
        return status

    async def undeploy(self, model: str) -> None:
        self._check_serving("undeploy")
        await self._models.undeploy(model)
        self._trainees.close_unused()

    async def train(self, command: Command, model: str | None = None) -> TrainingState:
        self._check_serving("take a trainer's command")
        return await self._trainees.carry_out(command, model)

    async def set_tenants(self, table: TenantTable) -> None:
        await self._router.set_tenants(table)

    async def shutdown(self, drain_s: float | None = None) -> None:
        """Begin to stop, and return at once."""
        if not self._stopping.is_set():
            if drain_s is not None:
                self._drain_s = drain_s
            self._stopping.set()

    # For the other actors.

    async def relay(self, line: LogLine) -> None:
        self._events.add(line)

    async def report_failed(self, slot: int, epoch: int, reason: str) -> None:
        self._models.report_failed(slot, epoch, reason)

    async def save_checkpoint(self, incarnation: int, checkpoint: object) -> bool:
        return self._stats.save_checkpoint(incarnation, checkpoint)

    async def _run(self) -> None:
        ended = Ended()
        try:
            await first_of(self._serve(), self._stopping.wait())
        except Exception as error:
            ended, self._drain_s = Ended(cause_of(error, "The supervisor")), 0.0
        self._stopping.set()
        try:
            await self._stop()
        finally:
            await asyncio.sleep(0)  # the last log lines come first
            self._events.add(ended)
            if self._config.deployment.detach:
                loop = asyncio.get_running_loop()
                loop.call_later(_LAST_WORD_S, ray.kill, self._site.supervisor)

    async def _serve(self) -> None:
        services = (self._router, self._stats, *self._doors)
        await all_of(self._models.start(), *(service.start() for service in services))
        await self._router.wait_serving()
        self._ready = self._addresses()
        self._events.add(self._ready)
        logger.debug("Serving at %s and %s", self._ready.http_url, self._ready.grpc_address)
        if self._config.deployment.detach:  # otherwise the launcher stays, and does this
            self._follow_tenants()
        await first_of(*(service.keep() for service in services), self._models.keep())

    def _follow_tenants(self) -> None:
        doors, loop = self._config.doors, asyncio.get_running_loop()
        if doors.tenant_source is None or doors.tenants is None:
            return

        def apply(table: TenantTable) -> None:
            asyncio.run_coroutine_threadsafe(self.set_tenants(table), loop).result()

        TenantWatch(doors.tenant_source, doors.tenants, apply).follow(threading.Event())

    def _check_serving(self, what: str) -> None:
        if self._ready is None or self._stopping.is_set():
            raise UnavailableError(f"The cluster cannot {what} while it starts or stops")

    async def _stop(self) -> None:
        """Groups are still watched and rebuilt while the router drains."""
        logger.debug("Stopping")
        self._models.abandon_changes()
        if self._ready is not None:
            await self._router.drain(self._drain_s)
            await self._stats.stop()
        for service in (*self._doors, self._router, self._stats):
            service.kill()
        self._trainees.close_unused(stopping=True)
        await self._models.stop()

    def _addresses(self) -> Ready:
        doors = self._router.doors
        host = doors.host
        if host in ("", "0.0.0.0", "::"):
            host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        host = f"[{host}]" if ":" in host else host
        scheme = "https" if doors.ssl_certfile else "http"
        return Ready(f"{scheme}://{host}:{doors.port}", f"{host}:{doors.grpc_port}")


def _together(audits: Sequence[AuditView]) -> AuditView:
    return AuditView(
        sum(each.pending for each in audits),
        sum(each.open_cases for each in audits),
        tuple(verdict for each in audits for verdict in each.verdicts),
    )
