"""One OpenTelemetry span per request, under vLLM's names.

A span is made when its request ends, from the times that every request keeps anyway, and a thread
of the SDK sends it. So tracing adds nothing to a token's way. No span holds a prompt or a reply.
"""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lockstep.cluster.requests.bounds.limits import MAX_REQUEST_ID_CHARS
from lockstep.cluster.requests.pooling.validator import ValidPooling
from lockstep.cluster.requests.validation.validator import ValidRequest
from lockstep.protos.text.pooling import PoolingRequest
from lockstep.protos.text.requests import Request, RequestRecord

logger = logging.getLogger(__name__)

_LAST_EXPORT_S = 2.0


class Tracer:
    """Spans wait in the SDK's bounded queue, and are dropped while the collector is away."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        # The SDK would quote each client's malformed `tracestate` in the log.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        named = Resource({SERVICE_NAME: "lockstep"}).merge(OTELResourceDetector().detect())
        resource = Resource.create(named.attributes)
        # Not the global provider, which belongs to the program that embeds us.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_Exporter(endpoint)))
        self._tracer = self._provider.get_tracer("lockstep")
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name

    def finished(
        self, valid: ValidRequest | ValidPooling, record: RequestRecord, error: BaseException | None
    ) -> None:
        """The span of an admitted request, however it ended."""
        times = record.metrics
        attributes = _attributes(valid, record)
        self._record(valid.request, times.arrival_time, times.finished_time, attributes, error)

    def refused(
        self, request: Request | PoolingRequest, after_s: float, error: BaseException
    ) -> None:
        """The span of a request that was not admitted."""
        now = time.time()
        self._record(request, now - after_s, now, {}, error)

    def close(self) -> None:
        """Send what waits, unless the collector is slow to take it."""
        sender = threading.Thread(target=self._provider.shutdown, name="last-spans", daemon=True)
        sender.start()
        sender.join(_LAST_EXPORT_S)

    def _record(
        self,
        request: Request | PoolingRequest,
        start: float,
        end: float,
        attributes: dict[str, Any],
        error: BaseException | None,
    ) -> None:
        parent = self._propagator.extract(request.trace_headers or {})
        # A refused request's id is unchecked, and one lone surrogate would fail its whole batch.
        name = str(request.request_id)[:MAX_REQUEST_ID_CHARS].encode(errors="replace").decode()
        attributes |= {"gen_ai.request.id": name, "gen_ai.response.model": self._model_name}
        span = self._tracer.start_span(
            "llm_request", parent, SpanKind.SERVER, attributes, start_time=round(start * 1e9)
        )
        if error is not None:  # its message may quote the request
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR)
        span.end(round(end * 1e9))


def _sampling_attributes(valid: ValidRequest) -> dict[str, Any]:
    params = valid.request.params
    return {
        "gen_ai.request.max_tokens": valid.sampling.max_tokens,
        "gen_ai.request.n": params.n,
        "gen_ai.request.temperature": float(params.temperature),
        "gen_ai.request.top_p": float(params.top_p),
    }


def _attributes(valid: ValidRequest | ValidPooling, record: RequestRecord) -> dict[str, Any]:
    usage, times = record.usage, record.metrics
    attributes = {
        **(_sampling_attributes(valid) if isinstance(valid, ValidRequest) else {}),
        "gen_ai.response.finish_reasons": record.finish_reasons,
        "gen_ai.usage.prompt_tokens": usage.prompt_tokens,
        "gen_ai.usage.cached_tokens": usage.cached_tokens,
        "gen_ai.usage.completion_tokens": usage.completion_tokens,
        "gen_ai.latency.e2e": times.finished_time - times.arrival_time,
        "gen_ai.latency.time_in_queue": times.time_in_queue,
        "gen_ai.latency.time_in_scheduler": times.scheduler_time,
        "gen_ai.latency.time_in_model_forward": times.model_forward_time,
        "gen_ai.latency.time_in_model_execute": times.model_execute_time,
    }
    if usage.completion_tokens:
        first_token_s = times.first_token_time - times.arrival_time
        attributes["gen_ai.latency.time_to_first_token"] = first_token_s
    return attributes


class _Exporter(SpanExporter):
    """OTLP over HTTP to a URL with a path, else over gRPC. Logs when it begins to fail."""

    def __init__(self, endpoint: str) -> None:
        self._otlp: SpanExporter
        if urlsplit(endpoint).path.strip("/") and endpoint.startswith(("http://", "https://")):
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            self._otlp = over_http.OTLPSpanExporter(endpoint)
        else:
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            self._otlp = over_grpc.OTLPSpanExporter(endpoint)
        self._failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._otlp.export(spans)
        failing = result is not SpanExportResult.SUCCESS
        if failing and not self._failing:
            logger.warning("The trace collector takes no spans; they are dropped until it does")
        elif self._failing and not failing:
            logger.info("The trace collector takes spans again")
        self._failing = failing
        return result

    def shutdown(self) -> None:
        self._otlp.shutdown()
