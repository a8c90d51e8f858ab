import argparse
import codecs
import dataclasses
import logging

import numpy as np
import pytest
import torch

from lockstep import AsyncEngineArgs, EngineArgs
from lockstep.cli.main import build_parser
from lockstep.options import vllm_args
from lockstep.options.args import Count, ServerArgs, option
from lockstep.options.configure import cluster_config
from lockstep.options.flags import add_flags, options_of
from lockstep.protos.config import LoraConfig, SpeculativeConfig
from lockstep.protos.errors import ConfigError
from lockstep.runtime.service import is_embedded
from lockstep.workers.rank.backends import build_kernels
from lockstep.workers.rank.host import HostShare


def configure(**options):
    return cluster_config(ServerArgs("m", **{"device": "cpu", **options}))


def from_flags(*words):
    return ServerArgs(**options_of(build_parser().parse_args(["serve", *words]), ServerArgs))


def leaves(config):
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        yield from leaves(value) if dataclasses.is_dataclass(value) else [field.name]


def test_no_option_is_dropped_on_its_way_to_the_configs():
    rewritten = {"rope_scaling", "served_model_name", "sys_prompt_file", "sys_schema_file"}
    rewritten |= {"enable_lora", "lora_modules", "max_loras", "max_lora_rank"}
    rewritten |= {"limit_mm_per_prompt", "language_model_only"}
    reached = {*leaves(configure()), *rewritten, "speculative_config", "models"}
    assert {field.name for field in dataclasses.fields(ServerArgs)} <= reached
    config = configure(rope_scaling={"factor": 2}, rope_theta=5.0, served_model_name="a")
    assert config.model.hf_overrides == {"rope_scaling": {"factor": 2}, "rope_theta": 5.0}
    assert config.requests.served_model_names == ("a",)
    assert configure().model.lora is None and configure(enable_lora=True).model.lora == LoraConfig()
    config = configure(lora_modules=["a=b/c"], max_loras=2, max_lora_rank=3)
    assert config.model.lora == LoraConfig(2, 3, (("a", "b/c"),))


def test_values_as_vllm_scripts_give_them():
    config = configure(
        dtype=torch.bfloat16,
        kv_cache_dtype="half",
        max_model_len=np.int64(99),
        quantization=None,
        enable_prefix_caching=None,
        data_parallel_size=3,
        tokenizer_mode="auto",
        enable_chunked_prefill=True,
    )
    assert (config.model.dtype, config.group.cache.kv_cache_dtype) == ("bfloat16", "float16")
    assert (config.model.max_model_len, config.deployment.replicas) == (99, 3)
    assert config.group.cache.enable_prefix_caching


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tensor_parallel_size", 0),
        ("tensor_parallel_size", 1.5),
        ("tensor_parallel_size", True),
        ("gpu_memory_utilization", float("nan")),
        ("dtype", "fp8"),
        ("load_format", "gguf"),
        ("max_logprobs", -2),
        ("port", 65536),
        ("metrics_prefix", "a b"),
        ("enforce_eager", "perhaps"),
        ("tool_call_parser", "nope"),
        ("chat_template", "missing.jinja"),
        ("speculative_config", {"method": "eagle"}),
        ("speculative_config", {"method": "draft_model"}),
        ("speculative_config", {"method": "eagle3"}),
        ("speculative_config", {"method": "mtp", "prompt_lookup_max": 3}),
        ("speculative_config", {"prompt_lookup_min": 5, "prompt_lookup_max": 3}),
        ("speculative_config", {"tokens": 3}),
        *((name, "something else") for name in vllm_args.FIXED),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        configure(**{name: value})


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(ConfigError, match="did you mean tensor_parallel_size"):
        EngineArgs("m", tensor_paralel_size=2)


def test_a_field_set_later_is_checked_at_start():
    args = AsyncEngineArgs(model="m")
    args.block_size = -1
    with pytest.raises(ConfigError, match="block_size"):
        cluster_config(args)


def test_hints_are_explained_in_the_log(caplog):
    with caplog.at_level(logging.INFO, "lockstep"):
        configure(gpu_memory_utilization=0.8, swap_space=4, enforce_eager=False, max_loras=2)
    assert "gpu_memory_utilization has no effect on a CPU" in caplog.text
    assert "swap_space has no effect" in caplog.text
    assert "without enable_lora" in caplog.text
    assert len(caplog.records) == 3


