"""What is told of single requests, if the operator asks: log lines and trace spans."""

import logging
from typing import TYPE_CHECKING

from lockstep.cluster.requests.pooling.validator import ValidPooling
from lockstep.cluster.requests.validation.validator import ValidRequest
from lockstep.protos.config import RequestConfig
from lockstep.protos.tenants import DEFAULT_TENANT
from lockstep.protos.text.pooling import PoolingRequest
from lockstep.protos.text.requests import Request, RequestRecord

if TYPE_CHECKING:
    from lockstep.cluster.requests.telemetry.tracing import Tracer

logger = logging.getLogger(__name__)


class Journal:
    """Nothing else logs a prompt. Clients' text goes through `repr`, so it stays on its line."""

    def __init__(self, config: RequestConfig, model_name: str) -> None:
        self._logs = config.enable_log_requests
        self._max_len = config.max_log_len
        self._tracer: Tracer | None = None
        if config.otlp_traces_endpoint is not None:
            from lockstep.cluster.requests.telemetry import tracing  # imports OpenTelemetry

            self._tracer = tracing.Tracer(config.otlp_traces_endpoint, model_name)

    def admitted(self, valid: ValidRequest) -> None:
        if self._logs:
            prompt, params = valid.prompt, valid.request.params
            whole = prompt.token_ids if prompt.text is None else prompt.text
            tenant = valid.request.sender.tenant
            logger.info(
                "Request %r%s: n=%d, max_tokens=%d, temperature=%g, %d prompt tokens: %r%s",
                valid.request.request_id,
                "" if tenant == DEFAULT_TENANT else f" of {tenant.name!r}",
                params.n,
                valid.sampling.max_tokens,
                params.temperature,
                len(prompt.token_ids),
                whole[: self._max_len],
                "..." if len(whole) > self._max_len else "",
            )

    def admitted_pooling(self, valid: ValidPooling) -> None:
        if self._logs:
            logger.info(
                "Request %r: to %s %d inputs of %d tokens in all; the first is %.*r",
                valid.request.request_id,
                valid.request.task,
                len(valid.request.inputs),
                sum(len(sequence.ids) for sequence in valid.sequences),
                self._max_len,
                valid.request.inputs[0],
            )

    def refused(
        self, request: Request | PoolingRequest, after_s: float, error: BaseException
    ) -> None:
        if self._logs:
            logger.info("Request %.200r was refused: %.400r", request.request_id, error)
        if self._tracer is not None:
            self._tracer.refused(request, after_s, error)

    def finished(
        self, valid: ValidRequest | ValidPooling, record: RequestRecord, error: BaseException | None
    ) -> None:
        if self._logs:
            logger.info(
                "Request %r ended with %.400s after %d tokens and %.3f s",
                valid.request.request_id,
                repr(error) if error else ", ".join(sorted(set(record.finish_reasons))),
                record.usage.completion_tokens,
                record.metrics.finished_time - record.metrics.arrival_time,
            )
        if self._tracer is not None:
            self._tracer.finished(valid, record, error)

    def close(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            tracer.close()
