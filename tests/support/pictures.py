"""Picture files, and scripted models that take pictures as each family does."""

import base64
import dataclasses
import functools
import io
import struct
import zlib

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from lockstep.protos.config import ModelConfig
from lockstep.protos.pictures import VisionSpec
from tests.support.backends import byte_level_tokenizer, scripted_bundle

PICTURE_TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>"),
]


@dataclasses.dataclass(frozen=True)
class Family:
    """A small tower's shapes, with its processor's settings."""

    token: str
    written: str  # what its chat template writes for a picture
    patch_size: int
    merge: int
    side: int | None
    settings: dict


QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
FAMILIES = {
    "smolvlm": Family(
        "<image>",
        "<image>",
        8,
        2,
        32,
        {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen2_5_vl": Family(
        "<|image_pad|>", QWEN, 14, 2, None, {"min_pixels": 56 * 56, "max_pixels": 40 * 28 * 28}
    ),
    "qwen3_vl": Family(
        "<|image_pad|>",
        QWEN,
        16,
        2,
        None,
        {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 49_152}},
    ),
    "gemma3": Family(
        "<image_soft_token>",
        "<start_of_image>",
        8,
        3,
        48,
        {"size": {"height": 48, "width": 48}, "do_pan_and_scan": None},
    ),
    "gemma4": Family(
        "<|image|>", "<|image|>", 4, 3, None, {"patch_size": 4, "max_soft_tokens": 70}
    ),
}


def picture_template(written, roles=("user", "system", "assistant", "tool")):
    """It reads a list of parts in these roles, and prints any other role's content as it is."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.content is string or m.role not in {list(roles)} %}}{{{{ m.content }}}}"
        "{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{written}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@functools.cache
def picture_tokenizer():
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens(PICTURE_TOKENS)
    return tokenizer


def picture_bundle(name="qwen2_5_vl", template=None, max_model_len=8192, **config):
    """A scripted model with a tower. `config` goes to its `ModelConfig`."""
    family, tokenizer = FAMILIES[name], picture_tokenizer()
    template = template or picture_template(family.written)
    bundle = scripted_bundle(tokenizer, chat_template=template, max_model_len=max_model_len)
    settings = family.settings | config.get("mm_processor_kwargs", {})
    token_id = tokenizer.token_to_id(family.token)
    spec = VisionSpec(name, token_id, family.patch_size, family.merge, family.side, 4096, settings)
    model = dataclasses.replace(bundle.model, config=ModelConfig("scripted", **config), vision=spec)
    return dataclasses.replace(bundle, model=model)


def noise(width=56, height=56, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def file_of(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def url_part(source):
    """OpenAI's part for a URL, or for a file's bytes."""
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts, role="user"):
    """A conversation of one message. A part may be its text."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": role, "content": content}]


def declaring(form, width, height):
    """A small file whose header declares a picture of this size."""
    data = bytearray(file_of(noise(8, 8), form))
    if form == "PNG":
        data[16:24] = struct.pack(">II", width, height)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    elif form == "JPEG":
        start = data.index(b"\xff\xc0") + 5
        data[start : start + 4] = struct.pack(">HH", height, width)
    elif form == "GIF":
        data[6:10] = struct.pack("<HH", width, height)
    else:  # only an animation's canvas may be larger than its frames
        frames = {"save_all": True, "append_images": [noise(8, 8, 1)]}
        data = bytearray(file_of(noise(8, 8), form, **frames))
        data[24:30] = (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    return bytes(data)
