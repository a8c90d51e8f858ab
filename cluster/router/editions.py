"""The token side of the router's process: a router for each edition, and each model's ledger."""

import asyncio
from collections import deque
from dataclasses import dataclass, replace

from lockstep.cluster.router.backend import FailureSink, RouterBackend
from lockstep.cluster.router.decisions.register import Register
from lockstep.cluster.router.gate import Gate
from lockstep.cluster.router.pacing import Pacer
from lockstep.cluster.router.text import Footing
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import Roster, RouterView
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import LockstepError
from lockstep.protos.model import ModelBundle
from lockstep.protos.stats import EditionGauge, Gauges

# The ledgers of the last few editions to go are still reported, so that their last counts arrive.
_LEAVING_LEDGERS = 8
_VERSION_CHARS = 12


@dataclass
class RoutedEdition:
    """All that an edition's request layer stands on."""

    config: ClusterConfig
    bundle: ModelBundle
    backend: RouterBackend
    ledger: Ledger
    gate: Gate
    fingerprint: str = ""


class TokenSide:
    """Editions share nothing but the event loop, so each has its own queue and its own failures."""

    def __init__(self, secret: str, incarnation: int, on_fenced: FailureSink) -> None:
        self.editions: dict[int, RoutedEdition] = {}
        self.register = Register()
        self._secret = secret
        self._incarnation = incarnation
        self._on_fenced = on_fenced
        self._pacer = Pacer()  # one for all, so that a busy model lets in the others' requests
        self._ledgers: dict[str, Ledger] = {}  # never dropped: a name may be deployed again
        self._left: deque[str] = deque(maxlen=_LEAVING_LEDGERS)
        self._serial = -1

    def ledger_of(self, model: str) -> Ledger:
        """The one that all of a model's editions write in."""
        if model not in self._ledgers:
            self._ledgers[model] = Ledger(self._incarnation)
        return self._ledgers[model]

    def add(self, number: int, config: ClusterConfig, bundle: ModelBundle) -> RoutedEdition:
        ledger = self.ledger_of(config.model_name)
        backend = self._new_backend(config, bundle, ledger, self._on_fenced)
        gate = Gate(backend, ledger, self.register)
        self.editions[number] = edition = RoutedEdition(config, bundle, backend, ledger, gate)
        return edition

    def footing(self, number: int, model: str) -> Footing:
        """For a request layer in this process."""
        edition = self.editions[number]
        return Footing(edition.backend, edition.ledger, edition.gate, lambda: edition.fingerprint)

    def count_refusal(self, model: str, error: LockstepError) -> None:
        self.ledger_of(model).count_refusal(error)

    def trial_backend(self, number: int, on_fenced: FailureSink) -> RouterBackend:
        """A router like that edition's, which no client reaches and which counts nothing."""
        edition = self.editions[number]
        return self._new_backend(edition.config, edition.bundle, Ledger(0), on_fenced)

    async def remove(self, number: int, reason: str) -> None:
        """What still runs on it fails for this reason."""
        if (edition := self.editions.pop(number, None)) is not None:
            self._left.append(edition.config.model_name)
            await edition.backend.close(reason)

    def set_roster(self, roster: Roster) -> None:
        """Give each edition its groups, unless a later roster came first."""
        if roster.lineup.serial < self._serial:
            return
        self._serial = roster.lineup.serial
        for number, told in roster.editions.items():
            if (edition := self.editions.get(number)) is not None:
                edition.fingerprint = told.fingerprint
                edition.backend.set_groups(self._serial, told.groups, told.patient)

    def views(self) -> dict[int, RouterView]:
        return {number: edition.backend.view() for number, edition in self.editions.items()}

    def gauges(self) -> dict[str, Gauges]:
        """For each model that has counts to report."""
        models = dict.fromkeys(self._left, Gauges())
        for number, edition in self.editions.items():
            config, version = edition.config, edition.bundle.version[:_VERSION_CHARS]
            gauges = gauges_of(edition.backend.view(), config.group.device.device == "cuda")
            own = EditionGauge(number, version, edition.fingerprint, gauges.serving_groups)
            gauges = replace(gauges, editions=(own,))
            models[config.model_name] = models.get(config.model_name, Gauges()) + gauges
        return models

    def shut(self) -> None:
        """Refuse new requests."""
        for edition in self.editions.values():
            edition.gate.shut = True

    async def close(self) -> None:
        editions = self.editions.values()
        await asyncio.gather(*(each.backend.close("the server is stopping") for each in editions))

    def _new_backend(
        self, config: ClusterConfig, bundle: ModelBundle, ledger: Ledger, on_fenced: FailureSink
    ) -> RouterBackend:
        return RouterBackend(
            config.router,
            config.group,
            max_model_len=bundle.model.max_model_len,
            secret=self._secret,
            incarnation=self._incarnation,
            ledger=ledger,
            on_fenced=on_fenced,
            pacer=self._pacer,
        )


def gauges_of(view: RouterView, on_gpu: bool) -> Gauges:
    """The cluster's gauges. Every unfinished sequence is running, preempted or waiting."""
    groups = [group for group in view.groups if group.serving]
    running = sum(group.running for group in groups)
    preempted = sum(min(group.load.preempted, group.waiting) for group in groups)
    return Gauges(
        running=running,
        waiting=view.sequences - running - preempted,
        preempted=preempted,
        used_pages=sum(group.load.used_pages for group in groups),
        num_pages=sum(group.capacity.num_pages for group in groups),
        on_gpu=on_gpu,
        serving_groups=len(groups),
        queued_requests=view.queued_requests,
        queued_tokens=view.queued_tokens,
    )
