"""Each route and each RPC for trainers, as the command that it becomes."""

import json
from dataclasses import fields, replace
from typing import get_args

import pytest

from lockstep import Client, InvalidRequestError
from lockstep.protos import training as commands
from lockstep.protos import training_pb2
from lockstep.protos.inference_codec.training import REQUESTS, decode_command, encode_command
from tests.support.backends import scripted_layer
from tests.support.doors import serving

TRANSFER = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]}
ROUTES = [
    ("/pause?mode=keep&clear_cache=False", None, commands.Pause("keep", False)),
    ("/pause?wait_for_inflight_requests=true", None, commands.Pause("wait")),
    ("/resume", None, commands.Resume()),
    ("/sleep?level=2", None, commands.Sleep(2)),
    ("/wake_up?tags=weights&tags=kv_cache", None, commands.WakeUp(commands.WAKE_TAGS)),
    ("/reset_prefix_cache", None, commands.ResetPrefixCache()),
    ("/reset_prefix_cache?reset_external=True", None, commands.ResetPrefixCache(False, True)),
    ("/reset_prefix_cache?reset_running_requests=1", None, commands.ResetPrefixCache(True)),
    ("/init_weight_transfer_engine", {"init_info": {"a": 1}}, commands.JoinTrainer('{"a": 1}')),
    ("/shutdown_weight_transfer_engine", None, commands.LeaveTrainer()),
    ("/reset_encoder_cache", None, commands.GetTrainingState()),
    ("/start_weight_update", {"is_checkpoint_format": True}, commands.StartUpdate()),
    (
        "/update_weights",
        {"update_info": TRANSFER},
        commands.ReceiveTensors("", json.dumps(TRANSFER)),
    ),
    ("/finish_weight_update", None, commands.FinishUpdate()),
    ("/finish_weight_update", {"weight_version": "7"}, commands.FinishUpdate(label="7")),
    (
        "/v1/load_lora_adapter",
        {"lora_name": "a", "lora_path": "/b", "load_inplace": True},
        commands.LoadAdapter("a", "/b", True),
    ),
    ("/v1/unload_lora_adapter", {"lora_name": "a"}, commands.UnloadAdapter("a")),
]


def post(site, path, body=None, headers=None):
    reply = site.ask(path, body, headers, method="POST")
    return reply.status, reply.body


@pytest.fixture(scope="module")
def site():
    with serving(scripted_layer().layer, enable_training_routes=True) as site:
        yield site


@pytest.mark.parametrize(("path", "body", "command"), ROUTES)
def test_a_route_becomes_its_command_and_so_does_its_rpc(site, path, body, command):
    assert post(site, path, body)[0] == 200
    assert site.monitor.changes[-1] == (command, None)
    with Client(site.address) as client:
        assert client.training("m")._send(command) == site.monitor.training_state
    assert site.monitor.changes[-1] == (command, "m")


def test_a_folder_joins_an_open_update_and_is_otherwise_a_whole_one(site):
    body, changes = {"update_info": {"folder": "/w"}}, site.monitor.changes
    assert post(site, "/update_weights?model=m", body)[1]["fingerprint"] == "fp_1"
    (start, _), (folder, _), (finish, model) = changes[-3:]
    assert start.update_id == folder.update_id == finish.update_id != "" and model == "m"
    site.monitor.training_state = replace(site.monitor.training_state, updating=True)
    post(site, "/update_weights", body)
    assert changes[-1] == (commands.SendFolder("", "/w"), None)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/pause?mode=soon", None, "mode"),
        ("/sleep?level=3", None, "level"),
        ("/sleep?levl=1", None, "levl"),
        ("/wake_up?tags=all", None, "tags"),
        ("/reset_prefix_cache?reset_extrenal=true", None, "reset_extrenal"),
        ("/reset_prefix_cache?reset_external=perhaps", None, "reset_external"),
        ("/update_weights", {}, "update_info"),
        ("/update_weights", {"update_info": {"folder": 3}}, "folder"),
        ("/v1/load_lora_adapter", {"lora_name": "a"}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "a\0"}, "lora_path"),
        ("/v1/unload_lora_adapter", {"lora_name": "a" * 2000}, "lora_name"),
    ],
)
def test_bad_input_is_named_and_reaches_no_model(site, path, body, words):
    before = len(site.monitor.changes)
    status, reply = post(site, path, body)
    assert status == 400 and words in reply["error"]["message"]
    assert len(site.monitor.changes) == before


def test_a_web_page_and_a_server_without_the_flag_are_refused(site):
    assert post(site, "/pause", headers={"Origin": "http://a.example"})[0] == 403
    with serving(scripted_layer().layer) as plain, Client(plain.address) as client:
        for path, body, _ in ROUTES:
            status, reply = post(plain, path, body)
            assert status == 404 and "--enable-training-routes" in reply["error"]["message"]
        with pytest.raises(InvalidRequestError, match="--enable-training-routes"):
            client.training().sleep()
        assert not plain.monitor.changes


def test_the_proto_has_every_command_and_every_field():
    service = training_pb2.DESCRIPTOR.services_by_name["Training"]
    assert set(service.methods_by_name) == set(REQUESTS)
    for kind in get_args(commands.Command):
        on_the_wire = set(REQUESTS[kind.__name__].DESCRIPTOR.fields_by_name)
        assert on_the_wire == {"model", *(field.name for field in fields(kind))}
    sent = commands.SendTensors("u", (commands.TensorPiece("a", "int8", (0, 2), 0, b"\0"),))
    assert decode_command(encode_command(sent, None)) == (sent, None)
