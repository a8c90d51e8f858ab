"""An API that is nothing like OpenAI's needs only an entry in `FORMATS`, and its right."""

import contextlib
import json
import subprocess
import sys

import pytest

from lockstep.cluster.apis.core.errors import Failure
from lockstep.cluster.apis.core.fields import Strict, convert
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.formats import FORMATS, ApiFormat
from lockstep.cluster.doors.access.rights import ROUTES, Right
from lockstep.protos.errors import GenerationError
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from tests.support.backends import scripted_layer
from tests.support.doors import serving


class Note(Strict):
    input: str
    stream: bool = False


def event(name, data):
    return f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()


def fault(failure):
    return {"fault": failure.status, "at": failure.field}


class NoteWriter:
    def __init__(self, service, request_id, model):
        self.note = {"id": f"note_{request_id}"}

    async def begin(self, number, prompt):
        self.note["input"] = prompt.text

    def add(self, number, choices, metrics):
        self.note["text"] = choices[0].text

    def document(self, usage, fingerprint):
        return [json.dumps({**self.note, "tokens": usage.completion_tokens}).encode()]

    def events(self, number, delta):
        start = event("start", self.note) if delta.prompt else b""
        return start + event("text", delta.choices[0].text)

    def last_events(self, outcome):
        if isinstance(outcome, Failure):
            return event("fault", fault(outcome))
        return event("stop", outcome.completion_tokens)


def parse(defaults, document):
    note = convert(document, Note)
    request = Request("", note.input, SamplingParams(max_tokens=None), add_special_tokens=False)
    return ApiCall(request, note.stream, NoteWriter, {"prompt": "input"})


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setitem(ROUTES, "POST /notes", Right.USE)
    monkeypatch.setitem(
        FORMATS, "/notes", ApiFormat(parse, lambda f: json.dumps(fault(f)).encode())
    )
    with contextlib.ExitStack() as stack:
        yield lambda script="Hello there", **doors: stack.enter_context(
            serving(scripted_layer(script).layer, **doors)
        )


def events_of(site):
    sent = site.send("/notes", {"input": "Hi", "stream": True}, {"X-Request-Id": "7"})
    with contextlib.closing(sent):
        lines = sent.getresponse().read().decode().splitlines()
    names, values = lines[::3], lines[1::3]
    return [(name[7:], json.loads(value[6:])) for name, value in zip(names, values, strict=True)]


def test_it_has_its_own_ids_and_named_events(serve):
    site = serve()
    whole = site.ask("/notes", {"input": "Hi"}, {"X-Request-Id": "7"}).body
    assert (whole["id"], whole["text"]) == ("note_7", "Hello there")
    first, *texts, last = events_of(site)
    assert first == ("start", {"id": "note_7", "input": "Hi"})
    assert "".join(text for _, text in texts) == "Hello there"
    assert last == ("stop", whole["tokens"])


def test_it_has_its_own_shape_of_error_wherever_a_request_fails(serve):
    site = serve([40, GenerationError("broken")])
    assert site.ask("/notes", {"input": 1}).body == {"fault": 400, "at": "input"}
    assert site.ask("/notes", {"input": ""}).body == {"fault": 400, "at": "input"}
    assert site.ask("/notes", {"input": "Hi"}).body == {"fault": 500, "at": None}
    assert events_of(site)[-1] == ("fault", {"fault": 500, "at": None})
    assert serve(api_key="k").ask("/notes", {"input": "Hi"}).body == {"fault": 401, "at": None}


def test_the_apis_and_a_batch_job_s_answers_import_no_door():
    code = "import sys, lockstep.cluster.batch.answers; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "lockstep.cluster.apis.formats" in modules
    assert not {"aiohttp", "lockstep.cluster.doors"}.intersection(modules)
