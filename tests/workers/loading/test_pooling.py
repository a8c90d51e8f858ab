"""What sentence-transformers' files say is what is computed, and the rest is refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from lockstep import LLM, ConfigError, ModelError
from lockstep.protos.config import LoraConfig, ModelConfig, SpeculativeConfig
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading.resolve import resolve_bundle, resolve_model
from tests.support.cpu.steps import randn
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.poolers import WIDTH, outputs_of, random_pooler, with_modules, write_json

MEAN = ("Pooling", {"pooling_mode_mean_tokens": True}, None)
NORMALIZE = ("Normalize", None, None)
TEXT = "Hello there, World"


def embedded(folder, text=TEXT, **options):
    engine = {name: options.pop(name) for name in ("pooler_config", "runner") if name in options}
    with LLM(folder, device="cpu", num_threads=1, **engine) as llm:
        [output] = llm.embed(text, **options)
    return torch.tensor(output.outputs.embedding), output.prompt_token_ids


def pooling_of(folder, **options):
    return describe(resolve_model(ModelConfig(str(folder), **options)).hf_config).pooling


def dense(inputs, outputs, activation, bias=True):
    tensors = {"linear.weight": 0.1 * randn(outputs, inputs)}
    tensors |= {"linear.bias": randn(outputs)} if bias else {}
    config = {"in_features": inputs, "out_features": outputs, "bias": bias}
    return "Dense", config | {"activation_function": f"torch.nn.modules.{activation}"}, tensors


def test_every_pool_then_dense_layers_and_norms():
    folder, model = random_pooler("bert")
    flags = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens")
    pools = {f"pooling_mode_{flag}": True for flag in (*flags, "max_tokens", "cls_token")}
    first, second = dense(6 * WIDTH, 20, "activation.Tanh"), dense(20, 9, "linear.Identity", False)
    norm = ("LayerNorm", {"dimension": 9}, {"norm.weight": randn(9), "norm.bias": randn(9, seed=1)})
    modules = [("Pooling", pools, None), first, ("Dropout", {}, None), second, norm, NORMALIZE]
    vector, ids = embedded(with_modules(folder, *modules))
    x, weights = outputs_of(model, ids), torch.arange(1, len(ids) + 1)[:, None]
    weighted = (x * weights).sum(0) / weights.sum()
    y = torch.cat([x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weighted, x[-1]])
    y = functional.linear(functional.linear(y, *first[2].values()).tanh(), *second[2].values())
    expected = functional.normalize(functional.layer_norm(y, (9,), *norm[2].values()), dim=0)
    torch.testing.assert_close(vector, expected, atol=1e-4, rtol=0)


def test_the_new_layout_with_prompts_that_the_pool_leaves_out():
    folder, model = random_pooler("bert")
    folder = with_modules(
        folder,
        ("Pooling", {"pooling_mode": ["mean", "cls"], "include_prompt": False}, None),
        package="sentence_transformers.sentence_transformer.modules.pooling",
        config_sentence_transformers={
            "prompts": {"query": "Q:", "document": ""},
            "default_prompt_name": "query",
            "truncate_dim": 60,
        },
        sentence_bert_config={"do_lower_case": True},
    )
    vector, ids = embedded(folder)
    assert ids == embedded(folder, "q:" + TEXT.lower(), prompt_name="document")[1]
    x = outputs_of(model, ids)[3:]
    torch.testing.assert_close(vector, torch.cat([x.mean(0), x[0]])[:60], atol=1e-4, rtol=0)


def test_a_dense_layers_weights_count_in_the_version():
    folder = with_modules(random_pooler("bert")[0], MEAN, dense(WIDTH, 8, "linear.Identity"))
    before = resolve_bundle(ModelConfig(str(folder))).version
    save_file(
        dense(WIDTH, 8, "")[2] | {"linear.bias": randn(8, seed=5)},
        folder / "2_Dense/model.safetensors",
    )
    assert resolve_bundle(ModelConfig(str(folder))).version != before


def test_the_files_set_the_usual_length_and_the_model_the_greatest():
    bare, _ = random_pooler("roberta")
    old = with_modules(bare, MEAN, sentence_bert_config={"max_seq_length": 64})
    new = with_modules(bare, MEAN, tokenizer_config={"model_max_length": 32})
    lengths = [resolve_model(ModelConfig(str(each))).max_model_len for each in (bare, old, new)]
    assert lengths == [200, 64, 32]
    assert resolve_model(ModelConfig(str(old), max_model_len=200)).max_model_len == 200


def test_the_task_comes_from_the_checkpoint_unless_the_runner_is_named():
    chat = tiny_checkpoint()
    embedder = with_modules(chat, MEAN)
    assert pooling_of(chat) is None and pooling_of(embedder, runner="generate") is None
    assert pooling_of(embedder).pooler.modes == ("mean",)
    assert pooling_of(chat, runner="pooling").pooler.modes == ("last",)
    changed = pooling_of(embedder, pooler_config={"pooling_type": "CLS", "normalize": True})
    assert changed.pooler.modes == ("first",) and changed.activates


def test_the_first_checkpoints_names_for_a_norm():
    folder = with_modules(random_pooler("bert")[0], MEAN)
    expected, weights = embedded(folder)[0], load_file(folder / "model.safetensors")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new_name, old_name in old.items():
        weights = {name.replace(new_name, old_name): x.clone() for name, x in weights.items()}
    save_file(weights, folder / "model.safetensors")
    assert torch.equal(embedded(folder)[0], expected)


def test_nomics_own_keys_describe_the_same_model():
    own = {"n_embd": 48, "n_inner": 80, "n_head": 4, "n_layer": 2, "n_positions": 202}
    own |= {"model_type": "nomic_bert", "vocab_size": 301, "activation_function": "swiglu"}
    own |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_scaling_factor": None}
    saved = json.loads((random_pooler("nomic_bert")[0] / "config.json").read_text())
    assert describe(own | {"architectures": ["NomicBertModel"]}) == describe(saved)


@pytest.mark.parametrize(
    ("modules", "files", "named"),
    [
        ([("Router", {}, None)], {}, "module 1: type=.*Router.* is not supported"),
        ([dense(WIDTH, 8, "linear.Identity")], {}, "module 1: type=.*Dense"),
        ([MEAN, NORMALIZE, dense(WIDTH, 8, "linear.Identity")], {}, "module 2: type=.*Normalize"),
        (
            [MEAN, dense(WIDTH, 8, "activation.Mish")],
            {},
            "2_Dense/config.json: activation_function",
        ),
        ([MEAN, (*dense(WIDTH, 8, "linear.Identity")[:2], None)], {}, "has no 2_Dense/model"),
        ([("Pooling", {"pooling_mode": "median"}, None)], {}, "pooling_mode='median'"),
        ([("Pooling", None, None)], {}, "has no 1_Pooling/config.json"),
        ([], {"modules": {}}, "modules.json must hold a list"),
        ([], {"modules": [{"type": "custom_st.Transformer"}]}, "custom_st.* its code is not run"),
        ([], {"modules": [{"type": "sentence_transformers.Transformer", "path": ".."}]}, "path="),
        ([MEAN], {"config_sentence_transformers": {"prompts": {"a": 1}}}, "prompts="),
        ([MEAN], {"config_sentence_transformers": {"default_prompt_name": "a"}}, "default_prompt"),
        ([MEAN], {"config_sentence_transformers": {"truncate_dim": 49}}, "at most 48"),
        ([MEAN], {"sentence_bert_config": {"max_seq_length": "long"}}, "max_seq_length='long'"),
    ],
)
def test_files_that_cannot_be_honoured_are_refused_by_name(modules, files, named):
    with pytest.raises(ModelError, match=named):
        pooling_of(with_modules(random_pooler("bert")[0], *modules, **files))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["BertForTokenClassification"]}, "ForTokenClassification"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type='alibi'"),
        ({"is_decoder": True}, "is_decoder"),
        ({"model_type": "t5"}, "model_type='t5' is not supported"),
        ({"model_type": "nomic_bert", "moe_every_n_layers": 2}, "moe_every_n_layers"),
    ],
)
def test_other_encoders_are_refused_by_name(change, named, tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "bert"} | change)
    with pytest.raises(ModelError, match=named):
        pooling_of(tmp_path)


def test_options_that_cannot_work_are_refused_by_name():
    folder = str(random_pooler("bert")[0])
    cases = {
        "runner='generate'": (ModelConfig(folder, runner="generate"), None),
        "enable_lora": (ModelConfig(folder, lora=LoraConfig()), None),
        "speculative_config": (ModelConfig(folder), SpeculativeConfig()),
        "pooler_config: step=1": (ModelConfig(folder, pooler_config={"step": 1}), None),
        "needs runner": (
            ModelConfig(str(tiny_checkpoint()), pooler_config={"dimensions": 2}),
            None,
        ),
    }
    for named, arguments in cases.items():
        with pytest.raises(ConfigError, match=named):
            resolve_bundle(*arguments)