def test_pack_weights_reaches_the_kernels_or_is_explained(caplog):
    weight, host = torch.ones(64, 256, dtype=torch.bfloat16), HostShare()
    for pack_weights in (True, False):
        kernels = build_kernels(configure(pack_weights=pack_weights).group.device, "bfloat16", host)
        assert (kernels.pack(weight).nbytes < weight.nbytes) == pack_weights
    with caplog.at_level(logging.INFO, "lockstep"):
        configure(pack_weights=True, kernel_backend="reference")
    assert "pack_weights has no effect" in caplog.text


def test_the_key_is_never_shown(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_API_KEY", "sesame")
    assert configure().doors.api_key == "sesame"
    assert "sesame" not in repr(configure()) + repr(ServerArgs("m", api_key="sesame"))


def test_vllm_s_key_is_not_passed_over_in_silence(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    configure(api_key="own")
    assert not caplog.text
    configure()
    assert "LOCKSTEP_API_KEY" in caplog.text and "sesame" not in caplog.text


def test_older_speculation_arguments():
    config = configure(
        speculative_model="[ngram]", num_speculative_tokens=7, ngram_prompt_lookup_max=1
    )
    assert config.group.speculative == SpeculativeConfig("ngram", None, 7, 1, 1)


def test_vllm_s_short_forms_for_speculation():
    config = configure(spec_method="draft_model", spec_model="small", spec_tokens=7)
    assert config.group.speculative == SpeculativeConfig("draft_model", "small", 7)
    for name in ("mtp", "deepseek_mtp", "qwen3_next_mtp"):
        assert configure(spec_method=name).group.speculative == SpeculativeConfig("mtp")


def test_flags():
    args = from_flags(
        *("-tp", "2", "--max_model_len=64", "--no-enable-prefix-caching", "--swap-space", "4"),
        *("--served-model-name", "a", "b", "--allowed-origins", '["*"]', "-pp", "1"),
        *("--speculative-config", '{"method": "ngram"}', "--enable-chunked-prefill"),
    )
    assert (args.tensor_parallel_size, args.max_model_len) == (2, 64)
    assert (args.served_model_name, args.allowed_origins) == (["a", "b"], ["*"])
    assert args.speculative_config == {"method": "ngram"}
    assert not args.enable_prefix_caching


def test_a_script_can_take_the_flags_itself():
    parser = AsyncEngineArgs.add_cli_args(argparse.ArgumentParser())
    args = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", "m", "--seed", "3"]))
    assert args == AsyncEngineArgs("m", seed=3)


def test_a_script_reads_defaults_and_keeps_its_own_config_flag():
    parser = argparse.ArgumentParser()
    parser.set_defaults(model="m")
    EngineArgs.add_cli_args(parser).add_argument("--config")
    given = parser.parse_args(["--config", "its-own.toml", "--data-parallel-size", "2"])
    assert (given.tokenizer, given.tensor_parallel_size) == (None, 1)
    assert EngineArgs.from_cli_args(given) == EngineArgs("m", replicas=2)


def test_a_script_s_own_defaults_hold_even_if_they_are_zero_or_false():
    parser = argparse.ArgumentParser()
    parser.set_defaults(seed=0, enable_prefix_caching=False)
    args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(parser).parse_args([]))
    assert (args.seed, args.enable_prefix_caching) == (0, False)


@pytest.mark.parametrize(
    ("text", "tokens"), [("32k", 32_000), ("32K", 32_768), ("4.1k", 4100), ("-1", None)]
)
def test_a_length_as_vllm_spells_it(text, tokens):
    args = from_flags("--max-model-len", text, "--enable-chunked-prefill=True")
    assert args.max_model_len == tokens


def test_neither_name_of_an_option_hides_the_other(tmp_path):
    (tmp_path / "c.yaml").write_text("data-parallel-size: 2")
    assert from_flags("--config", str(tmp_path / "c.yaml"), "-dp", "4").replicas == 4
    with pytest.raises(ConfigError, match="another name"):
        EngineArgs("m", replicas=4, data_parallel_size=2)


@pytest.mark.parametrize("name", sorted(vllm_args.SWITCHES & vllm_args.HINTS.keys()))
def test_a_hint_that_takes_no_value_leaves_the_next_word(name):
    flag = "--" + name.replace("_", "-")
    script = EngineArgs.add_cli_args(argparse.ArgumentParser())
    script.add_argument("word")
    assert script.parse_args([flag, "m"]).word == "m"
    for words in ([flag], [f"--{name}"], [flag, "True"], [f"{flag}=true"]):
        given = build_parser().parse_args(["serve", *words, "m"])
        assert (given.model_tag, getattr(given, name)) == ("m", True)


def test_every_fixed_choice_of_yes_or_no_is_a_switch():
    fixed = vllm_args.FIXED.items()
    truths = {name for name, (values, _) in fixed if any(type(v) is bool for v in values)}
    assert truths == vllm_args.SWITCHES & vllm_args.FIXED.keys()


@pytest.mark.parametrize(
    "words", ["--enable-prefix-caching False", "--enable_prefix_caching=false"]
)
def test_a_switch_may_be_given_its_value(words):
    assert from_flags(*words.split()).enable_prefix_caching is False


def test_a_flag_after_two_dashes_is_a_word():
    assert build_parser().parse_args(["generate", "--", "--top_p"]).prompt == "--top_p"


def test_an_older_argument_does_not_hide_a_bad_newer_one():
    with pytest.raises(ConfigError, match="speculative_config"):
        from_flags("--speculative-config", "[1]", "--num-speculative-tokens", "2")


def test_a_file_overrides_the_inline_system_prompt(tmp_path):
    (tmp_path / "p").write_bytes(codecs.BOM_UTF8 + b"Be\r\nbrief.")
    schema = "{__SYS_PROMPT} {__USR_PROMPT}"
    config = configure(sys_prompt="x", sys_prompt_file=tmp_path / "p", sys_schema=schema)
    assert config.requests.sys_prompt == "Be\nbrief."


def test_stages_multiply_the_ranks():
    staged = {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "device": "cpu"}
    assert cluster_config(EngineArgs("m", **staged)).group.ranks == 6


def parts(config):
    yield config
    for value in vars(config).values():
        if dataclasses.is_dataclass(value):
            yield from parts(value)


PARTS = [type(part) for part in parts(configure(enable_lora=True))][1:]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
def test_a_new_option_takes_two_edits(part, monkeypatch, tmp_path):
    @dataclasses.dataclass(init=False, repr=False)
    class Args(ServerArgs):
        lookahead: Count = option(1, "a new option")

    @dataclasses.dataclass(frozen=True)
    class Part(part):
        lookahead: int = 1

    monkeypatch.setattr(f"lockstep.protos.config.{part.__name__}", Part)
    parser = argparse.ArgumentParser()
    add_flags(parser, Args)
    assert "a new option" in parser.format_help()
    (file := tmp_path / "serve.yaml").write_text("lookahead: 7")
    for words in (["--lookahead", "7"], ["--config", str(file)]):
        args = Args(
            "m", device="cpu", enable_lora=True, **options_of(parser.parse_args(words), Args)
        )
        assert [p.lookahead for p in parts(cluster_config(args)) if type(p) is Part] == [7]
    with pytest.raises(ConfigError, match="lookahead=0"):
        Args(lookahead=0)


def test_an_option_and_its_config_field_have_one_default():
    options = {field.name: field.default for field in dataclasses.fields(ServerArgs)}
    for field in (field for part in PARTS for field in dataclasses.fields(part)):
        if options.get(field.name) not in (None, "", "auto"):  # these three are resolved later
            assert field.default == options[field.name], field.name


def test_audits_are_refused_wherever_bits_change_with_the_batch():
    cuda = {"device": "cuda", "address": "auto", "max_num_batched_tokens": 64}
    assert configure(audit_fraction=0.5, deterministic=True, **cuda).group.audit_fraction == 0.5
    for options, words in (
        (cuda, "--deterministic"),
        ({"kernel_backend": "reference"}, "reference"),
    ):
        with pytest.raises(ConfigError, match=f"audit_fraction.*{words}"):
            configure(audit_fraction=0.5, **options)
    for fraction in (-0.1, 1.1, float("nan")):
        with pytest.raises(ConfigError, match="audit_fraction"):
            configure(audit_fraction=fraction)


def test_audits_make_even_one_rank_a_cluster():
    assert is_embedded(EngineArgs("m")) and not is_embedded(EngineArgs("m", audit_fraction=0.01))
