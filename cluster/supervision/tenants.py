"""Follows the tenants file. The launcher does this, or the supervisor of a detached cluster."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any

from lockstep.cluster.views import ClusterView
from lockstep.protos.errors import ConfigError, LockstepError
from lockstep.protos.tenants import TenantSource, TenantTable

logger = logging.getLogger(__name__)

POLL_S = 0.5


class TenantWatch:
    """`apply` puts a table in force, and returns once every door has it."""

    def __init__(
        self, source: TenantSource, in_force: TenantTable, apply: Callable[[TenantTable], object]
    ) -> None:
        self._source = source
        self._in_force: TenantTable | None = in_force
        self._apply = apply
        self._lock = threading.Lock()
        # Neither is a stamp yet, so a change during the cluster's start is seen too.
        self._seen: Hashable = object()
        self._read: Hashable = object()

    def follow(self, ended: threading.Event) -> None:
        """Poll on a thread of its own, until `ended` is set."""

        def run() -> None:
            while not ended.wait(POLL_S):
                self.poll()

        threading.Thread(target=run, name="lockstep-tenants", daemon=True).start()

    def poll(self) -> None:
        """Read a changed file once it has kept still for one poll, so never one half written."""
        before, self._seen = self._seen, self._source.stamp()
        if self._seen != before or self._seen == self._read:
            return
        try:
            self.reload()
        except LockstepError as error:
            logger.error("The tenants stay as they were: %s", error)
            if not isinstance(error, ConfigError):
                return  # The file is sound, so the next poll tries again.
        self._read = before

    def reload(self) -> None:
        """Read the file now. If it is broken, raise `ConfigError` and leave the old in force."""
        with self._lock:
            table = self._source.read()
            if table != self._in_force:
                self._in_force = None  # if this fails, some doors may have either
                self._apply(table)
                self._in_force = table
                logger.info("The tenants file has changed: %d tenants", len(table.tenants))


def tenant_rows(table: TenantTable, view: ClusterView | None) -> list[dict[str, Any]]:
    """For `/status`."""
    in_flight = view.in_flight if view else {}
    return [
        dataclasses.asdict(tenant)
        | {
            "models": None if tenant.models is None else list(tenant.models),
            "in_flight": in_flight.get(tenant.name, 0),
        }
        for tenant in table.tenants
    ]
