"""URLs and paths open only where they are allowed. Every server and folder here is the test's."""

import asyncio
import gzip
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from lockstep.cluster.requests.media import limits
from lockstep.options.args import EngineArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.errors import ConfigError
from tests.support.pictures import file_of, noise

IMAGE = noise()
DATA = file_of(IMAGE)


async def answer(request):
    match request.match_info["name"]:
        case "picture":
            return web.Response(body=DATA)
        case "to":
            return web.Response(status=302, headers={"Location": request.query["url"]})
        case "loop":
            return web.Response(status=307, headers={"Location": "/loop"})
        case "packed":
            return web.Response(body=gzip.compress(DATA), headers={"Content-Encoding": "gzip"})
        case "declared" | "endless" | "stalled" as name:
            reply = web.StreamResponse(
                headers={"Content-Length": str(2**40)} if name == "declared" else {}
            )
            await reply.prepare(request)
            while name == "endless":
                await reply.write(bytes(4096))
                await asyncio.sleep(0)
            await asyncio.Event().wait()
    raise web.HTTPNotFound


@pytest.fixture
async def servers():
    """Two, each with its `host` and port, its `url`, and the paths that it was `asked` for."""

    async def start():
        async def note(request):
            server.asked.append(request.path)
            return await answer(request)

        app = web.Application()
        app.router.add_get("/{name}", note)
        server = TestServer(app, host="127.0.0.1")
        await server.start_server()
        server.asked, server.domain = [], f"127.0.0.1:{server.port}"
        server.base = f"http://{server.domain}"
        return server

    both = [await start(), await start()]
    yield both
    for server in both:
        await server.close()


async def test_no_url_and_no_path_is_opened_by_default(model, servers, tmp_path):
    (path := tmp_path / "a.png").write_bytes(DATA)
    url = f"{servers[0].base}/picture"
    assert "--allowed-media-domains" in await model().refusal(url)
    assert "--allowed-local-media-path" in await model().refusal(path.as_uri())
    # Neither flag opens what the other is for.
    assert "--allowed-media-domains" in await model(allowed_local_media_path="/").refusal(url)
    served = model(allowed_media_domains=(servers[1].domain,))
    assert "--allowed-local-media-path" in await served.refusal(path.as_uri())
    assert not servers[0].asked


async def test_an_allowed_host_is_fetched_from_through_its_redirects(model, servers):
    one, other = servers
    urls = [f"{one.base}/picture", f"{one.base}/to?url=/picture"]
    urls += [DATA, f"{one.base.upper()}/to?url={other.base}/picture"]
    for allowed in (("127.0.0.1",), (one.domain, other.domain)):
        tiles = await model(allowed_media_domains=allowed).tiles(*urls)
        assert [tile.pixels for tile in tiles] == [IMAGE.tobytes()] * 4


async def test_nothing_leads_to_a_host_that_is_not_allowed(model, servers, tmp_path):
    allowed, other = servers
    (path := tmp_path / "a.png").write_bytes(DATA)
    served = model(allowed_media_domains=(allowed.domain,), allowed_local_media_path=str(tmp_path))
    for url in (
        f"{other.base}/picture",
        f"http://localhost:{allowed.port}/picture",
        f"http://{allowed.domain}@{other.domain}/picture",
        f"http://{other.domain}#@{allowed.domain}/picture",
        f"http://{other.domain}\\@{allowed.domain}/absent",
        f"{allowed.base}/to?url={other.base}/picture",
        f"{allowed.base}/to?url=//{other.domain}/picture",
        f"{allowed.base}/to?url={path.as_uri()}",
        f"{allowed.base}/to?url=http://[",
        "http://",
    ):
        assert (await served.refusal(url)).startswith("messages[0].content[0] "), url
    assert not other.asked and "/picture" not in allowed.asked
    await served.refusal(f"{allowed.base}/picture", f"{other.base}/picture")
    assert "/picture" not in allowed.asked


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent", "it answered 404"),
        ("loop", "redirects more than 5 times"),
        ("packed", "is not a JPEG"),
        ("declared", "has over 100000 bytes"),
        ("endless", "has over 100000 bytes"),
        ("stalled", "it took over 0.05 s"),
    ],
)
async def test_a_fetch_is_bounded(model, servers, monkeypatch, name, words):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    if name == "stalled":
        monkeypatch.setattr(limits, "FETCH_TIMEOUT_S", 0.05)
    served = model(allowed_media_domains=(servers[0].domain,))
    message = await served.refusal(DATA, f"{servers[0].base}/{name}?key=secret")
    assert message.startswith("messages[0].content[1] ") and words in message
    assert "secret" not in message


async def test_only_files_under_the_folder_are_read(model, tmp_path, monkeypatch):
    inside, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "é 1.png").write_bytes(DATA)
    (inside / "near").symlink_to(inside / "é 1.png")
    (inside / "far").symlink_to(outside / "é 1.png")
    (inside / "door").symlink_to(outside)
    (tmp_path / "named").symlink_to(inside)
    os.mkfifo(inside / "pipe")
    served, base = model(allowed_local_media_path=str(tmp_path / "named")), inside.as_uri()
    assert len(await served.tiles((inside / "é 1.png").as_uri(), f"{base}/near")) == 2
    ends = ["far", "door/é 1.png", "door/absent", "pipe", "", "a%00b"]
    ends += ["../media-private/é 1.png", "%2e%2e/media-private/é 1.png"]
    urls = [*(f"{base}/{end}" for end in ends), f"file://elsewhere{inside}/near"]
    refusal = "messages[0].content[0] is not a file under --allowed-local-media-path"
    assert [await served.refusal(url) for url in urls] == [refusal] * len(urls)
    assert "cannot be opened: No such file" in await served.refusal(f"{base}/absent")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100)
    assert "has over 100 bytes" in await served.refusal(f"{base}/near")


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"allowed_media_domains": d}
            for d in ("*", "*.a.example", "https://a.example", "a:99999")
        ),
        {"allowed_local_media_path": __file__},
        *({"limit_mm_per_prompt": v} for v in ({"images": 1}, {"image": -1}, {"image": 4097})),
    ],
)
def test_an_option_that_cannot_be_used_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        cluster_config(EngineArgs("m", device="cpu", **options))


def test_vllms_forms_of_the_limit_are_read():
    def limit(**options):
        return cluster_config(EngineArgs("m", device="cpu", **options)).model.max_pictures

    assert limit() == 256 and limit(language_model_only=True) == 0
    assert limit(limit_mm_per_prompt={"image": 3, "video": 0}) == 3
    assert limit(limit_mm_per_prompt={"image": {"count": 5, "width": 512}}) == 5
