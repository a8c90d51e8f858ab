"""An OTLP collector on loopback, over gRPC and over HTTP, that keeps the spans it is sent."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.resource = {}
        self.endpoints = {}
        self.awake = threading.Event()  # clear it to make the collector hang
        self.awake.set()
        self.called = threading.Event()

    def Export(self, request, context):
        self.called.set()
        self.awake.wait()
        for source in request.resource_spans:
            self.resource = attributes(source.resource)
            self.spans += [span for scope in source.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def by_request(self):
        found = {attributes(span)["gen_ai.request.id"]: span for span in self.spans}
        assert len(found) == len(self.spans), "a request has two spans"
        return found


def attributes(holder):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return list(map(plain, inner.values)) if value.HasField("array_value") else inner

    return {pair.key: plain(pair.value) for pair in holder.attributes}


@contextlib.contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    rpc = grpc.server(ThreadPoolExecutor(2))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, rpc)
    collector.endpoints["grpc"] = f"http://127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}"
    rpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        collector.endpoints["http"] = f"http://127.0.0.1:{web.server_port}/v1/traces"
        threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.awake.set()
            web.shutdown()
            rpc.stop(0).wait()
