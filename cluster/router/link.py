"""The router's end of one group's stream."""

import asyncio
import logging
from collections.abc import Sequence
from time import monotonic
from typing import Any

import grpc

from lockstep.cluster.router.decisions.core import Router
from lockstep.cluster.router.pacing import Pacer
from lockstep.cluster.views import GroupInfo
from lockstep.protos.group_wire import codec
from lockstep.protos.group_wire.group_pb2_grpc import LeaderStub
from lockstep.protos.tokens.sequences import Submission

logger = logging.getLogger(__name__)

# A proxy named in the environment is for the outside world, not for the cluster's own addresses.
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]


class GroupLink:
    """Sends orders, which gather while a write is in flight, and hands on reports."""

    def __init__(
        self, info: GroupInfo, metadata: Sequence[tuple[str, str]], pacer: Pacer, router: Router
    ) -> None:
        self._info = info
        self._pacer = pacer
        self._router = router
        self._submissions: dict[int, Submission] = {}
        self._aborts: list[int] = []
        self._credit = 0
        self._due = asyncio.Event()
        self.task = asyncio.create_task(self._run(info.address, tuple(metadata)))

    def submit(self, submissions: Sequence[Submission]) -> None:
        """Send submissions soon."""
        for submission in submissions:
            self._submissions[submission.sequence_id] = submission
        self._due.set()

    def abort(self, sequence_ids: Sequence[int]) -> None:
        """Send aborts soon."""
        for sequence_id in sequence_ids:
            self._submissions.pop(sequence_id, None)
        self._aborts += sequence_ids
        self._due.set()

    async def _run(self, address: str, metadata: tuple[tuple[str, str], ...]) -> None:
        async with grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
            stub: Any = LeaderStub(channel)
            call = stub.Run(metadata=metadata)
            writer = asyncio.create_task(self._write(call))
            try:
                self._on_failure(await self._read(call))
            except grpc.aio.AioRpcError as error:
                self._on_failure(f"its stream broke: {error.details()}")
            except Exception as error:
                logger.exception("A report from %s could not be handled", address)
                self._on_failure(f"its report could not be handled: {error!r}")
            finally:
                writer.cancel()
                call.cancel()

    async def _read(self, call: Any) -> str:
        """Hand on reports until the leader ends the stream, and return why it did."""
        joiner, slot, epoch = codec.Joiner(), self._info.slot, self._info.epoch
        async for frame in call:
            if frame.ending:
                return f"its stream broke: {frame.ending}"
            if (data := joiner.add(frame)) is not None:
                await self._pacer.reading.wait()
                self._pacer.note_report()
                self._credit += 1
                if 2 * self._credit >= codec.REPORT_WINDOW:
                    self._due.set()
                report, stalled_s = codec.decode_report(data)
                self._router.on_report(slot, epoch, report, stalled_s, monotonic())
        return "it closed its stream"

    async def _write(self, call: Any) -> None:
        try:
            while True:
                await self._due.wait()
                self._due.clear()
                orders = codec.Orders(self._aborts, list(self._submissions.values()), self._credit)
                self._aborts, self._submissions, self._credit = [], {}, 0
                for frame in codec.split(codec.encode_orders(orders)):
                    await call.write(frame)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            pass  # the stream has ended, and the reader learns why
        except Exception as error:
            logger.exception("Orders could not be sent")
            self._on_failure(f"its orders could not be sent: {error!r}")

    def _on_failure(self, reason: str) -> None:
        self._router.on_failure(self._info.slot, self._info.epoch, reason, monotonic())
