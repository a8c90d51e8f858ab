"""A break of each sort, planted in the real thing, is caught; an addition is not a break."""

import dataclasses
import json
from typing import Annotated

import msgspec
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

import lockstep
from lockstep import LLM
from lockstep.cli import control
from lockstep.cluster.apis.core import errors
from lockstep.cluster.apis.openai import params as sampling
from lockstep.cluster.apis.pooling.formats import POOLING_FORMATS
from lockstep.cluster.doors.http import control as control_routes
from lockstep.cluster.doors.http import server
from lockstep.cluster.doors.http.model import ModelRoutes
from lockstep.cluster.stats import catalog
from lockstep.cluster.stats.exposition import Exposition
from lockstep.options import args, vllm_args
from lockstep.protos.text import outputs
from tests.support.cpu import golden
from tests.support.surface import arithmetic, cluster, options, pins, proto
from tests.support.surface.parts import LISTINGS


def method(source):
    """Give `Client.abort` another signature."""

    def plant(patch):
        scope = {}
        exec(f"{source}: ...", scope)
        patch.setattr(lockstep.Client, "abort", scope["abort"])

    return plant


def field_of(cls, name):
    return next(field for field in dataclasses.fields(cls) if field.name == name)


def new_output(*fields):
    made = dataclasses.make_dataclass("BeamSearchOutput", fields)
    return lambda patch: patch.setattr(outputs, "BeamSearchOutput", made)


def another_flag(**how):
    def add_commands(commands, add=control.add_commands):
        add(commands)
        commands.choices["stop"].add_argument("--now", **how)

    return lambda patch: patch.setattr(control, "add_commands", add_commands)


def without(name):
    return lambda patch: patch.setattr(
        vllm_args, "NAMES", tuple(each for each in vllm_args.NAMES if each != name)
    )


def option_type(name, kind):
    return lambda patch: patch.setitem(args.option_types(args.ServerArgs), name, kind)


def drop_route(patch, routes=server._routes):
    patch.setattr(
        server, "_routes", lambda *given: [r for r in routes(*given) if r.path != "/version"]
    )


def drop_reply_key(patch, card=ModelRoutes._card):
    def smaller(*given):
        return {key: value for key, value in card(*given).items() if key != "owned_by"}

    patch.setattr(ModelRoutes, "_card", smaller)


class LongerScale(control_routes.ScaleBody, kw_only=True):
    reason: str


PLANTED = {
    "python": {
        "lockstep.Usage: gone": lambda p: p.setattr(
            lockstep, "__all__", [name for name in lockstep.__all__ if name != "Usage"]
        ),
        "LLM chat: gone": lambda p: p.delattr(LLM, "chat"),
        "abort request_id: gone": method("def abort(self, name: str) -> bool"),
        "request_id: was position 0": method("def abort(self, *, request_id: str) -> bool"),
        "abort why: now required": method("def abort(self, request_id: str, why) -> bool"),
        "abort: was function": method("async def abort(self, request_id: str) -> bool"),
        "use_tqdm: was default True": lambda p: p.setitem(
            LLM.generate.__kwdefaults__, "use_tqdm", False
        ),
        "max_tokens: was default 16": lambda p: p.setattr(
            field_of(lockstep.SamplingParams, "max_tokens"), "default", 17
        ),
        "sequences: gone": new_output(("beams", list)),
        "sequences: was position 0": new_output(("score", float), ("sequences", list)),
    },
    "commands": {
        "lockstep stop: gone": lambda p: p.setattr(control, "add_commands", lambda _: None),
        "--swap-space: gone": without("swap_space"),
        "--now: now required": another_flag(required=True),
        "--worker-use-ray: was no value": lambda p: p.setattr(vllm_args, "SWITCHES", ()),
    },
    "config": {
        "key swap_space: gone": without("swap_space"),
        "key port: was default 8000": lambda p: p.setattr(
            field_of(args.ServerArgs, "port"), "default", 8080
        ),
        "key port: was int(ge=0": option_type("port", Annotated[int, msgspec.Meta(ge=1024)]),
    },
    "environment": {
        "LOCKSTEP_API_KEY: gone": lambda p: p.setattr(
            options, "SOURCES", [options.ROOT / "kernels"]
        ),
    },
    "http": {
        "GET /version: gone": drop_route,
        "body min_p: gone": lambda p: p.setattr(
            sampling, "_PLAIN", tuple(name for name in sampling._PLAIN if name != "min_p")
        ),
        "body reason: now required": lambda p: p.setattr(control_routes, "ScaleBody", LongerScale),
        "owned_by: gone": drop_reply_key,
        "/v2/embed body texts: gone": lambda p: p.delitem(POOLING_FORMATS, "/v2/embed"),
        "QueueFullError: was 429": lambda p: p.setitem(
            errors._STATUSES, lockstep.QueueFullError, 503
        ),
    },
}


@pytest.mark.parametrize(
    ("part", "finding"), [(part, finding) for part in PLANTED for finding in PLANTED[part]]
)
def test_a_break_in_the_code(part, finding, monkeypatch):
    PLANTED[part][finding](monkeypatch)
    with pytest.raises(AssertionError, match="would break users") as caught:
        pins.check(part, LISTINGS[part]())
    assert finding in str(caught.value)


def message(file, name):
    return next(each for each in file.message_type if each.name == name)


def set_field(name, place, /, **values):
    return lambda file: message(file, name).field[place].MergeFrom(Field(**values))


