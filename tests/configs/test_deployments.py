"""The shipped files, read by the code that will read them. Nothing is launched."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from lockstep.cli.main import build_parser
from lockstep.cluster.requests.prompts.options import check_request_config
from lockstep.cluster.stats import catalog
from lockstep.cluster.stats.exposition import Exposition
from lockstep.cluster.supervision.tenants import tenant_rows
from lockstep.options.args import ServerArgs
from lockstep.options.config_file import read_config
from lockstep.options.flags import options_of
from lockstep.options.models import plan
from lockstep.protos.config import CacheConfig, DeploymentConfig, RequestConfig
from lockstep.protos.stats import Gauges
from tests.support.cluster.scrapes import samples

CONFIGS = Path(__file__).parents[2] / "configs"
RAY_FILES = ("on-premises", "aws", "gcp")


def ray_config(name):
    return yaml.safe_load((CONFIGS / f"ray/{name}.yaml").read_text())


def server_args(command):
    """What a `lockstep serve` command asks for, with the shipped serve.yaml as its config."""
    command = re.sub(r"\S+/serve\.yaml", shlex.quote(str(CONFIGS / "serve.yaml")), command)
    return ServerArgs(**options_of(build_parser().parse_args(shlex.split(command)[1:]), ServerArgs))


@pytest.mark.parametrize("name", [*RAY_FILES, "on-premises-team"])
def test_ray_s_schema_accepts_it(name):
    config = prepare_config(ray_config(name))
    validate_config(config)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"setup_command": []})


@pytest.mark.parametrize("name", RAY_FILES)
def test_every_node_installs_the_checkout_and_the_server_stays_on_a_private_address(name):
    config = prepare_config(ray_config(name))
    assert config["file_mounts"] == {"~/lockstep": "."}
    assert "~/lockstep/configs/ray/install.sh head" in config["head_setup_commands"]
    assert "~/lockstep/configs/ray/install.sh" in config["worker_setup_commands"]
    assert "0.0.0.0" not in json.dumps(config)
    args = server_args(config["head_start_ray_commands"][-1])
    assert (args.address, args.detach, args.host) == ("auto", True, "$LOCKSTEP_NODE_IP")
    assert args.tensor_parallel_size * args.replicas == 8
    if name != "on-premises":
        workers = config["available_node_types"]["a100"]
        assert (workers["min_workers"] * workers["resources"]["GPU"], args.device) == (8, "cuda")


@pytest.mark.parametrize("image", ["ami-0123456789abcdef0", ""])
def test_the_aws_head_is_left_no_image_name_that_its_role_cannot_resolve(image, tmp_path):
    config, on_head = prepare_config(ray_config("aws")), tmp_path / "ray_bootstrap_config.yaml"
    on_head.write_text(json.dumps(config))  # as `ray up` writes it
    (tmp_path / "cloud-init").write_text(f"#!/bin/sh\necho {image}\n")
    (tmp_path / "cloud-init").chmod(0o700)
    _, resolve, start, _ = config["head_start_ray_commands"]
    assert "cloud-init" in resolve and on_head.name in start
    environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}"}
    assert (subprocess.run(["bash", "-c", resolve], env=environment).returncode == 0) == bool(image)
    if image:
        nodes = json.loads(on_head.read_text())["available_node_types"].values()
        assert {node["node_config"]["ImageId"] for node in nodes} == {image}


def test_kuberay_s_service_finds_the_doors_and_they_have_a_key():
    job, service = yaml.safe_load_all((CONFIGS / "kuberay/lockstep.yaml").read_text())
    args, cluster = server_args(job["spec"]["entrypoint"]), job["spec"]["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"]["template"], cluster["workerGroupSpecs"]
    assert service["spec"]["selector"] == head["metadata"]["labels"]
    assert [port["port"] for port in service["spec"]["ports"]] == [args.port, args.grpc_port]
    assert "LOCKSTEP_API_KEY" in [each["name"] for each in head["spec"]["containers"][0]["env"]]
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert workers["replicas"] * int(gpus) == args.tensor_parallel_size * args.replicas


def test_systemd_lets_requests_finish():
    unit = configparser.ConfigParser()
    unit.read(CONFIGS / "systemd/lockstep.service")
    service = unit["Service"]
    assert not server_args(service["ExecStart"]).detach
    assert service["KillMode"] == "mixed"
    assert int(service["TimeoutStopSec"]) > DeploymentConfig.shutdown_timeout_s


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_serve_config_reads_the_same_from_windows(encoding, tmp_path):
    shipped, saved = CONFIGS / "serve.yaml", tmp_path / "serve.yaml"
    saved.write_text(shipped.read_text(), encoding, newline="\r\n")
    options = read_config(saved, ServerArgs)
    assert options == read_config(shipped, ServerArgs)
    check_request_config(RequestConfig(tool_call_parser=options["tool_call_parser"]))


def test_the_team_s_models_fit_the_same_hosts_and_its_tenants_name_them():
    team, plain = ray_config("on-premises-team"), ray_config("on-premises")
    *start_ray, command = team.pop("head_start_ray_commands")
    assert start_ray == plain.pop("head_start_ray_commands")[:-1]
    assert team == plain | {"head_setup_commands": [f"{plain['head_setup_commands'][0]} admin-key"]}
    configs, _ = plan(server_args(command.replace("~/lockstep/configs", shlex.quote(str(CONFIGS)))))
    assert [config.model_name for config in configs] == ["chat", "embed", "code"]
    assert sum(c.group.ranks * (c.deployment.max_replicas or 1) for c in configs) == 8
    rows = tenant_rows(configs[0].doors.tenants, None)
    assert {row["name"]: row["models"] for row in rows} == {
        "search": ["chat", "embed"],
        "nightly": None,
    }


def test_the_head_draws_the_keys_that_it_is_asked_for_once(tmp_path):
    shutil.copytree(CONFIGS / "ray", tmp_path / "configs/ray")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/setup").symlink_to(shutil.which("true"))
    environment = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    def keys_after(*arguments):
        subprocess.run(
            [tmp_path / "configs/ray/install.sh", *arguments], env=environment, check=True
        )
        return {path.name: path.read_text() for path in tmp_path.glob(".lockstep/*")}

    assert keys_after() == {}
    [first] = keys_after("head").values()
    both = keys_after("head", "admin-key")
    assert both["api-key"] == first != both["admin-key"] and keys_after("head", "admin-key") == both


@pytest.mark.parametrize("file", ["grafana.json", "alerts.yml"])
def test_queries_name_series_that_exist(file):
    exposition, gauges = Exposition("lockstep", "m"), Gauges(editions=((1, "v", "fp", 1),))
    by_tenant = {counter.key("a"): 1 for counter in catalog.COUNTERS if counter.label == "tenant"}
    text = exposition.gauges(gauges, CacheConfig()) + exposition.totals(by_tenant)
    known = {key.split("/")[0] for key in samples(text)}
    queries = (CONFIGS / "monitoring" / file).read_text()
    named = set(re.findall(r"(?:lockstep:|\$\{prefix\})(\w+)", queries))
    assert len(named) > 10 and named <= known
