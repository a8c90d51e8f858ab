"""The processes under test: the router actor's class, groups that cost nothing, bare servers."""

import asyncio
import contextlib
import ctypes
import json
import multiprocessing
import os
import time
from collections import deque
from itertools import islice

import grpc
import uvloop
from aiohttp import web

from lockstep.cluster.router.actor import RouterActor
from lockstep.cluster.router.relay.actor import DoorActor
from lockstep.cluster.views import EditionGroups, GroupInfo, Lineup, Listing, Roster
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.tokens.sequences import GroupCapacity, GroupLoad, SequenceUpdate, StepReport
from lockstep.workers.group.stream import GroupServer

WORD = " hello"  # every token
_SECRET = "bench"
_LIBC = ctypes.CDLL(None)
_FORK = multiprocessing.get_context("fork")
# The server under test has one core to itself. Groups and clients share the others.
_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORES, OTHER_CORES = _CORES[-1:], _CORES[:-1] or _CORES


class Child:
    """Runs `main(tell, *args)` in a process. `told` is what it tells once it listens."""

    def __init__(self, cores, main, *args):
        def run():
            os.sched_setaffinity(0, cores)
            uvloop.run(main(theirs.send, *args))

        ours, theirs = _FORK.Pipe()
        self._process = _FORK.Process(target=run, daemon=True)
        self._process.start()
        theirs.close()
        self.told = ours.recv()

    def cpu_s(self):
        """From the process's own clock, since /proc counts only hundredths of a second."""
        clock = ctypes.c_int()
        assert not _LIBC.clock_getcpuclockid(self._process.pid, ctypes.byref(clock))
        return time.clock_gettime(clock.value)

    def close(self):
        self._process.kill()
        self._process.join()


class Metronome:
    """An engine that gives each seated sequence one token per step, and computes nothing."""

    def __init__(self, token_id, seats, step_s, endless=False):
        self.step_s = _FORK.RawValue("d", step_s)
        self.produced = _FORK.RawValue("q", 0)
        self.running = _FORK.RawValue("q", 0)
        self.is_paused = _FORK.RawValue("b", False)
        self.capacity = GroupCapacity(1 << 20, 16, seats, 1 << 20)
        self._token_ids, self._endless = (token_id,), endless
        self._left = {}  # tokens still to come, by sequence
        self._inbox = deque()

    def submit(self, submissions):
        self._inbox.extend((s.sequence_id, s.task.max_tokens) for s in submissions)

    def abort(self, sequence_ids):
        self._inbox.extend((sequence_id, 0) for sequence_id in sequence_ids)

    def abort_all(self):
        self.abort(list(self._left))

    def stalled_s(self):
        return 0.0

    async def serve(self, tell):
        server = GroupServer(_SECRET, "127.0.0.1")
        tell(server.start(self))
        due = time.monotonic()
        while True:
            due = max(due + self.step_s.value, time.monotonic() - 0.1)
            time.sleep(max(0.0, due - time.monotonic()))
            if not self.is_paused.value:
                server.on_report(self._step())

    def _step(self):
        left, updates = self._left, []
        while self._inbox:
            sequence_id, tokens = self._inbox.popleft()
            left[sequence_id] = tokens
        for sequence_id, tokens in list(islice(left.items(), self.capacity.max_num_seqs)):
            last = tokens <= 1 and not (tokens and self._endless)
            if tokens:
                finish = "length" if last else None
                updates.append(SequenceUpdate(sequence_id, 0, self._token_ids, finish))
            if last:
                del left[sequence_id]
            elif not self._endless:
                left[sequence_id] -= 1
        self.produced.value += len(updates)
        self.running.value = len(updates)
        return StepReport(tuple(updates), GroupLoad(running=len(updates)))


@contextlib.contextmanager
def routed(bundle, config, engines):
    """A router over one group per engine. It tells its HTTP and gRPC ports, and has its `doors`."""
    with contextlib.ExitStack() as stack:
        infos = []
        for slot, engine in enumerate(engines):
            group = stack.enter_context(contextlib.closing(Child(OTHER_CORES, engine.serve)))
            infos.append(GroupInfo(slot, 1, group.told, engine.capacity))
        router = Child(SERVER_CORES, _route, bundle, config, infos)
        stack.callback(router.close)
        router.doors = []
        for index in range(config.doors.api_server_count) if router.told["relay"] else ():
            router.doors.append(
                Child(SERVER_CORES, _door, config.doors, index, router.told["relay"])
            )
            stack.callback(router.doors[-1].close)
        yield router


class _NoSupervisor:
    class report_failed:
        remote = print


async def _route(tell, bundle, config, infos):
    router = RouterActor(config, _SECRET, 1, _NoSupervisor)
    await router.add_edition(1, config, bundle)
    lineup = Lineup(1, (Listing((config.model_name,), 1),))
    await router.set_roster(Roster(lineup, {1: EditionGroups(tuple(infos))}))
    address = await router.start()
    await router.wait_serving(60)
    tell({"http": address.http_port, "grpc": address.grpc_port, "relay": address.relay})
    await asyncio.Event().wait()


async def _door(tell, config, index, relay):
    door = DoorActor(config, _SECRET, index)
    tell(await door.start(*relay))
    await asyncio.Event().wait()


async def bare_http(tell):
    """Writes one completion chunk after another to each stream in turn."""

    async def complete(request):
        name = (await request.json())["request_id"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        head = {"id": f"cmpl-{name}", "object": "text_completion", "created": 0, "model": "bare"}
        with contextlib.suppress(ConnectionError):
            while True:
                choice = {"index": 0, "text": WORD, "logprobs": None, "finish_reason": None}
                chunk = json.dumps({**head, "choices": [choice]})
                await response.write(f"data: {chunk}\n\n".encode())
                await asyncio.sleep(0)
        return response

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    tell(runner.addresses[0][1])
    await asyncio.Event().wait()


async def bare_grpc(tell):
    """Writes one `GenerateResponse` after another to each stream."""

    async def generate(request, context):
        while True:
            output = pb.Output(text=WORD, token_ids=[1])
            await context.write(
                pb.GenerateResponse(request_id=request.request_id, outputs=[output])
            )

    method = grpc.unary_stream_rpc_method_handler(
        generate, pb.GenerateRequest.FromString, pb.GenerateResponse.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler("lockstep.v1.Inference", {"Generate": method})
    server = grpc.aio.server(handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    tell(port)
    await asyncio.Event().wait()
