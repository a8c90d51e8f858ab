"""Pictures through each API and its own client: one prompt, one count, and errors by part."""

import base64

import anthropic
import grpc
import openai
import pytest
from PIL import Image

from lockstep import Client
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.inference_codec import requests as codec
from lockstep.protos.inference_pb2_grpc import InferenceStub
from lockstep.protos.text.requests import ChatPrompt
from tests.support.pictures import QWEN, asking, data_url, file_of, noise, picture_bundle, url_part

IMAGE = noise(84, 56)
DATA, OTHER = file_of(IMAGE), file_of(noise(seed=1), "JPEG")
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
NOTICE = "X-Lockstep-Notice"


def chat_messages(first, second):
    result = {**asking("Seen", url_part(second), role="tool")[0], "tool_call_id": "c"}
    return [*asking(url_part(first), "Look"), {"role": "assistant", "tool_calls": [CALL]}, result]


def response_items(first, second):
    one, two = (
        {"type": "input_image", "image_url": data_url(d), "detail": "auto"} for d in (first, second)
    )
    output = [{"type": "input_text", "text": "Seen"}, two]
    return [
        {"role": "user", "content": [one, {"type": "input_text", "text": "Look"}]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]


def message_blocks(first, second):
    one, two = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}
        for text in (base64.b64encode(data).decode() for data in (first, second))
    )
    result = {"type": "tool_result", "tool_use_id": "c", **asking("Seen", two)[0]}
    del result["role"]
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    return [*asking(one, "Look"), *asking(call, role="assistant"), *asking(result)]


@pytest.fixture
def site(serve):
    site = serve(bundle=picture_bundle())
    site.last = lambda: site.backend.submissions[-1].prompt
    return site


def test_every_api_gives_one_prompt_and_counts_its_pictures(site):
    ours = openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", max_retries=0)
    theirs = anthropic.Anthropic(base_url=site.url, api_key="none", max_retries=0)
    chat, named = chat_messages(DATA, OTHER), {"model": "scripted"}
    items, blocks = response_items(DATA, OTHER), message_blocks(DATA, OTHER)
    with ours, theirs, Client(site.address) as client:
        message = theirs.messages.create(messages=blocks, max_tokens=4, **named)
        response = ours.responses.create(input=items, **named)
        counts = [
            message.usage.input_tokens,
            response.usage.input_tokens,
            ours.chat.completions.create(messages=chat, **named).usage.prompt_tokens,
            len(client.chat(chat).prompt_token_ids),
            theirs.messages.count_tokens(messages=blocks, **named).input_tokens,
            ours.responses.input_tokens.count(input=items, **named).input_tokens,
            site.ask("/tokenize", {"messages": chat}).body["count"],
            len(client.tokenize(ChatPrompt(chat))),
        ]
        prompt = site.last()
        assert [each.prompt for each in site.backend.submissions] == [prompt] * 4
        assert [span.length for span in prompt.pictures] == [6, 4]
        assert counts == [len(prompt.ids)] * 8
        assert site.observer.prompt_tokens == 4 * len(prompt.ids)
        ours.responses.create(input="Again", previous_response_id=response.id, **named)
        assert site.last().pictures == prompt.pictures


@pytest.mark.parametrize(
    ("route", "key", "body", "paths"),
    [
        (
            "/v1/chat/completions",
            "messages",
            chat_messages,
            ("messages[0].content[0]", "messages[2].content[1]"),
        ),
        (
            "/tokenize",
            "messages",
            chat_messages,
            ("messages[0].content[0]", "messages[2].content[1]"),
        ),
        ("/v1/responses", "input", response_items, ("input[0].content[0]", "input[2].output[1]")),
        (
            "/v1/messages/count_tokens",
            "messages",
            message_blocks,
            ("messages[0].content[0]", "messages[2].content[0].content[1]"),
        ),
    ],
)
def test_a_broken_picture_is_a_400_that_names_its_part(
    site, errors_logged, route, key, body, paths
):
    for path, files in zip(paths, [(DATA[:-900], DATA), (DATA, DATA[:-900])], strict=True):
        reply = site.ask(route, {key: body(*files)})
        assert reply.status == 400
        assert reply.body["error"]["message"].startswith(f"{path} is a broken picture")
    assert not errors_logged()


def test_what_cannot_be_honoured_is_named(site):
    low = {"type": "image_url", "image_url": {"url": data_url(DATA), "detail": "low"}}
    assert "detail has no effect" in site.chat(messages=asking(low)).headers[NOTICE]
    assert NOTICE not in site.chat(messages=asking(url_part(DATA))).headers
    stored = asking({"type": "input_image", "file_id": "file-1"})
    error = site.ask("/v1/responses", {"input": stored}).body["error"]
    assert error["param"] == "input[0].content[0]" and "no file is stored" in error["message"]


