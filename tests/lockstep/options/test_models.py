"""Several models in a config file, and the options that a deploy ends up with."""

import pickle
import re

import pytest

from lockstep.cluster.launch.launcher import launch
from lockstep.options.args import EngineArgs, ServerArgs
from lockstep.options.config_file import read_config
from lockstep.options.configure import cluster_config
from lockstep.options.models import plan, portable
from lockstep.protos.errors import ConfigError

TWO = """\
port: 0
device: cpu
max-num-seqs: 7
models:
  - model: a
    served-model-name: [chat, gpt-4]
    revision: 1.10
    data-parallel-size: 2
  - {model: b, max_num_seqs: 9, min-replicas: 0, replicas: 0}
"""


def planned(text, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    return plan(ServerArgs(**read_config(tmp_path / "c.yaml", ServerArgs)))


def deploy(asked, guarded=False, **started):
    _, recipes = plan(ServerArgs(**{"model": "a", "device": "cpu", **started}))
    recipes = pickle.loads(pickle.dumps(recipes))  # as it reaches the supervisor
    return recipes.revise(recipes.own[0], asked, guarded)[1]


def test_each_entry_has_its_own_options_over_those_at_the_top(tmp_path):
    (chat, other), recipes = planned(TWO, tmp_path)
    assert (chat.model_name, chat.model.revision, chat.deployment.replicas) == ("chat", "1.10", 2)
    assert (other.model_name, other.model.revision, other.deployment.replicas) == ("b", None, 0)
    assert [each.group.scheduler.max_num_seqs for each in (chat, other)] == [7, 9]
    assert chat.doors == other.doors and chat.doors.port == 0
    _, later = recipes.revise(recipes.shared, {"model": "c"}, False)
    assert (later.model_name, later.group.scheduler.max_num_seqs) == ("c", 7)


def test_one_model_is_configured_as_it_always_was():
    args = ServerArgs("a", device="cpu", api_key="secret", tensor_parallel_size=2, num_threads=3)
    configs, recipes = plan(args)
    assert configs == [cluster_config(args)]
    assert recipes.shared == {"device": "cpu", "num_threads": 3}
    assert "secret" not in str(recipes.own)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models: a", "line 1: models is a list"),
        ("models: []", "line 1: models is a list"),
        ("models:\n  - a", "line 2: expected lines of `option: value`"),
        ("models:\n  - replicas: 2", "line 2: this entry of models has no `model`"),
        ("models:\n  - model: a\n    port: 1", "line 3: port is the same for the whole cluster"),
        ("models:\n  - model: a\n    api-key: k", "line 3: api_key is the same for the whole"),
        ("models:\n  - model: a\n    models: []", "line 3: models is the same for the whole"),
        ("models:\n  - model: a\n    replica: 1", "line 3: unknown option 'replica'; did you"),
        ("models:\n  - model: a\n    replicas: x", "line 3: replicas='x'"),
        ("models:\n  - model: a\n    model: b", "line 3: model is set twice"),
        ("models:\n  - model: a\n    replicas: 0", "models[0]: replicas=0 is for a server's"),
        ("model: a\nmodels:\n  - model: b", "model cannot be given beside models"),
    ],
)
def test_a_bad_list_is_refused_with_its_place(text, words, tmp_path):
    with pytest.raises(ConfigError, match=re.escape(words)):
        planned(text, tmp_path)


def test_an_engine_takes_no_list_and_no_two_models_share_a_name(tmp_path):
    configs, _ = planned(TWO.replace("model: b", "model: gpt-4"), tmp_path)
    with pytest.raises(ConfigError, match="'gpt-4' belongs to the model 'chat' already"):
        launch(*configs)
    (tmp_path / "c.yaml").write_text("models: [{model: a}]")
    with pytest.raises(ConfigError, match="unknown option 'models'"):
        read_config(tmp_path / "c.yaml", EngineArgs)


def test_a_name_keeps_the_options_that_a_deploy_leaves_out():
    started = {"served_model_name": ["x", "y"], "revision": "v1", "max_model_len": 99, "seed": 1}
    same = deploy({"served-model-name": "x", "max-num-seqs": 3, "seed": None}, **started)
    assert (same.model.model, same.model.revision, same.model.max_model_len) == ("a", "v1", 99)
    assert (same.group.scheduler.max_num_seqs, same.requests.seed) == (3, None)
    assert same.requests.served_model_names == ("x", "y")
    other = deploy({"model": "b", "served_model_name": "x", "max_model_len": "auto"}, **started)
    assert (other.model.model, other.model.revision, other.model.max_model_len) == ("b", None, None)


def test_a_deploy_on_gpus_needs_no_gpu_where_its_options_are_read():
    found = deploy({"model": "a"}, device="cuda", address="auto", max_num_batched_tokens=8192)
    assert (found.group.device.device, found.group.scheduler.max_num_batched_tokens) == (
        "cuda",
        8192,
    )


def test_files_are_read_and_folders_found_where_the_command_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    given = {"model": "weights", "chat_template": "t.jinja", "lora_modules": "sql=weights"}
    assert portable(given) == {
        "model": str(tmp_path / "weights"),
        "served_model_name": "weights",
        "chat_template": "{{ messages }}",
        "lora_modules": [f"sql={tmp_path / 'weights'}"],
    }
    for name in ("chat_template", "sys_prompt_file", "sys_schema_file"):
        with pytest.raises(ConfigError, match=f"{name}: a server reads no text file for a client"):
            deploy({"model": "a", name: "t.jinja"})


@pytest.mark.parametrize(
    "option",
    [{"trust_remote_code": True}, {"download_dir": "/srv"}, {"enable_log_requests": True}],
    ids=str,
)
def test_without_an_admin_key_a_deploy_reaches_no_further_than_the_start_did(option):
    with pytest.raises(ConfigError, match=f"{min(option)} reaches beyond the model"):
        deploy({"model": "a", **option}, guarded=True)
    assert deploy({"model": "a", **option}) == deploy({"model": "a"}, guarded=True, **option)


def test_trust_in_one_model_s_code_does_not_pass_to_another():
    with pytest.raises(ConfigError, match="trust_remote_code reaches beyond"):
        deploy({"model": "b", "served_model_name": "a"}, guarded=True, trust_remote_code=True)
