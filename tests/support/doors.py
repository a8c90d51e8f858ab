"""Both doors on real loopback sockets, served from a thread of their own."""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import threading
import time
from typing import Any, NamedTuple

import uvloop

from lockstep.cluster.directory import Directory
from lockstep.cluster.doors.serve import open_doors
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.protos.config import DeviceConfig, DoorConfig, GroupConfig, RequestConfig
from lockstep.protos.errors import DeployError, InvalidRequestError
from lockstep.protos.training import TrainingState

PATIENCE_S = 120
HELLO = [{"role": "user", "content": "Hello"}]


class FakeMonitor:
    """A `Monitor` that keeps what it is asked."""

    def __init__(self, layer=None):
        self._layer = layer
        self.is_serving = True
        self.replicas = 1
        self.changes = []
        self.training_state = TrainingState("fp_1", "v1")
        self.stopping = False

    def serving(self):
        return self.is_serving

    def requests_in_flight(self):
        return self._layer.num_in_flight

    async def abort_elsewhere(self, key):
        return False

    async def metrics(self):
        return b"lockstep:up 1.0\n"

    async def status(self):
        return {"router": {"pid": 1}, "groups": []}

    async def deploy(self, options, reset):
        if options.get("model") == "broken":
            raise DeployError("edition 2 of 'm' was rolled back: no weights")
        self.changes.append((options, reset))
        return {"name": "m", "edition": 2, "fingerprint": "fp_2"}

    async def train(self, command, model=None):
        self.changes.append((command, model))
        return self.training_state

    async def undeploy(self, model):
        self.changes.append(model)

    async def scale(self, replicas, model=None):
        if replicas > 4:
            raise InvalidRequestError("replicas must be at most 4", "replicas")
        self.replicas, self.scaled_model = replicas, model

    async def shutdown(self):
        self.stopping = True


class Reply(NamedTuple):
    """An HTTP reply. `body` is JSON, a list of events, or bytes."""

    status: int
    headers: http.client.HTTPMessage
    body: Any


class Site:
    """Open doors, and plain ways to knock on them."""

    def __init__(self, layer, loop, config):
        self.layer = layer
        self.monitor = FakeMonitor(layer)
        self._loop = loop
        self.directory = self.run(Directory.of(layer))
        self.doors = self.run(open_doors(self.directory, config, self.monitor))
        self.url = (
            f"{'https' if config.ssl_certfile else 'http'}://127.0.0.1:{self.doors.http_port}"
        )
        self.address = f"127.0.0.1:{self.doors.grpc_port}"

    def submit(self, work):
        """Start a coroutine on the server's loop."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work):
        """The result of a coroutine run on the server's loop."""
        return self.submit(work).result(PATIENCE_S)

    def call(self, function):
        """The result of a function called on the server's loop."""

        async def on_loop():
            return function()

        return self.run(on_loop())

    def send(self, path, body=None, headers=None, method=None):
        """Send a request, and return its connection with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.doors.http_port, PATIENCE_S)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, path, body=None, headers=None, method=None):
        """GET a path, or POST a body to it."""
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            return read_reply(connection.getresponse())

    def complete(self, **fields):
        return self.ask("/v1/completions", {"prompt": "Hi", **fields})

    def chat(self, **fields):
        return self.ask("/v1/chat/completions", {"messages": HELLO, **fields})


def read_reply(response):
    """Parses strictly: NaN and Infinity are not JSON, and unnamed events must end with [DONE]."""
    body, kind = response.read(), response.headers.get_content_type()
    if kind == "application/json":
        body = _strict_json(body)
    elif kind == "text/event-stream" and body.startswith(b"event: "):
        body = _named_events(body)
    elif kind == "text/event-stream":
        *events, done, rest = body.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        body = [_strict_json(event.removeprefix(b"data: ")) for event in events]
    return Reply(response.status, response.headers, body)


def _named_events(body):
    """Each must be two lines, even to a reader that ends a line wherever Unicode may."""
    *frames, rest = body.decode().split("\n\n")
    assert rest == ""
    events = []
    for name, data in (frame.splitlines() for frame in frames if frame != ":"):
        events.append(_strict_json(data.removeprefix("data: ").encode()))
        assert name == f"event: {events[-1]['type']}"
    return events


def _strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data.decode(), parse_constant=refuse)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


@contextlib.contextmanager
def serving(layer, **options):
    """A `Site` over this request layer, with these `DoorConfig` options."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        site = Site(layer, loop, dataclasses.replace(DoorConfig(port=0, grpc_port=0), **options))
        try:
            yield site
        finally:
            site.run(site.doors.close(0))
            site.call(layer.close)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def site_of(model, **options):
    """A `Site` over a real engine, which serves the model as "m". It has the layer's `observer`."""
    from lockstep.cluster.embedded import EmbeddedBackend
    from tests.support.backends import RecordingObserver
    from tests.support.engine.groups import bundle_of

    bundle, observer = bundle_of(model), RecordingObserver()
    config = RequestConfig(served_model_names=("m",), enable_log_requests=True, **options)
    backend = EmbeddedBackend(bundle, GroupConfig(device=DeviceConfig(num_threads=1)))
    layer = RequestLayer(bundle, config, backend, observer)
    with contextlib.closing(backend), serving(layer) as site:
        site.observer = observer
        yield site
        assert layer.num_in_flight == 0
