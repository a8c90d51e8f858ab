"""What `launch` refuses before it starts any process."""

import socket

import pytest

from lockstep.cluster.launch import launcher as module
from lockstep.protos.config import (
    ClusterConfig,
    DeploymentConfig,
    DoorConfig,
    LoraConfig,
    ModelConfig,
)
from lockstep.protos.errors import ConfigError, StartupError


@pytest.fixture(autouse=True)
def no_driver(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(module, "ClusterHandle", lambda order: pytest.fail("a driver was started"))


def launch(port=0, grpc_port=0, **deployment):
    doors = DoorConfig(port=port, grpc_port=grpc_port)
    config = ClusterConfig(ModelConfig("m"), doors=doors, deployment=DeploymentConfig(**deployment))
    return module.launch(config)


@pytest.mark.parametrize("field", ["port", "grpc_port", "dashboard_port"])
def test_a_port_in_use_is_named_with_its_flag(field):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=f"Port {port} .* --{field.replace('_', '-')}\\."):
            launch(**{field: port})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"port": 9001, "grpc_port": 9001}, "port and grpc_port are both 9001"),
        ({"name": "a/b"}, "name must be"),
        ({"name": ""}, "name must be"),
        ({"detach": True}, "detach needs a running Ray"),
        ({"address": "ray://head:10001"}, "Ray client"),
        ({"address": "head"}, "HOST:PORT"),
        ({"address": "head:99999"}, "HOST:PORT"),
        ({"address": "auto", "dashboard_port": 0}, "dashboard_port is for a local Ray"),
        ({"replicas": 0}, "replicas must be"),
    ],
)
def test_bad_settings(arguments, words):
    with pytest.raises(ConfigError, match=words):
        launch(**arguments)


@pytest.mark.parametrize("name", ["m" * 1025, "not UTF-8: \udcff", "two\nlines"], ids=len)
@pytest.mark.parametrize("option", ["served_model_name", "lora_modules"])
def test_a_name_that_cannot_label_the_metrics(name, option):
    adapter = ModelConfig("模" * 1024, lora=LoraConfig(modules=((name, "/adapter"),)))
    with pytest.raises(ConfigError, match=f"give {option} one of at most 1024"):
        module.launch(ClusterConfig(adapter if option == "lora_modules" else ModelConfig(name)))


def test_an_address_where_nothing_listens(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", address)
        with pytest.raises(StartupError, match=f"No Ray answers at {address}"):
            launch()
