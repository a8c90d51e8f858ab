from queue import SimpleQueue

import grpc
import pytest

from lockstep.protos.group_wire import codec
from lockstep.protos.group_wire.group_pb2 import Frame
from lockstep.protos.group_wire.group_pb2_grpc import LeaderStub
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    GroupLoad,
    SequenceUpdate,
    StepReport,
    Submission,
    TokenLogprobs,
    TokenSampling,
)
from lockstep.workers.group.stream import GroupServer, merge_steps

SECRET = "right"
POSITION = TokenLogprobs(-1.0, 1, (5,), (-1.0,))


class RecordingEngine:
    def __init__(self):
        self.calls = SimpleQueue()

    def submit(self, submissions):
        self.calls.put(submissions)

    def abort(self, sequence_ids):
        self.calls.put(sequence_ids)

    def abort_all(self):
        self.calls.put("abort_all")

    def stalled_s(self):
        return 7.0


class Peer:
    """The router's end, by hand."""

    def __init__(self, channel, secret=SECRET, incarnation=1, heartbeat_s=3600):
        metadata = [
            (codec.INCARNATION_KEY, str(incarnation)),
            (codec.HEARTBEAT_KEY, str(heartbeat_s)),
            *([] if secret is None else [(codec.SECRET_KEY, secret)]),
        ]
        self.frames = SimpleQueue()
        self.call = LeaderStub(channel).Run(iter(self.frames.get, None), metadata=metadata)

    def send(self, **orders):
        for frame in codec.split(codec.encode_orders(codec.Orders(**orders))):
            self.frames.put(frame)

    def read(self):
        joiner = codec.Joiner()
        while (data := joiner.add(next(self.call))) is None:
            pass
        return codec.decode_report(data)

    def ending(self):
        with pytest.raises(grpc.RpcError) as caught:
            for frame in self.call:
                if frame.ending:
                    self.frames.put(None)
        return caught.value.code(), caught.value.details()


@pytest.fixture
def engine():
    return RecordingEngine()


@pytest.fixture
def server():
    server = GroupServer(SECRET, "127.0.0.1")
    yield server
    server.stop()


@pytest.fixture
def connect(server, engine):
    peers = []

    def connect(**options):
        peers.append(Peer(channel, **options))
        return peers[-1]

    with grpc.insecure_channel(server.start(engine), [("grpc.enable_http_proxy", 0)]) as channel:
        yield connect
        for peer in peers:
            peer.frames.put(None)


def step(*updates, **load):
    return StepReport(updates, GroupLoad(**load))


@pytest.mark.parametrize("secret", [None, "", "wrong", "right "])
def test_a_stream_without_the_secret_is_refused_and_disturbs_nothing(connect, engine, secret):
    router = connect()
    router.read()
    stranger = connect(secret=secret, incarnation=9)
    stranger.send(aborts=[1])
    assert stranger.ending()[0] == grpc.StatusCode.UNAUTHENTICATED
    router.send(aborts=[2])
    assert engine.calls.get() == [2]


def test_heartbeats_need_no_step_and_carry_the_stall(connect):
    router = connect(heartbeat_s=0.01)
    assert [router.read() for _ in range(3)] == [(step(), 7.0)] * 3


def test_messages_past_the_grpc_limit_pass_both_ways(connect, server, engine):
    router = connect()
    router.read()
    submission = Submission(1, TokenPrompt((2**31,) * 1_000_000), TokenSampling(1))
    router.send(submissions=[submission])
    assert engine.calls.get() == [submission]
    wide = TokenLogprobs(-1.0, 1, (2**31,) * 100, (-1.0,) * 100)
    report = step(SequenceUpdate(1, 0, (3,), prompt_logprobs=(wide,) * 4000))
    assert len(codec.encode_report(report, 0)) > 4 << 20
    server.on_report(report)
    assert router.read()[0] == report


def test_steps_merge_while_the_router_gives_no_credit(connect, server):
    router = connect()
    router.read()
    for _ in range(codec.REPORT_WINDOW - 1):
        server.on_report(step())
        router.read()
    for token in range(50):
        server.on_report(step(SequenceUpdate(1, 0, (token,)), steps=token))
    router.send(credit=1)
    assert router.read()[0] == step(SequenceUpdate(1, 0, tuple(range(50))), steps=49)


def test_merging_keeps_every_position_and_keeps_attempts_apart():
    first = SequenceUpdate(1, 0, (7,), logprobs=(POSITION,), prompt_logprobs=(POSITION,))
    last = SequenceUpdate(1, 0, (8,), "stop", logprobs=(POSITION,), forward_s=2.0)
    other = SequenceUpdate(1, 1, (9,))
    assert merge_steps([[first], [other], [last]]) == (
        SequenceUpdate(1, 0, (7, 8), "stop", (POSITION,) * 2, (POSITION,), forward_s=2.0),
        other,
    )


def test_a_router_that_goes_leaves_no_orphans(connect, engine):
    router = connect()
    router.read()
    router.call.cancel()
    assert engine.calls.get() == "abort_all"


def test_a_newer_router_takes_over_and_an_older_one_cannot(connect, engine):
    old = connect(incarnation=1)
    old.read()
    new = connect(incarnation=2)
    new.read()
    assert old.ending()[0] == grpc.StatusCode.UNAVAILABLE
    assert connect(incarnation=1).ending()[0] == grpc.StatusCode.FAILED_PRECONDITION
    new.send(aborts=[5])
    assert [engine.calls.get(), engine.calls.get()] == ["abort_all", [5]]


def test_an_engine_failure_reaches_this_router_and_the_next(connect, server):
    router = connect()
    router.read()
    server.on_failure(MemoryError("\N{SNOWMAN}" * 100_000))
    assert "MemoryError" in router.ending()[1]
    assert "MemoryError" in connect(incarnation=2).ending()[1]


def test_broken_orders_end_the_stream_with_the_reason(connect):
    router = connect()
    router.frames.put(Frame(data=b"\xff\xff"))
    assert "could not be read" in router.ending()[1]
