"""Spans as a collector gets them, and the request log."""

import asyncio

import pytest

from lockstep import AsyncEngineArgs, AsyncLLMEngine, Client, SamplingParams
from lockstep.client import AsyncClient
from lockstep.cluster.requests.prompts.options import check_request_config
from lockstep.cluster.requests.telemetry import tracing
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import ConfigError, GenerationError, LockstepError, QueueFullError
from lockstep.protos.text.requests import Request
from tests.support.backends import collect, read_all, scripted_layer
from tests.support.cluster.collector import attributes, collecting
from tests.support.doors import HELLO, PATIENCE_S, serving, wait_until
from tests.support.models.checkpoints import tiny_checkpoint

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "shop=7"}
FOUR = SamplingParams(max_tokens=4, ignore_eos=True)
ERROR = 2  # OTLP's status code


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(tracing, "_LAST_EXPORT_S", PATIENCE_S)
    with collecting() as running:
        yield running


def traced(collector, protocol="grpc"):
    return scripted_layer(config=RequestConfig(otlp_traces_endpoint=collector.endpoints[protocol]))


def lineage(span):
    return span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_a_span_has_the_request_s_own_figures_and_none_of_its_text(collector, protocol):
    layer = traced(collector, protocol).layer
    reply = await read_all(await layer.start(Request("a", "marmalade", FOUR)))
    layer.close()
    (span,), times = collector.spans, reply.metrics
    found = attributes(span)
    assert (span.name, collector.resource["service.name"]) == ("llm_request", "lockstep")
    assert span.start_time_unix_nano == round(times.arrival_time * 1e9)
    assert span.end_time_unix_nano == round(times.finished_time * 1e9)
    assert found["gen_ai.usage.prompt_tokens"] == reply.usage.prompt_tokens
    assert found["gen_ai.usage.completion_tokens"] == 4
    assert found["gen_ai.response.finish_reasons"] == ["length"]
    assert found["gen_ai.latency.time_in_queue"] == times.time_in_queue
    assert "marmalade" not in str(span) and reply.choices[0].text not in str(span)


async def test_every_outcome_is_one_span(collector):
    served = traced(collector)
    layer, backend = served.layer, served.backend
    await read_all(await layer.start(Request("three", "Hi", SamplingParams(n=3))))
    (await layer.start(Request("aborted", "Hi", FOUR))).close()

    async def fail(request_id, prompt):
        with pytest.raises(LockstepError):
            await read_all(await layer.start(Request(request_id, prompt, FOUR)))

    await fail("invalid", [-1])
    await fail("\ud800", "Hi")
    backend.script = [GenerationError("marmalade")]
    await fail("failed", "Hi")
    backend.refusal = QueueFullError("full")
    await fail("full", "Hi")
    layer.close()
    spans = collector.by_request()
    assert {name: attributes(span).get("error.type") for name, span in spans.items()} == {
        "three": None,
        "aborted": None,
        "invalid": "InvalidRequestError",
        "?": "InvalidRequestError",
        "failed": "GenerationError",
        "full": "QueueFullError",
    }
    assert sum(span.status.code == ERROR for span in spans.values()) == 4
    assert "marmalade" not in str(spans)


def test_both_doors_and_both_clients_continue_the_caller_s_trace(collector):
    async def ask(address):
        async with AsyncClient(address) as client:
            await read_all(await client.start(Request("aio", "Hi", FOUR, trace_headers=HEADERS)))

    with serving(traced(collector).layer) as site, Client(site.address) as client:
        capitals = {name.title(): value for name, value in HEADERS.items()}
        site.ask("/v1/completions", {"prompt": ["a", "b"], "request_id": "text"}, capitals)
        site.ask("/v1/chat/completions", {"messages": HELLO, "request_id": "chat"}, HEADERS)
        client.generate("Hi", FOUR, "grpc", trace_headers=HEADERS)
        asyncio.run(ask(site.address))
    names = ("text", "text-1", "chat", "grpc", "aio")
    lineages = {name: lineage(span) for name, span in collector.by_request().items()}
    assert lineages == dict.fromkeys(names, (TRACE, PARENT, "shop=7"))


def test_a_bad_header_starts_a_new_trace_and_an_unsampled_one_gives_no_span(collector):
    good = HEADERS["traceparent"]
    bad = ["", "nonsense", f"00-{'0' * 32}-{PARENT}-01", good + "0" * 5000, good.replace("4", "é")]
    with serving(traced(collector).layer) as site, Client(site.address) as client:
        for value in [*bad, good[:-1] + "0"]:
            headers = {"traceparent": value, "tracestate": "=,=é"}
            assert site.ask("/v1/completions", {"prompt": "Hi"}, headers).status == 200
            assert client.generate("Hi", FOUR, trace_headers=headers).finished
    assert len({span.trace_id for span in collector.spans}) == 2 * len(bad)
    assert not any(span.parent_span_id for span in collector.spans)


async def test_the_engine_takes_trace_headers_as_vllm_s_does(collector):
    endpoint = collector.endpoints["grpc"]
    args = AsyncEngineArgs(tiny_checkpoint(), device="cpu", otlp_traces_endpoint=endpoint)
    with AsyncLLMEngine(args) as engine:
        async for _ in engine.generate("Hi", FOUR, "a", trace_headers=HEADERS):
            pass
    assert lineage(collector.by_request()["a"]) == (TRACE, PARENT, "shop=7")


async def test_a_hung_collector_holds_up_no_request_and_no_stop(collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setattr(tracing, "_LAST_EXPORT_S", 0.01)
    collector.awake.clear()
    layer = traced(collector).layer
    await collect(layer)
    assert collector.called.wait(PATIENCE_S)
    for _ in range(20):
        assert (await collect(layer)).choices[0].text == "Hello there"
    layer.close()
    assert collector.spans == []
    collector.awake.set()
    wait_until(lambda: len(collector.spans) == 21)


async def test_a_lost_collector_is_logged(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.05")
    collector.awake.clear()
    layer = traced(collector).layer
    await collect(layer)
    layer.close()
    assert "collector takes no spans" in caplog.text


@pytest.mark.parametrize(
    "endpoint", ["", "collector", "ftp://a:1", "http://", "http://a:b", "a :1"]
)
def test_an_endpoint_that_cannot_be_one_is_refused(endpoint):
    with pytest.raises(ConfigError, match="otlp_traces_endpoint"):
        check_request_config(RequestConfig(otlp_traces_endpoint=endpoint))


@pytest.mark.parametrize("asked", [False, True])
async def test_prompts_are_logged_only_when_asked_and_stay_short_text(asked, caplog):
    caplog.set_level("DEBUG", "lockstep")
    layer = scripted_layer(config=RequestConfig(enable_log_requests=asked, max_log_len=20)).layer
    caplog.clear()
    await read_all(await layer.start(Request("a\nb", "marmalade\n\x1b[2J" + "x" * 99, FOUR)))
    with pytest.raises(LockstepError):
        await layer.start(Request("c", [-1], FOUR))
    layer.close()
    assert len(caplog.messages) == 3 * asked
    assert all(message.isprintable() for message in caplog.messages)
    assert (r"'marmalade\n\x1b[2Jxxxxxx'..." in caplog.text) == asked
