"""Each family's tiles and tokens are those of its processor in `transformers`."""

import importlib
import random
from types import SimpleNamespace

import numpy as np
import pytest

from lockstep.cluster.requests.media.layouts import Size, processor_of
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.protos.text.requests import PicturePrompt
from tests.support.pictures import FAMILIES, noise, picture_bundle, picture_tokenizer

# By family: the modules of its image processor and of its processor, and their classes' names.
ORACLES = {
    "smolvlm": ("idefics3", "Idefics3", "idefics3", "Idefics3"),
    "qwen2_5_vl": ("qwen2_vl", "Qwen2VL", "qwen2_5_vl", "Qwen2_5_VL"),
    "qwen3_vl": ("qwen2_vl", "Qwen2VL", "qwen3_vl", "Qwen3VL"),
    "gemma3": ("gemma3", "Gemma3", "gemma3", "Gemma3"),
    "gemma4": ("gemma4", "Gemma4", "gemma4", "Gemma4"),
}
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 30,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
CASES = [
    *((name, {}) for name in FAMILIES),
    ("smolvlm", {"do_image_splitting": False}),
    ("smolvlm", {"do_resize": False, "resample": 3}),
    ("smolvlm", {"size": {"longest_edge": 31}}),
    ("qwen3_vl", {"max_pixels": 30_000}),
    ("gemma3", PAN_AND_SCAN),
    ("gemma4", {"max_soft_tokens": 140}),
]
SIZES = [(1, 1), (32, 32), (33, 32), (70, 42), (301, 199), (64, 253), (397, 30), (3, 290)]


def oracle(name, overrides):
    """The image processor, and a function from its output to the text of a picture."""
    package, prefix, text_package, text_prefix = ORACLES[name]
    module = importlib.import_module(
        f"transformers.models.{package}.image_processing_pil_{package}"
    )
    settings = {"do_rescale": False, "do_normalize": False, "return_row_col_info": True}
    settings |= FAMILIES[name].settings | overrides
    copies = {key: dict(v) if isinstance(v, dict) else v for key, v in settings.items()}
    images = getattr(module, f"{prefix}ImageProcessorPil")(**copies)
    module = importlib.import_module(
        f"transformers.models.{text_package}.processing_{text_package}"
    )
    # Most of these processors cannot be made without torchvision, so their method gets a stand-in.
    token = FAMILIES[name].token
    own = SimpleNamespace(
        image_processor=images,
        image_token=token,
        image_seq_len=4,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        full_image_sequence=f"\n\n<start_of_image>{token * 4}<end_of_image>\n\n",
        boi_token="<|image>",
        eoi_token="<image|>",
    )
    replace = getattr(module, f"{text_prefix}Processor").replace_image_token
    return images, lambda output: replace(own, output, 0)


@pytest.mark.parametrize(("name", "overrides"), CASES)
async def test_pixels_and_tokens_are_those_of_transformers(model, name, overrides):
    served = model(picture_bundle(name, mm_processor_kwargs=overrides))
    images, text_of = oracle(name, overrides)
    family, written = FAMILIES[name], FAMILIES[name].written
    placeholder = written if name == "gemma3" else family.token
    for seed, size in enumerate(SIZES):
        image = noise(*size, seed)
        expected = images(image, return_tensors="np")
        prompt = await served.prompt(PicturePrompt(f"A\n{written}\nB", [image]))
        text = f"A\n{written}\nB".replace(placeholder, text_of(expected))
        assert list(prompt.ids) == picture_tokenizer().encode(text).ids, size
        places = [i for span in prompt.pictures for i in range(span.start, span.end)]
        token_id = picture_tokenizer().token_to_id(family.token)
        assert places == [i for i, each in enumerate(prompt.ids) if each == token_id]
        assert served.reply.usage.prompt_tokens == len(prompt.ids)
        tiles = np.stack(
            [
                np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
                for tile in (span.picture for span in prompt.pictures)
            ]
        )
        if family.side is None:  # its output is in patches, so ours is put in that form too
            ours = images(tiles[0], do_resize=False, return_tensors="np")["pixel_values"]
        else:
            ours = tiles.transpose(0, 3, 1, 2)
        assert np.array_equal(np.squeeze(ours), np.squeeze(expected["pixel_values"])), size


def test_sizes_are_those_of_transformers_under_published_settings():
    from transformers.models.gemma4.image_processing_pil_gemma4 import (
        get_aspect_ratio_preserving_size,
    )
    from transformers.models.idefics3.image_processing_pil_idefics3 import (
        get_resize_output_image_size,
    )
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    def lay_out(name, **settings):
        return processor_of(picture_bundle(name, mm_processor_kwargs=settings), {})._lay_out

    qwen = lay_out("qwen2_5_vl", min_pixels=3136, max_pixels=12_845_056)
    gemma = lay_out("gemma4", max_soft_tokens=280)
    smol = lay_out("smolvlm", size={"longest_edge": 200})
    draw = random.Random(0)
    for _ in range(3000):
        width, height = (round(2 ** draw.uniform(0, 13)) for _ in range(2))
        size = Size(width, height)
        if max(size) / min(size) <= 200:
            assert qwen(size).tiles[0].size[::-1] == smart_resize(
                height, width, 28, 3136, 12_845_056
            )
        expected = get_aspect_ratio_preserving_size(height, width, 4, 280 * 9, 3)
        assert gemma(size).tiles[0].size[::-1] == expected
        shaped = SimpleNamespace(shape=(height, width))
        assert smol(size).resizes[0][::-1] == get_resize_output_image_size(shaped, 200)


def test_a_size_that_is_given_outranks_the_checkpoints_older_keys():
    given = {"size": {"shortest_edge": 784, "longest_edge": 784}}
    processor = processor_of(picture_bundle(mm_processor_kwargs=given), {})
    assert processor.layout(Size(500, 500)).tiles[0].size == (28, 28)
    assert processor.layout(Size(10, 11)).tiles[0].size == (28, 28)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"max_soft_tokens": 70}, ConfigError, "'max_soft_tokens' is not a setting.*max_pixels"),
        ({"max_pixels": "many"}, ModelError, "max_pixels='many' must be an integer"),
        ({"resample": 9}, ModelError, "resample=9"),
    ],
)
def test_a_setting_that_cannot_be_used_stops_the_start(model, given, error, words):
    with pytest.raises(error, match=words):
        model(picture_bundle(mm_processor_kwargs=given))