PROTO_BREAKS = {
    "field removed": lambda file: message(file, "Usage").field.pop(),
    "field renamed": set_field("Usage", 0, name="input_tokens"),
    "field renumbered": set_field("Usage", 0, number=9),
    "type changed": set_field("Usage", 0, type=Field.TYPE_INT32),
    "message type changed": set_field(
        "GenerateResponse", 3, type_name=".lockstep.v1.RequestMetrics"
    ),
    "made repeated": set_field("Usage", 0, label=Field.LABEL_REPEATED),
    "moved into a oneof": set_field("Output", 3, oneof_index=0),
    "JSON name changed": set_field("Usage", 0, json_name="input"),
    "enum value removed": lambda file: file.enum_type[0].value.pop(),
    "call removed": lambda file: file.service[0].method.pop(),
    "stream removed": lambda file: file.service[0].method[0].ClearField("server_streaming"),
    "stream added": lambda file: setattr(file.service[0].method[0], "client_streaming", True),
    "service renamed": lambda file: setattr(file.service[0], "name", "Serving"),
}


@pytest.mark.parametrize("change", PROTO_BREAKS)
def test_a_break_in_the_proto(change):
    PROTO_BREAKS[change](file := proto.descriptor())
    with pytest.raises(AssertionError, match="would break users"):
        pins.check("proto", proto.training_listing() | proto.listing(file))


def test_a_break_in_the_metrics(monkeypatch):
    def scraped():
        totals = {x.key("default"): 1 for x in catalog.COUNTERS if x.label == "tenant"}
        return cluster.metrics(Exposition("lockstep", "m").totals(totals).decode())

    def breaks(**changed):
        with monkeypatch.context() as patch:
            for name, value in changed.items():
                patch.setattr(catalog, name, value)
            return "\n".join(pins.compare(pinned, scraped()).breaks)

    pinned = {name: traits for name, traits in pins.read("metrics").items() if name in scraped()}
    finished, gaps = catalog.FINISHED, catalog.INTER_TOKEN
    assert not breaks()
    assert "prompt_tokens_total: gone" in breaks(COUNTERS=[])
    assert "was labels finished_reason" in breaks(COUNTERS=[finished._replace(label="why")])
    assert "was finished_reason=stop" in breaks(COUNTERS=[finished._replace(label_values=("a",))])
    assert "was le=0.001" in breaks(HISTOGRAMS=[gaps._replace(bounds=gaps.bounds[1:])])
    as_gauge = cluster.metrics(f"# TYPE lockstep:{gaps.name} gauge\nlockstep:{gaps.name} 1\n")
    assert "was histogram" in "\n".join(pins.compare(pinned, as_gauge).breaks)


def test_a_break_in_the_status():
    listing = cluster.status(json.dumps({"router": {"pid": "1"}, "groups": [{"name": "g0"}]}))
    breaks = pins.compare(pins.read("status"), listing).breaks
    assert {"status router pid: was int, and is str", "status groups [] id: gone"} <= set(breaks)


def test_other_bits_are_a_break_unless_the_version_rises(monkeypatch):
    pinned, version = pins.read("arithmetic"), arithmetic.ARITHMETIC_VERSION
    hashes = golden.recorded() | {"engine": {"replies": "0"}}
    monkeypatch.setattr(golden, "recorded", lambda: hashes)
    (found,) = pins.compare(pinned, arithmetic.listing()).breaks
    assert found.startswith(f"{version} engine: was replies")
    monkeypatch.setattr(arithmetic, "ARITHMETIC_VERSION", version + 1)
    breaks, additions = pins.compare(pinned, arithmetic.listing())
    assert not breaks and f"{version + 1} engine: new replies 0" in additions


def test_an_addition_must_be_pinned_and_is_no_break(monkeypatch):
    another_flag()(monkeypatch)
    method("def abort(self, request_id: str | int = '', why=None) -> bool")(monkeypatch)
    message(file := proto.descriptor(), "Usage").field.add(name="more", number=4, type=3)
    changed = {part: LISTINGS[part]() for part in ("commands", "python")}
    changed["proto"] = proto.training_listing() | proto.listing(file)
    for part, listing in changed.items():
        with pytest.raises(AssertionError, match=f"scripts/pin-surface {part}"):
            pins.check(part, listing)


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ("int(ge=-1, le=10)", False),
        ("int(le=9)", False),
        ("int", False),
        ("int(ge=1, le=10)", True),
        ("int(ge=-1, le=8)", True),
        ("int(gt=0, le=9)", True),
        ("float(ge=0, le=9)", True),
    ],
)
def test_a_range_may_only_widen(now, breaks):
    changes = pins.compare({"key": ["int(ge=0, le=9)"]}, {"key": [now]})
    assert bool(changes.breaks) == breaks and changes.additions == [f"key: new {now}"]
    assert pins.compare({"key": ["int"]}, {"key": ["int(ge=0)"]}).breaks


def test_recording_adds_and_never_drops(tmp_path):
    first = {"f": [], "f a": ["required", "int"]}
    wider = {"f": [], "f a": ["default 1", "int", "str"], "g": [], "g a": ["required"]}
    for listing in (first, wider):
        assert not pins.record("part", listing, tmp_path).breaks
        assert pins.read("part", tmp_path) == listing
    for broken in (first, {**wider, "f a": ["int"], "h": []}, {**wider, "g b": ["required"]}):
        assert pins.record("part", broken, tmp_path).breaks
        assert pins.read("part", tmp_path) == wider
