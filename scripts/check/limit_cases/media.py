"""The limits on pooled inputs and on pictures, and the models that they are tried on."""

import functools
import http.server
import threading

import torch
from limit_cases.cases import CONTEXT, GRPC, HTTP, MIB, Limit, phrases, prose
from PIL import Image

from tests.support.models.poolers import with_modules
from tests.support.pictures import asking, file_of, noise, url_part
from tests.support.together import models

WIDE = 4096  # values in a vector of the model "wide"
CHARS_PER_INPUT = 32
# tiktoken would download any encoding of its own. In this one, each byte is its own id.
_TIKTOKEN_PLUGIN = """
ranks = {bytes([byte]): byte for byte in range(256)}
encoding = {"name": "bytes", "pat_str": ".", "mergeable_ranks": ranks, "special_tokens": {}}
ENCODING_CONSTRUCTORS = {"bytes": lambda: encoding}
"""


def environment(folder):
    """With it, a server finds the plugin."""
    (folder / "tiktoken_ext").mkdir()
    (folder / "tiktoken_ext" / "each_byte.py").write_text(_TIKTOKEN_PLUGIN)
    return {"PYTHONPATH": str(folder)}


def entries(pictures_from):
    """For the config's `models`. Each is parked until its first case."""

    def entry(name, family, model=None, **options):
        files = {"model": str(model or models.checkpoint(family))}
        files["tokenizer"] = str(models.tokenizer(family))
        return {"served_model_name": name, "replicas": 0, "min_replicas": 0, **files, **options}

    dense = {"linear.weight": torch.ones(WIDE, 64) / 64, "linear.bias": torch.zeros(WIDE)}
    modules = ("Pooling", {}, None), ("Dense", {"out_features": WIDE}, dense)
    return [
        entry("embed", "bert", tiktoken_encoding="bytes"),
        entry("wide", "bert", with_modules(models.checkpoint("bert"), *modules)),
        entry(
            "eyes",
            "qwen3_vl",
            hf_overrides={"max_position_embeddings": CONTEXT},
            allowed_media_domains=pictures_from,
            mm_processor_kwargs={"max_pixels": 256 * 32 * 32},  # A strip needs many tokens.
            enable_lora=True,
        ),
    ]


class _Redirecting(http.server.BaseHTTPRequestHandler):
    """`/N` leads to `/N-1`, and `/0` is a picture."""

    def do_GET(self):
        left = int(self.path[1:].partition("?")[0])
        self.send_response(302 if left else 200)
        self.send_header("Location", f"/{left - 1}")
        self.end_headers()
        self.wfile.write(SMALL)

    def log_message(self, *_):
        pass


@functools.cache
def picture_host():
    """A server on loopback, which lasts as long as this process."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Redirecting)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


def embed(inputs, model="embed", **fields):
    body = {"model": model, "input": inputs, "truncate_prompt_tokens": 8, **fields}
    return "/v1/embeddings", body | {"encoding_format": "base64"}


def texts_of(chars):
    each, rest = divmod(chars - 16 * CHARS_PER_INPUT, 16)
    return embed([prose(each)] * 15 + [prose(each + rest)])


def rerank(count):
    return "/v2/rerank", {"model": "embed", "query": "Who?", "documents": phrases(count, 5)}


def pooling(name, limit, request, usual=None, field="input", **more):
    return Limit(
        name, limit, field, request, usual, grpc_field=field.replace("input", "inputs"), **more
    )


def show(*sources):
    messages = asking(*map(url_part, sources))
    return "/v1/chat/completions", {"model": "eyes", "messages": messages, "max_tokens": 1}


def picture(name, limit, sources, usual=None, **more):
    return Limit(name, limit, "messages", lambda size: show(*sources(size)), usual, **more)


def blank(width, height, dots=0):
    """A small file, however large its picture. No two with different `dots` are alike."""
    image = Image.new("1", (width, height))
    image.paste(1, (0, 0, dots, 1))
    return file_of(image)


def padded(size):
    return SMALL.ljust(size, b"\0")


def with_scans(count):
    return file_of(noise(8, 8), "JPEG") + b"\xff\xda" * (count - 1)


def of_pixels(pixels):
    whole, rest = divmod(pixels, 2**26)
    return [blank(8192, 8192, dots) for dots in range(whole)] + [blank(1, 1)] * rest


def url_of(chars):
    return [f"http://{picture_host()}/0?".ljust(chars, "a")]


SMALL = file_of(noise(8, 8))

LIMITS = [
    pooling("pooled inputs", 10_000, lambda n: embed(["Hi"] * n), 100),
    pooling("pooled values", 2**24 // WIDE, lambda n: embed(["Hi"] * n, "wide"), 100),
    pooling("pooled text", 4 * MIB, lambda n: embed([prose(n)]), 10_000, "input[0]", doors=HTTP),
    pooling("pooled characters", 32 * MIB, texts_of, 100_000, doors=HTTP),
    pooling("tiktoken's ids", 131_072, lambda n: embed([[97] * n]), 800, "input[0]", doors=HTTP),
    pooling("reranked documents", 10_000, rerank, 100, "documents", doors=HTTP),
    Limit("instruction", 65_536, "instruction", lambda n: embed(["Hi"], instruction=prose(n)), 200),
    picture("pictures", 256, lambda n: [SMALL] * n, 4),
    picture("picture bytes", 32 * MIB, lambda n: [padded(n)], 3 * MIB),
    # In a message, each picture's tags and lengths take 10 bytes.
    picture(
        "pictures' bytes",
        64 * MIB,
        lambda n: [padded(22 * MIB), padded(22 * MIB), padded(n - 44 * MIB - 30)],
        doors=GRPC,
        grpc_field="images",
    ),
    picture("picture pixels", 8192, lambda n: [blank(n, 8192)], stated=2**26),
    picture("picture side", 65_535, lambda n: [blank(n, 400)]),
    picture("pictures' pixels", 2**30, of_pixels, doors=HTTP),
    picture("picture scans", 1000, lambda n: [with_scans(n)], 10),
    picture("picture URL", 8192, url_of, 200),
    picture("picture redirects", 5, lambda n: [f"http://{picture_host()}/{n}"], doors=HTTP),
]
