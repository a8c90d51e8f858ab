"""The hub's own client against a small hub on loopback."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.loading import version
from lockstep.workers.loading.resolve import resolve_bundle, resolve_model
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.decoding import Driver

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        hub.requests.append((self.command, self.path))
        _, _, repo, _, revision, filename = self.path.split("/", 5)
        commit = hub.main if revision == "main" else revision
        if repo == "gated":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if repo == "barred":
            return self.reply(403, {})
        if repo != "tiny":
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        path = hub.commits[commit] / filename
        if not path.exists():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": etag}, body)

    do_GET = do_HEAD

    def reply(self, status, headers, body=b""):
        if self.server.hub.is_mirror and status != 200:
            headers = {}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    first = shutil.copytree(tiny_checkpoint(), tmp_path / "first")
    (first / "pytorch_model.bin").write_text("the same weights in another format")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    commits = {FIRST: first, SECOND: tiny_checkpoint(seed=1)}
    server.hub = SimpleNamespace(commits=commits, main=FIRST, requests=[], cache=tmp_path / "cache")
    server.hub.is_mirror = False
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def resolve(hub, name="org/tiny", **config):
    return resolve_bundle(ModelConfig(name, download_dir=str(hub.cache), **config))


def logits(model):
    return Driver(model, ReferenceKernels(), length=4).feed([5, 6, 7])


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    bundle = resolve(hub)
    fetched = {path.rsplit("/", 1)[1] for method, path in hub.requests if method == "GET"}
    assert fetched == {path.name for path in tiny_checkpoint().iterdir()}
    hub.requests.clear()
    assert resolve(hub) == bundle
    logits(bundle.model)
    assert hub.requests == [("HEAD", "/org/tiny/resolve/main/config.json")]


def test_a_mirror_whose_errors_have_no_headers_serves_a_cold_cache(hub, caplog):
    hub.is_mirror = True
    assert logits(resolve(hub).model).isfinite().all()
    assert "cached files" not in caplog.text
    with pytest.raises(ModelError, match="org/tinny is neither a folder nor a hub model"):
        resolve(hub, "org/tinny")


def test_a_rank_on_a_bare_host_fetches_the_pinned_commit(hub):
    model = resolve(hub).model
    assert model.config.revision == FIRST
    hub.main = SECOND
    shutil.rmtree(hub.cache)
    assert torch.equal(logits(model), logits(resolve_model(ModelConfig(str(tiny_checkpoint())))))
    assert not torch.equal(logits(model), logits(resolve(hub).model))


def test_the_tokenizer_may_have_its_own_revision(hub):
    (hub.commits[FIRST] / "chat_template.jinja").write_text("first")
    assert resolve(hub, revision=SECOND).tokenizer.chat_templates["default"] != "first"
    bundle = resolve(hub, revision=SECOND, tokenizer_revision=FIRST)
    assert bundle.model.config.revision == SECOND
    assert bundle.tokenizer.chat_templates["default"] == "first"


def test_the_cache_serves_offline(hub, monkeypatch):
    bundle = resolve(hub)
    shutil.rmtree(next(hub.cache.glob("*/.no_exist")))  # as when another tool filled the cache
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert resolve(hub) == bundle
    assert logits(bundle.model).isfinite().all()
    with pytest.raises(ModelError, match=r"org/other: the cache has no .*HF_HUB_OFFLINE"):
        resolve(hub, "org/other")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("org/gated", {}, "org/gated is gated"),
        ("org/barred", {}, "org/barred: .*HTTP 403"),
        ("org/tinny", {}, "org/tinny is neither a folder nor a hub model"),
        ("org/sub/tiny", {}, "org/sub/tiny is neither a folder nor a hub model"),
        ("org/tiny", {"revision": "v9"}, "org/tiny has no revision 'v9'"),
        ("org/tiny", {"tokenizer": "org/tinny"}, "org/tinny is neither"),
    ],
)
def test_a_model_that_cannot_be_had_is_a_one_line_error(hub, name, config, message):
    with pytest.raises(ModelError, match=message) as raised:
        resolve(hub, name, **config)
    assert "\n" not in str(raised.value)
    assert not [path for _, path in hub.requests if path.endswith(".safetensors")]


def test_hub_weights_have_their_folder_s_version(hub):
    in_a_folder = resolve_bundle(ModelConfig(str(tiny_checkpoint()))).version
    assert resolve(hub).version == in_a_folder
    hub.main = SECOND
    assert resolve(hub).version != in_a_folder


def test_a_damaged_blob_is_refused_by_launcher_and_group_and_deleting_it_mends_it(hub):
    bundle = resolve(hub)
    blob = next(hub.cache.glob("*/snapshots/*/model.safetensors")).resolve()
    data = bytearray(blob.read_bytes())
    data[-1] ^= 1
    blob.with_name("new").write_bytes(data)
    blob.with_name("new").replace(blob)
    with pytest.raises(ModelError, match=f"damaged.*Delete {blob},"):
        resolve(hub)
    with pytest.raises(ModelError, match="damaged"), version.proving_version(bundle):
        pass
    blob.unlink()
    with version.proving_version(bundle):
        pass
    assert resolve(hub).version == bundle.version


def test_hub_weights_are_read_once_in_a_start(hub, monkeypatch):
    bundle = resolve(hub)
    monkeypatch.setattr(version, "_READ", {})  # a rank is another process
    monkeypatch.setattr(version, "_read_digest", lambda *_: pytest.fail("a file was hashed"))
    with version.proving_version(bundle):
        pass
