import hashlib
import logging
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.cluster.doors.access.keys import digest_of
from lockstep.cluster.supervision.tenants import TenantWatch
from lockstep.options.args import ServerArgs
from lockstep.options.configure import cluster_config
from lockstep.options.tenants_file import MAX_TENANTS, TenantsFile
from lockstep.protos.errors import ConfigError, UnavailableError
from lockstep.protos.tenants import Tenant
from tests.support.fuzzing import fuzz
from tests.support.spoiling import damaged

KEY = "sk-secret"
VERSION_1 = f"""\
version: 1
tenants:
  - {{name: search, key: "{KEY}", weight: 3, max-concurrent-requests: 64,
     tokens-per-minute: 200_000, best-priority: -1, models: [chat]}}
  - name: 007
    key: [010, "*next"]
    key_sha256: {hashlib.sha256(b"third").hexdigest().upper()}
    models: embed
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_read_as_it_was_written(path, encoding):
    path.write_text(VERSION_1, encoding, newline="\r\n")
    search = Tenant("search", 3.0, 64, 200_000, -1, ("chat",))
    other = Tenant("007", best_priority=0, models=("embed",))
    expected = {KEY: search, "010": other, "*next": other, "third": other}
    assert TenantsFile(path).read().by_digest == {digest_of(k): t for k, t in expected.items()}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (f"{{key: {KEY}}}", "needs a name"),
        ("{name: b}", "needs a key"),
        ("{name: b, key: }", "key needs a value"),
        (f"{{name: b, key: '{KEY} '}}", "no spaces"),
        (f"{{name: b, key:{KEY}}}", "unknown field"),
        (f"{{name: b, {KEY}}}", "unknown field"),
        (f"{{name: b, key: *{KEY}}}", "alias"),
        (f"{{name: b, key: !{KEY}!x }}", "tag"),
        (f"{{name: b, key-sha256: {KEY}}}", "64 hexadecimal"),
        (f"{{name: b, key-sha256: {hashlib.sha256().hexdigest()}}}", "empty key"),
        (f"{{name: b, key: x, weight: {KEY}}}", "weight must be"),
        ("{name: b, key: x, weight: 0}", "weight must be"),
        ("{name: b, key: x, weight: nan}", "weight must be"),
        ("{name: b, key: x, tokens-per-minute: 1.5}", "whole number"),
        ("{name: b, key: x, wieght: 2}", "did you mean weight"),
        ("{name: b, key: x, models: }", "models needs a value"),
        (f"{{name: b, key: x, key: {KEY}}}", "set twice"),
        ("{name: a, key: x}", "has this name"),
        ("{name: b, key: first}", "has this key"),
        ("{name: b, key: boss}", "--admin-key"),
        ("{name: default, key: x}", "own keys"),
        ('{name: "b\\nc", key: x}', "printable"),
        (KEY, "expected `field: value`"),
    ],
)
def test_a_bad_entry_is_refused_by_its_line_and_shows_no_key(path, entry, words):
    path.write_text(f"tenants:\n  - {{name: a, key: first}}\n  - {entry}\n")
    with pytest.raises(ConfigError, match="line 3") as refusal:
        TenantsFile.beside(str(path), None, "boss").read()
    assert words in str(refusal.value) and KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("tenants:\n", "a list"),
        ("tenants:\n\t- name: a\n", r"line 2: found character '\\t'"),
        ("version: 2\nteams: []\n", "only version 1"),
        ("tenants: [" + "x," * (MAX_TENANTS + 1) + "]", f"over {MAX_TENANTS}"),
    ],
    ids=["empty", "cut short", "a tab", "later", "too many"],
)
def test_a_bad_file_stops_the_start(path, text, words):
    path.write_text(text)
    with pytest.raises(ConfigError, match=words):
        cluster_config(ServerArgs("m", device="cpu", tenants=path))


def test_no_key_shows_in_the_options_or_the_config(path, monkeypatch):
    path.write_text(VERSION_1)
    monkeypatch.setenv("LOCKSTEP_ADMIN_KEY", "sk-boss")
    args = ServerArgs("m", device="cpu", tenants=path, api_key="sk-api")
    config = cluster_config(args)
    assert config.doors.admin_key == "sk-boss"
    assert "sk-" not in repr((args, config, ServerArgs(admin_key="sk-boss")))
    with pytest.raises(ConfigError) as refusal:
        ServerArgs(admin_key=["sk-boss"])
    assert "sk-" not in str(refusal.value)


def test_a_change_is_followed_once_it_keeps_still_and_a_broken_file_changes_nothing(path, caplog):
    def write(*names):
        path.write_text("tenants:\n" + "".join(f"- {{name: {n}, key: k{n}}}\n" for n in names))

    def apply(table):
        if faults:
            raise faults.pop()
        applied.append([tenant.name for tenant in table.tenants])

    def poll(times=3):
        for _ in range(times):
            watch.poll()

    write("a")
    source, applied, faults = TenantsFile(path), [], []
    watch = TenantWatch(source, source.read(), apply)
    poll()
    write("a", "b")  # an editor is half way
    poll(1)
    write("a", "b", "c")
    poll()
    assert applied == [["a", "b", "c"]]
    for spoil in (lambda: write("a", "a"), path.unlink, lambda: os.mkfifo(path)):
        spoil()
        poll()
    assert len(applied) == 1
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 3
    path.unlink()
    write("d")
    faults.append(UnavailableError("the router is lost"))
    poll()
    assert applied[1:] == [["d"]]


YAML_PIECES = st.sampled_from(
    [
        *(bytes([byte]) for byte in b"[]{},:-#&*!|>'\"?%@`\n\t \\\0\xff"),
        *(b"&a ", b"*a", b"<<: ", b": ", b"\n  - ", b"\n---\n", b"\\ud800", b"1e999", b".nan"),
        *(b"!!binary ", b"!!set ", b"null", b"9" * 5000, b"[" * 70, b"key: ", b"name: "),
    ]
)


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "tenants.yaml"


@fuzz(examples=100)
@given(damaged(VERSION_1.encode(), YAML_PIECES))
def test_a_damaged_file_is_read_or_refused_by_its_name_and_shows_no_key(fuzzed, content):
    fuzzed.write_bytes(content)
    try:
        table = TenantsFile(fuzzed).read()
    except ConfigError as error:
        assert str(fuzzed) in str(error) and "secret" not in str(error)
    else:
        assert digest_of("") not in table.by_digest
        for tenant in table.by_digest.values():
            assert tenant.name.isprintable() and 0.001 <= tenant.weight <= 1e6
