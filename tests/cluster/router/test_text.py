"""The text side of one process."""

from types import SimpleNamespace

from lockstep.cluster.router.text import TextSide
from lockstep.protos.config import ClusterConfig, ModelConfig, RequestConfig
from tests.support.backends import RecordingObserver, ScriptedBackend, scripted_bundle


async def test_one_of_several_doors_logs_each_models_parsers(caplog):
    caplog.set_level("INFO", "lockstep")
    bundle = scripted_bundle()
    footing = ScriptedBackend(bundle, ""), RecordingObserver()
    ground = SimpleNamespace(count_refusal=None, footing=lambda *_: footing)
    for door in range(3):
        side = TextSide(ClusterConfig(ModelConfig("m")).doors, ground, door=door)
        for number, name in enumerate(["chat", "code"]):
            requests = RequestConfig((name,), chat_template="{{ 1 }}", tool_call_parser="hermes")
            await side.add(number, ClusterConfig(ModelConfig("m"), requests=requests), bundle)
        await side.finish(0)
    assert [line.partition(". ")[0] for line in caplog.messages] == [
        "'chat': Tool call parser: hermes",
        "'code': Tool call parser: hermes",
    ]
