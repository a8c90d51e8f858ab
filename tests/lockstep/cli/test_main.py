"""vLLM's spellings of flags."""

import pytest

from lockstep.cli.main import build_parser
from lockstep.options.args import ServerArgs
from lockstep.options.flags import options_of
from lockstep.protos.errors import ConfigError


def served(*words):
    return ServerArgs(**options_of(build_parser().parse_args(["serve", *words]), ServerArgs))


def test_the_keys_of_a_json_option_may_follow_a_dot():
    words = "--speculative-config.method ngram --speculative_config.prompt_lookup_max=3 "
    words += '--hf-overrides {"a":{"b":1}} --hf-overrides.a.c_d 1.5 '
    args = served(*(words + "--structured-outputs-config.backend guidance").split())
    assert args.speculative_config == {"method": "ngram", "prompt_lookup_max": 3}
    assert args.hf_overrides == {"a": {"b": 1, "c_d": 1.5}}
    with pytest.raises(ConfigError, match="llguidance is used"):
        served("--structured-outputs-config.x=1", "--structured-outputs-config.backend=auto")


@pytest.mark.parametrize("words", ["--port.a 1", "--hf-overrides. 1", "--hf-overrides.a"])
def test_any_other_dot_is_refused(words, capsys):
    with pytest.raises(SystemExit):
        served(*words.split())
    assert f"unrecognized argument {words.split()[0]};" in capsys.readouterr().err


def test_an_adapter_may_be_given_as_json():
    given = '{"name": "a", "path": "/x=y", "base_model_name": "m"}'
    assert served("--lora-modules", given, "b=z").lora_modules == ["a=/x=y", "b=z"]
    assert ServerArgs(lora_modules=[{"name": "a", "path": "x"}]).lora_modules == ["a=x"]
    for bad in ("{", '{"name": "a"}', '{"name": "a=b", "path": "x"}', given.replace("base", "")):
        with pytest.raises(ConfigError, match="lora_modules"):
            served("--lora-modules", bad)