def test_a_model_with_no_tower_leaves_a_picture_out_of_a_result_alone(serve):
    site, messages = serve(), chat_messages(DATA, OTHER)
    assert "messages[0].content[0].type" in site.chat(messages=messages).body["error"]["message"]
    reply = site.chat(messages=[*asking("Look"), *messages[1:]], return_prompt_text=True)
    assert "Seen\n[image_url left out" in reply.body["prompt_text"]
    assert "'image_url' was left out" in reply.headers[NOTICE]


def test_the_python_client_sends_any_form_of_a_picture(site):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = IMAGE.transpose(Image.Transpose.ROTATE_90)
    turned.info["exif"] = exif.tobytes()
    images = [IMAGE, turned, IMAGE.convert("CMYK"), DATA + bytes(5 * 2**20), data_url(DATA)]
    with Client(site.address) as client:
        client.generate({"prompt": QWEN * 5, "multi_modal_data": {"image": images}})
        assert [span.picture.pixels for span in site.last().pictures] == [IMAGE.tobytes()] * 5
        client.chat(
            asking({"type": "image_pil", "image_pil": IMAGE}, {"type": "image", "image": DATA})
        )
        assert [span.picture.pixels for span in site.last().pictures] == [IMAGE.tobytes()] * 2
        with pytest.raises(InvalidRequestError, match=r"^messages\[0\].content\[1\] is not a JPEG"):
            client.chat(asking("Look", {"type": "image", "image": b"text"}))
        with pytest.raises(InvalidRequestError, match="no video or audio"):
            client.generate({"prompt": "Hi", "multi_modal_data": {"video": [IMAGE]}})


def test_a_stub_sends_pictures_with_no_json(site):
    def ask(count, *images):
        turn = pb.ChatMessage(role="user", content="Look", image_count=count)
        request = pb.ChatRequest(conversation={"messages": [turn]}, images=images)
        return list(InferenceStub(channel).Chat(request))[-1].usage.prompt_tokens

    site.chat(messages=asking(url_part(DATA), url_part(OTHER), "Look"))
    expected = site.last()
    with grpc.insecure_channel(site.address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert ask(2, {"data": DATA}, {"url": data_url(OTHER)}) == len(expected.ids)
        assert site.last() == expected
        for wrong in ((2, {"data": DATA}), (0, {"data": DATA}), (1,), (1, {}), (2**31,)):
            with pytest.raises(grpc.RpcError) as caught:
                ask(*wrong)
            assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_only_images_may_take_a_message_past_its_usual_limit(monkeypatch):
    large = bytes(5 * 2**20)
    fine = pb.GenerateRequest(prompt="a", images=[{"data": large}] * 2).SerializeToString()
    assert len(codec.parse(pb.GenerateRequest, fine).images) == 2
    wordy = pb.GenerateRequest(prompt=large.decode(), images=[{"data": large}]).SerializeToString()
    for kind, data in [
        (pb.GenerateRequest, wordy),
        (pb.GenerateRequest, fine[:-1]),
        (pb.GenerateRequest, b"\x7a\x00" * 3 * 2**20),  # millions of empty images
        (pb.GenerateRequest, b"\xff" * len(large)),
        (pb.AbortRequest, fine),
    ]:
        with pytest.raises(InvalidRequestError, match="the limit over gRPC is 4194304"):
            codec.parse(kind, data)
    monkeypatch.setattr(codec, "MAX_REQUEST_BYTES", 2 * len(large))
    with pytest.raises(InvalidRequestError, match="images take"):
        codec.parse(pb.GenerateRequest, fine)


@pytest.mark.parametrize(
    ("text", "pictures"), [("word " * 99, 0), ("word " * 60_000, 0), ("", 20)], ids=range(3)
)
def test_every_refusal_of_a_full_context_tells_every_api_its_counts(serve, text, pictures):
    site = serve(bundle=picture_bundle(max_model_len=64, max_pictures=20))
    asked = asking(*[url_part(DATA)] * pictures, text)
    with Client(site.address) as client, pytest.raises(InvalidRequestError) as caught:
        client.chat(asked)
    tokens, context = caught.value.overflow
    assert tokens > context == 64 and f" {tokens} tokens" in str(caught.value)
    block = {"type": "image", "source": {"type": "url", "url": data_url(DATA)}}
    body = {"messages": asking(*[block] * pictures, text), "max_tokens": 1}
    message = site.ask("/v1/messages", body).body["error"]["message"]
    assert message.startswith(f"prompt is too long: {tokens} tokens > 63 maximum")
    part = {"type": "input_image", "image_url": data_url(DATA)}
    reply = site.ask("/v1/responses", {"input": asking(*[part] * pictures, text)})
    assert reply.body["error"]["code"] == "context_length_exceeded"
