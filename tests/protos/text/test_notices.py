"""A notice made by the request layer reaches every kind of client, once and as plain text."""

import dataclasses

import pytest

from lockstep import (
    LLM,
    AsyncClient,
    AsyncLLMEngine,
    Client,
    EngineArgs,
    Request,
    RequestWarning,
    SamplingParams,
)
from lockstep.cluster.requests.validation.validator import Validator
from lockstep.protos.text.notices import MAX_LOGGED_NOTICES, MAX_TOTAL_CHARS, NoticeLog, sendable
from tests.support.backends import scripted_layer
from tests.support.batches import prompts, run_job, write_jsonl
from tests.support.doors import serving
from tests.support.models.checkpoints import tiny_checkpoint

MADE = ("a rule is not enforced", "café\r\nSet-Cookie: \ud800\x1b")
SENT = ["a rule is not enforced", r"caf\xe9\r\nSet-Cookie: \ud800\x1b"]
SHORT = SamplingParams(max_tokens=3, ignore_eos=True)


@pytest.fixture(autouse=True)
def every_request_has_notices(monkeypatch):
    validate = Validator.validate
    monkeypatch.setattr(
        Validator, "validate", lambda *args: dataclasses.replace(validate(*args), notices=MADE)
    )


@pytest.fixture
def site():
    with serving(scripted_layer().layer, allowed_origins=("*",)) as site:
        yield site


def logged(caplog):
    ours = (r for r in caplog.records if r.name == "lockstep.protos.text.notices")
    return [record.getMessage().partition(": ")[2] for record in ours]


def warned(caught):
    ours = [each for each in caught if each.category is RequestWarning]
    assert {each.filename for each in ours} == {__file__}
    return [str(each.message) for each in ours]


def test_http_has_a_header_that_pages_may_read_and_logs_once(site, caplog):
    for stream in (False, True):
        body = {"prompt": ["Hi", "Ho"], "stream": stream}
        headers = site.ask("/v1/completions", body, {"Origin": "http://page"}).headers
        assert headers["X-Lockstep-Notice"] == "; ".join(SENT)
        assert "X-Lockstep-Notice" in headers["Access-Control-Expose-Headers"]
    assert logged(caplog) == SENT


async def test_grpc_clients_are_told(site):
    with Client(site.address) as client, pytest.warns(RequestWarning) as caught:
        client.generate("Hi")
    assert warned(caught) == SENT
    async with AsyncClient(site.address) as client:
        assert (await client.start(Request("1", "Hi", SHORT))).notices == SENT


def test_an_llm_warns_once_for_all_of_its_prompts():
    with LLM(tiny_checkpoint()) as llm, pytest.warns(RequestWarning) as caught:
        llm.generate(["Hi", "Ho"], SHORT, use_tqdm=False)
    assert warned(caught) == SENT


async def test_an_async_engine_warns_once_for_a_stream():
    with AsyncLLMEngine(EngineArgs(tiny_checkpoint())) as engine:
        with pytest.warns(RequestWarning) as caught:
            async for _ in engine.generate("Hi", SHORT, "1"):
                pass
        assert warned(caught) == SENT


async def test_a_batch_job_logs_each_once(tmp_path, caplog):
    rows = write_jsonl(tmp_path / "in.jsonl", prompts(3))
    await run_job(scripted_layer(), rows, tmp_path / "out.jsonl")
    assert logged(caplog) == SENT


@pytest.mark.parametrize("length", [0, 50, 10**5])
def test_any_number_of_notices_fits_a_header_and_those_left_out_are_counted(length):
    *kept, last = sent = sendable(f"{number}{'日' * length}" for number in range(200))
    assert len("; ".join(sent)) <= MAX_TOTAL_CHARS
    assert last == f"and {200 - len(kept)} more"


def test_the_log_ends_at_its_limit(caplog):
    NoticeLog().add(map(str, range(2 * MAX_LOGGED_NOTICES)))
    assert len(caplog.records) == MAX_LOGGED_NOTICES + 1
