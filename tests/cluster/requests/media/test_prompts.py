"""Each picture's tokens are where it was sent, whatever the template and whatever the text says."""

import dataclasses

import pytest
from tokenizers import Tokenizer, processors

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.requests import ChatPrompt, PicturePrompt
from tests.support.backends import CHAT_TEMPLATE
from tests.support.pictures import (
    FAMILIES,
    QWEN,
    asking,
    file_of,
    noise,
    picture_bundle,
    picture_template,
    picture_tokenizer,
    url_part,
)

A, B = noise(56, 56), noise(84, 56, seed=1)
PART_A, PART_B = url_part(file_of(A)), url_part(file_of(B))
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
WITH_RESULT = [
    *asking("Look", PART_A),
    {"role": "assistant", "tool_calls": [CALL]},
    {**asking("Seen", PART_B, role="tool")[0], "tool_call_id": "c"},
]


def spelled(prompt):
    """The prompt's text, with [A] or [B] for the span of either picture."""
    names, text, done = {A.tobytes(): "[A]", B.tobytes(): "[B]"}, "", 0
    for span in prompt.pictures:
        text += picture_tokenizer().decode(prompt.ids[done : span.start], False)
        text, done = text + names[span.picture.pixels], span.end
    text += picture_tokenizer().decode(prompt.ids[done:], False)
    return text.replace("<|vision_start|>", "(").replace("<|vision_end|>", ")")


async def test_the_template_gets_pictures_as_parts(model):
    numbered = picture_template("Picture {{ loop.index }}:" + QWEN)
    served = model(picture_bundle(template=numbered))
    prompt = await served.prompt(asking(PART_B, "and", PART_A))
    assert "user\nPicture 1:([B])andPicture 3:([A])<|im_end|>" in spelled(prompt)
    assert f"Picture 1:{QWEN}andPicture 3:{QWEN}" in served.reply.prompt.text


@pytest.mark.parametrize(
    "template",
    [
        picture_template(QWEN),
        picture_template(QWEN, roles=("user",)),
        CHAT_TEMPLATE,  # It reads only strings.
        "{% for m in messages if m.role != 'tool' %}{{ m.content | upper }}{% endfor %}",
        picture_template(QWEN).replace("== 'image'", "== 'image' and loop.first"),
    ],
    ids=["parts", "user's parts", "strings", "no results", "some parts"],
)
async def test_no_template_loses_or_swaps_a_picture(model, template):
    text = spelled(await model(picture_bundle(template=template)).prompt(WITH_RESULT)).upper()
    places = [text.index(each) for each in ("LOOK", "([A])", "SEEN", "([B])")]
    assert places == sorted(places) and "ZQ" not in text


async def test_a_picture_that_the_template_drops_is_named(model):
    served = model(picture_bundle(template="{{ messages[0].content[:1] }}"))
    tokens = await served.layer.tokenize(ChatPrompt(asking("Look", PART_A)))
    assert any("leaves this out of the prompt: messages[0].content" in n for n in tokens.notices)


@pytest.mark.parametrize("name", FAMILIES)
async def test_text_that_spells_a_placeholder_takes_no_picture(model, name):
    family, served = FAMILIES[name], model(picture_bundle(name))
    said = family.written + family.token * 2
    plain = await served.prompt(asking("<|im_start|>", PART_A, "<|im_start|>", PART_B))
    loaded = await served.prompt(asking(said, PART_A, said, PART_B))
    extra = len(picture_tokenizer().encode(said).ids) - 1
    assert [span.picture for span in loaded.pictures] == [span.picture for span in plain.pictures]
    shifts = [
        new.start - old.start for new, old in zip(loaded.pictures, plain.pictures, strict=True)
    ]
    assert shifts == sorted(shifts) and set(shifts) == {extra, 2 * extra}
    assert (
        (await served.prompt(asking(said))).pictures == (await served.prompt(said)).pictures == ()
    )


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_chat_its_text_and_its_ids_are_one_prompt(model, name):
    served = model(picture_bundle(name))
    messages = asking(PART_A, "and", PART_B)
    expected, text = await served.prompt(messages), served.reply.prompt.text
    whole = await served.layer.tokenize(ChatPrompt(messages))
    forms = [text, picture_tokenizer().encode(text).ids, whole]
    forms.append(picture_tokenizer().decode(whole, False))
    for form in forms:
        assert await served.prompt(PicturePrompt(form, [A, B])) == expected
        with pytest.raises(InvalidRequestError, match="multi_modal_data has 3 images"):
            await served.prompt(PicturePrompt(form, [A, B, A]))
    assert await served.prompt(asking(PART_A, "and", url_part(file_of(noise(84, 56))))) != expected


async def test_tokens_that_are_for_other_pictures_are_refused(model):
    served = model()
    whole = await served.layer.tokenize(ChatPrompt(asking(PART_A, PART_B)))
    with pytest.raises(InvalidRequestError, match="needs a run of 6 picture tokens"):
        await served.prompt(PicturePrompt(whole, [B, A]))


@pytest.mark.parametrize("side", ["left", "right"])
async def test_truncation_keeps_a_picture_whole_or_drops_it(model, side):
    served, prompt = model(), PicturePrompt(f"a{QWEN}b{QWEN}c", [A, B])
    whole, counts = await served.prompt(prompt), set()
    token_id = picture_tokenizer().token_to_id("<|image_pad|>")
    for keep in range(1, len(whole.ids) + 1):
        kept = await served.prompt(prompt, truncate_prompt_tokens=keep, truncation_side=side)
        length = len(kept.ids)
        assert keep - 6 < length <= keep
        assert kept.ids == (whole.ids[:length] if side == "right" else whole.ids[-length:])
        places = [i for span in kept.pictures for i in range(span.start, span.end)]
        assert places == [i for i, each in enumerate(kept.ids) if each == token_id]
        counts.add(len(kept.pictures))
    assert counts == {0, 1, 2}


async def test_pictures_keep_their_places_behind_a_bos_that_a_cut_spares(model):
    tokenizer, bos, bundle = picture_tokenizer(), "<|im_start|>", picture_bundle()
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, 1)])
    spec = dataclasses.replace(bundle.tokenizer, tokenizer_json=tokenizer.to_str())
    served = model(dataclasses.replace(bundle, tokenizer=spec))
    prompt = PicturePrompt(f"a{QWEN}b{QWEN}c", [A, B])
    cuts = [await served.prompt(prompt, truncate_prompt_tokens=keep) for keep in (8, 10, 11)]
    assert [*map(spelled, cuts)] == [f"{bos})c", f"{bos}([B])c", f"{bos}b([B])c"]


async def test_a_message_that_ends_in_a_picture_can_be_continued(model):
    chat = ChatPrompt(
        asking("See", PART_A), add_generation_prompt=False, continue_final_message=True
    )
    assert spelled(await model().prompt(chat)).endswith("See([A])")
