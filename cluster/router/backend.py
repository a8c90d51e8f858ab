"""The router as a `TokenBackend`: its decisions, joined to real streams and a real clock."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from time import monotonic

from lockstep.cluster.router.decisions.core import TICK_S, Router, heartbeat_s
from lockstep.cluster.router.decisions.exams import RecentRequests
from lockstep.cluster.router.link import GroupLink
from lockstep.cluster.router.pacing import Pacer
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import AdaptersInUse, GroupInfo, RouterView
from lockstep.protos.config import GroupConfig, RouterConfig
from lockstep.protos.group_wire import codec
from lockstep.protos.tenants import Tenant
from lockstep.protos.tokens.sequences import Submission, UpdateSink

logger = logging.getLogger(__name__)

FailureSink = Callable[[int, int, str], None]  # slot, epoch, reason


class RouterBackend:
    """Made and used on one running event loop."""

    def __init__(
        self,
        config: RouterConfig,
        group_config: GroupConfig,
        *,
        max_model_len: int,
        secret: str,
        incarnation: int,
        ledger: Ledger,
        on_fenced: FailureSink,
        pacer: Pacer,
    ) -> None:
        metadata = (
            (codec.SECRET_KEY, secret),
            (codec.INCARNATION_KEY, str(incarnation)),
            (codec.HEARTBEAT_KEY, str(heartbeat_s(config))),
        )
        self.recent = RecentRequests()
        self._streams = _Streams(metadata, on_fenced, pacer)
        self._router = Router(config, group_config, incarnation, self._streams, ledger)
        self._streams.router = self._router
        self._max_sequence_tokens = max_model_len
        self._ticker = asyncio.create_task(self._tick())

    @property
    def max_sequence_tokens(self) -> int:
        return self._max_sequence_tokens

    @property
    def serving(self) -> bool:
        """Whether any group's stream is up."""
        return self._router.serving

    def submit(
        self, submissions: Sequence[Submission], sink: UpdateSink, *, admitted: bool = False
    ) -> None:
        self._router.submit(submissions, sink, admitted, monotonic())
        if not admitted:
            self.recent.note(submissions[0])

    def abort(self, sequence_ids: Sequence[int]) -> None:
        self._router.abort(sequence_ids, monotonic())

    def expect_request(self, tenant: Tenant) -> None:
        """A request has arrived. Raise `QueueFullError` if `submit` would, whatever it asks."""
        self._streams.pacer.note_arrival()
        self._router.check_queue(tenant)

    def set_groups(self, version: int, groups: Sequence[GroupInfo], patient: bool = False) -> None:
        """Open and close streams to match the supervisor's list."""
        self._router.patient = patient
        self._router.set_groups(version, groups, monotonic())
        # What is admitted must fit wherever it fails over to.
        limits = [group.capacity.max_sequence_tokens for group in self.view().groups]
        self._max_sequence_tokens = min(limits, default=self._max_sequence_tokens)

    def view(self) -> RouterView:
        """A snapshot of the gauges."""
        return self._router.view()

    def adapters(self) -> AdaptersInUse:
        """The adapters of unfinished requests."""
        return self._router.adapters()

    async def close(self, reason: str) -> None:
        """Fail what still runs, and end the streams."""
        self._ticker.cancel()
        self._router.close(reason)
        await asyncio.gather(self._ticker, *self._streams.tasks, return_exceptions=True)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            try:
                self._router.tick(monotonic())
            except Exception:  # or no time-out would ever fire again, and nothing would say so
                logger.exception("The router could not act on its time-outs")


class _Streams:
    """The router's `Links`, over gRPC."""

    router: Router  # it hears the reports, and is set once it has been made with these links

    def __init__(
        self, metadata: Sequence[tuple[str, str]], on_fenced: FailureSink, pacer: Pacer
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self.pacer = pacer
        self._metadata = metadata
        self._on_fenced = on_fenced
        self._links: dict[int, GroupLink] = {}

    def open(self, info: GroupInfo) -> None:
        self._links[info.slot] = link = GroupLink(info, self._metadata, self.pacer, self.router)
        self.tasks.add(link.task)
        link.task.add_done_callback(self.tasks.discard)

    def close(self, slot: int) -> None:
        self._links.pop(slot).task.cancel()

    def report_failed(self, slot: int, epoch: int, reason: str) -> None:
        self._on_fenced(slot, epoch, reason)

    def submit(self, slot: int, submissions: Sequence[Submission]) -> None:
        self._links[slot].submit(submissions)

    def abort(self, slot: int, sequence_ids: Sequence[int]) -> None:
        self._links[slot].abort(sequence_ids)
