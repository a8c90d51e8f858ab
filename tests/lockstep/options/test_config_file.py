"""Config files as people write them: their options, or an error that gives the line."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import ConfigError
from lockstep.cli.main import build_parser
from lockstep.options import config_file, vllm_args
from lockstep.options.args import ServerArgs
from lockstep.options.config_file import read_config
from lockstep.options.flags import options_of
from lockstep.options.kinds import option_types
from tests.support.fuzzing import fuzz


def from_flags(*words):
    return ServerArgs(**options_of(build_parser().parse_args(["serve", *words]), ServerArgs))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "c.yaml"

    def read(text):
        path.write_text(text, encoding="utf-8")
        return ServerArgs(**read_config(path, ServerArgs))

    return read


CONFIG = "model: 1.10\ntensor-parallel-size: 2\napi_key: 0123\nenforce_eager: yes\nport: 80\n"


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r").rstrip().encode(),
    ],
)
def test_a_config_file_however_it_was_saved(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    args = from_flags("--config", str(tmp_path / "c.yaml"), "-tp", "3")
    expected = {"api_key": "0123", "enforce_eager": True, "port": 80}
    assert args == ServerArgs("1.10", tensor_parallel_size=3, **expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"seed: 1\nprot: 2\n", "line 2: unknown option 'prot'; did you mean port"),
        (b"max-model-len: 1\nmax_model_len: 2\n", "line 2: max_model_len is set twice"),
        (b"\nreplicas: many\n", "line 2: replicas='many'"),
        (b"seed: 1\n\tport: [\n", "line 2"),
        (b"seed:\xc2\xa01\nport: 2\n", "line 1 has the special space U.00A0"),
        (b"seed: 1\nhf-overrides: '{'\n", "line 2: hf_overrides cannot be read"),
        (b"seed: 1\ndetach: !!bool perhaps\n", "line 2: detach cannot be read"),
        (b'seed: 1\nname: "\\UFFFFFFFF"\n', "line 2: a bad escape"),
        (b"seed: 1\nname: \x07\n", "line 2: .* U.0007"),
        (b"seed: 1\nself: 1\n", "line 2: unknown option 'self'"),
        (b"new-option: 1\nversion: 2\n", "line 2: the file has format 2 .* upgrade"),
        (b"version: 0.1.0\n", "line 1: version is that of the file's format"),
        (b"- a\n", "expected lines of"),
        (b"seed: 1\nname: caf\xe9\n", "line 2: save the file as UTF-8"),
    ],
)
def test_a_bad_config_file_names_its_line(tmp_path, data, message):
    (tmp_path / "c.yaml").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        from_flags("--config", str(tmp_path / "c.yaml"))


def test_values_are_not_guessed_at(read):
    args = read(
        "revision: 2024-13-45\nserved-model-name: [1.10, no, 2024]\n"
        "hf-overrides: {rope_theta: 1e6, made: 2024-01-02}\n"
    )
    assert (args.revision, args.served_model_name) == ("2024-13-45", ["1.10", "no", "2024"])
    assert args.hf_overrides == {"rope_theta": 1e6, "made": "2024-01-02"}
    assert read("---\n# nothing yet\n") == ServerArgs()


def test_format_1():
    """The file stands for those that users keep. Never change it."""
    path = Path(__file__).parents[1] / "formats" / "serve_1.yaml"
    assert ServerArgs(**read_config(path, ServerArgs)) == ServerArgs(
        "org/model",
        revision="1.10",
        served_model_name=["chat", "default"],
        tensor_parallel_size=2,
        replicas=3,
        max_model_len=32_768,
        gpu_memory_utilization=0.85,
        enable_prefix_caching=False,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
        hf_overrides={"rope_theta": 1e6},
        allowed_origins="https://example.com",
        port=8080,
    )


def test_the_limits_from_both_sides(read, monkeypatch):
    def nested(levels):
        return "hf-overrides: " + "{a: " * (levels - 2) + "1" + "}" * (levels - 2)

    assert read(nested(config_file.MAX_DEPTH)).hf_overrides
    with pytest.raises(ConfigError, match=r"line 1: .* nested"):
        read(nested(config_file.MAX_DEPTH + 1))
    monkeypatch.setattr(config_file, "MAX_VALUES", 11)
    assert read("hf-overrides: {a: &a [1, 2], b: *a}").hf_overrides == {"a": [1, 2], "b": [1, 2]}
    with pytest.raises(ConfigError, match="over 11 values"):
        read("hf-overrides: {a: &a [1, 2, 3], b: *a}")


KEYS = st.sampled_from([*option_types(ServerArgs), *vllm_args.NAMES, "version", "? [a]", "<<"])
PIECES = st.sampled_from(
    [
        *"[]{},:-#&*!|>'\"?%\n\t =~",
        *("&a ", "*a", "<<: ", ": ", "\n  ", "- ", "\\u", "d800", "0x_", "1e999", ".nan", "1:30"),
        *("2024-13-45", "yes", "1", "32k", "!!int ", "!!float ", "!!bool ", "!!set ", "!!binary "),
    ]
)
VALUES = st.lists(PIECES | st.text(max_size=3), max_size=8).map("".join)


@fuzz(examples=100)
@given(st.lists(st.tuples(KEYS, VALUES), max_size=3))
def test_any_file_is_read_or_refused_by_name(read, lines):
    try:
        read("".join(f"{key}: {value}\n" for key, value in lines))
    except ConfigError as error:
        assert "c.yaml" in str(error) or any(key in str(error) for key, _ in lines)
