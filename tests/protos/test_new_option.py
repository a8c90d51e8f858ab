"""A sampling option takes two edits. This makes them, in memory and in a process of its own."""

import ast
import asyncio
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

FOR_USERS = "    typical_p: float = _option(1.0, _real(0, 1), copied=True, with_beams=False)\n"


def test_two_edits_carry_an_option_from_every_way_in_to_the_engine():
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    subprocess.run(
        [sys.executable, "-c", code, __file__], check=True, cwd=Path(__file__).parents[2]
    )


def import_edited(name, edit):
    assert name not in sys.modules
    spec = importlib.util.find_spec(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(edit(Path(spec.origin).read_text()), vars(module))


def with_the_declaration(source):
    return source.replace("    flat_logprobs: bool", f"{FOR_USERS}    flat_logprobs: bool")


def with_the_public_field(stub):
    """The stub that `optional double typical_p = 999;` in inference.proto would generate."""
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    literal = re.search(r"AddSerializedFile\((b'.*')\)", stub)[1]
    file = FileDescriptorProto.FromString(ast.literal_eval(literal))
    params = next(message for message in file.message_type if message.name == "SamplingParams")
    oneof = params.oneof_decl.add(name="_typical_p")
    field = params.field.add(name="typical_p", number=999, type="TYPE_DOUBLE")
    field.proto3_optional, field.oneof_index = True, list(params.oneof_decl).index(oneof)
    return stub.replace(literal, repr(file.SerializeToString()))


def main():
    import_edited("lockstep.protos.text.sampling", with_the_declaration)
    import_edited("lockstep.protos.inference_pb2", with_the_public_field)
    from lockstep import Client, InvalidRequestError, SamplingParams
    from lockstep.cluster.batch.answers import Answerer, Pace
    from lockstep.cluster.batch.bodies import Recipe
    from lockstep.cluster.batch.readers.rows import Row
    from lockstep.protos.group_wire import codec
    from tests.support.backends import collect, scripted_layer
    from tests.support.doors import serving

    served = scripted_layer()
    info = asyncio.run(served.layer.model_info())
    batch = Answerer(served.layer, info, Recipe(defaults={"typical_p": 0.5}), 0, Pace())
    with serving(served.layer) as site, Client(site.address) as client:
        site.complete()
        site.run(collect(served.layer, typical_p=0.1))
        site.complete(typical_p=0.2)
        site.chat(typical_p=0.3)
        client.generate("Hi", SamplingParams(typical_p=0.4))
        site.run(batch.answer(Row(0, 1, 2, {"prompt": "Hi"})))
        for bad in ({"typical_p": 2}, {"typical_p": 0.5, "use_beam_search": True}):
            assert site.complete(**bad).body["error"]["param"] == "typical_p"
    with pytest.raises(InvalidRequestError, match="typical_p must be between 0 and 1"):
        SamplingParams(typical_p=2)
    at_the_leader = codec.decode_orders(
        codec.encode_orders(codec.Orders((), served.backend.submissions))
    )
    assert [each.task.typical_p for each in at_the_leader.submissions] == [
        1,
        0.1,
        0.2,
        0.3,
        0.4,
        0.5,
    ]


if __name__ == "__main__":
    main()
