"""The keys, fields, routes and flags that programs written for vLLM's server rely on."""

import dataclasses
import itertools

import openai
import pytest
from tokenizers import Tokenizer, processors

from lockstep import Client, SamplingParams
from lockstep.protos.model import Adapter
from tests.support.backends import CHAT_TEMPLATE, byte_level_tokenizer, scripted_bundle
from tests.support.doors import HELLO
from tests.support.models.sentencepiece import sentencepiece_tokenizer

RUNNING = {"include_usage": True, "continuous_usage_stats": True}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_keys_are_present_when_they_are_empty(site):
    with openai.OpenAI(base_url=f"{site.url}/v1", api_key="none") as client:
        chat = client.chat.completions.create(model="scripted", messages=HELLO)
        first, second, *_ = client.chat.completions.create(model="", messages=HELLO, stream=True)
        whole = client.completions.create(model="scripted", prompt="Hi")
        events = list(client.completions.create(model="scripted", prompt="Hi", stream=True))
    for reply in (chat, first):
        assert [reply.prompt_logprobs, reply.prompt_token_ids, reply.prompt_text] == [None] * 3
    assert chat.choices[0].token_ids is second.choices[0].token_ids is None
    for (choice,) in (reply.choices for reply in (whole, *events)):
        assert [choice.prompt_logprobs, choice.prompt_token_ids, choice.token_ids] == [None] * 3
    assert site.ask("/tokenize", {"prompt": "Hi"}).body["token_strs"] is None


def test_each_model_has_its_root_and_parent(serve):
    adapters = {"poet": Adapter("/adapters/poet", None, "digest")}
    site = serve(bundle=dataclasses.replace(scripted_bundle(), adapters=adapters))
    cards = [(c["id"], c["root"], c["parent"]) for c in site.ask("/v1/models").body["data"]]
    assert cards == [("scripted", "scripted", None), ("poet", "/adapters/poet", "scripted")]
    with Client(site.address) as client:
        assert client.model_info().roots == {name: root for name, root, _ in cards}


def test_running_usage_needs_include_usage(site):
    for post in (site.chat, site.complete):
        events = post(stream=True, stream_options={"continuous_usage_stats": True}).body
        assert not any(event.get("usage") for event in events)


@pytest.mark.parametrize("forced", [False, True])
def test_running_usage_counts_the_tokens_sent_so_far(serve, forced):
    site = serve(enable_force_include_usage=forced, backend={"tokens_per_update": 2})
    options = None if forced else RUNNING
    *events, last = site.chat(n=3, stream=True, stream_options=options, return_token_ids=True).body
    sent = [len(event["choices"][0].get("token_ids", ())) for event in events]
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == list(itertools.accumulate(sent))
    assert (counts[0], counts[-1]) == (0, last["usage"]["completion_tokens"])


@pytest.mark.parametrize(
    ("bias", "shown"),
    [
        ({"cat": 5, "7": 1, "-1": 2}, "'cat', '-1'"),
        ({"7": "much"}, "token 7"),
        ({"9999": 1}, "9999"),
    ],
)
def test_a_bad_entry_of_logit_bias_is_named(site, bias, shown):
    assert shown in site.chat(logit_bias=bias).body["error"]["message"]


def test_either_end_of_a_prompt_is_cut(site):
    ids = list(range(10, 20))
    with Client(site.address) as client:
        for side, kept in {None: ids[-3:], "left": ids[-3:], "right": ids[:3]}.items():
            options = {"truncate_prompt_tokens": 3, "truncation_side": side}
            (choice,) = site.complete(prompt=ids, return_token_ids=True, **options).body["choices"]
            assert choice["prompt_token_ids"] == kept
            assert client.generate(ids, SamplingParams(**options)).prompt_token_ids == kept
    assert site.complete(truncation_side="top").body["error"]["param"] == "truncation_side"


BOS = "<|im_start|>"


def adding_a_bos(tokenizer, start=BOS):
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    special = [(each, tokenizer.token_to_id(each)) for each in start.split()]
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", None, special)
    return tokenizer


@pytest.mark.parametrize("start", [BOS, f"{BOS} <|im_end|>"])
def test_a_cut_spares_what_the_tokenizer_added_unless_that_end_is_named(serve, start):
    tokenizer, text = adding_a_bos(byte_level_tokenizer(), start), "The quick brown fox jumps"
    site = serve(bundle=scripted_bundle(tokenizer, bos=BOS))

    def kept(prompt, keep, **fields):
        reply = site.complete(
            prompt=prompt, truncate_prompt_tokens=keep, return_token_ids=True, **fields
        )
        return reply.body["choices"][0]["prompt_token_ids"]

    ids = tokenizer.encode(text).ids
    for keep in range(len(start.split()), len(ids) + 1):
        tokenizer.enable_truncation(keep, direction="left")
        assert kept(text, keep) == tokenizer.encode(text).ids
        assert kept(text, keep, truncation_side="right") == ids[:keep]
        assert kept(text, keep, truncation_side="left") == kept(ids, keep) == ids[-keep:]
    assert kept(text, 1) == ids[:1]
    written = start.replace(" ", "") + text
    assert kept(text, 2, add_special_tokens=False) == kept(written, 2) == ids[-2:]


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_an_echo_and_its_offsets_leave_out_a_bos_that_was_added(serve, make):
    bos, eos = (BOS, "<|im_end|>") if make is byte_level_tokenizer else ("<s>", "</s>")
    site = serve(bundle=scripted_bundle(adding_a_bos(make(), bos), bos=bos, eos=eos))
    prompt, scored = "The quick brown fox jumps", {"echo": True, "logprobs": 0, "max_tokens": 0}
    for keep, side in [(None, None), *itertools.product((1, 4), (None, "right"))]:
        cut = {"truncate_prompt_tokens": keep, "truncation_side": side}
        reply = site.complete(prompt=prompt, **scored, **cut).body
        text, lists = reply["choices"][0]["text"], reply["choices"][0]["logprobs"]
        assert prompt.startswith(text) if side else prompt.endswith(text)
        assert (text == prompt, text == "") == (keep is None, keep == 1)
        assert lists["tokens"][0] == ("" if keep else bos)
        assert len(lists["tokens"]) == reply["usage"]["prompt_tokens"]
        bounds = itertools.pairwise([*lists["text_offset"][1:], len(text)])
        pieces = [text[start:end] for start, end in bounds]
        assert [each.strip() for each in pieces] == [each.strip() for each in lists["tokens"][1:]]
        assert pieces[1:] == lists["tokens"][2:]
    written = site.complete(prompt=bos + prompt, truncate_prompt_tokens=99, **scored)
    (choice,) = written.body["choices"]
    assert choice["text"] == bos + prompt and choice["logprobs"]["tokens"][0] == bos
    assert choice["logprobs"]["text_offset"][1] == len(bos)


def test_tokenize_gives_a_template_the_documents_that_a_chat_gives_it(serve):
    template = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + CHAT_TEMPLATE
    site, documents = serve(bundle=scripted_bundle(chat_template=template)), [{"text": "fox"}]
    ids = site.ask("/tokenize", {"messages": HELLO, "documents": documents}).body["tokens"]
    assert ids == site.chat(documents=documents, return_token_ids=True).body["prompt_token_ids"]
    assert byte_level_tokenizer().decode(ids).startswith("[fox]")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/chat/completions/batch", {"messages": [HELLO]}),
        ("/v1/responses", {"input": "Hi"}),
        ("/tokenize", {"prompt": "Hi"}),
    ],
)
def test_an_unknown_model_is_refused_by_its_field(site, path, body):
    status, _, reply = site.ask(path, {**body, "model": "x" * 20_000})
    assert (status, reply["error"]["param"]) == (404, None)
    assert len(reply["error"]["message"]) < 300


def test_invocations_takes_either_kind_of_body(site):
    assert (
        site.ask("/invocations", {"messages": HELLO}).body["choices"] == site.chat().body["choices"]
    )
    assert (
        site.ask("/invocations", {"prompt": "Hi", "messages": None}).body["choices"]
        == site.complete().body["choices"]
    )


def test_a_reply_has_its_timings_if_the_body_or_the_server_asks(serve, site):
    assert site.chat().body["metrics"] is None
    whole = site.complete(prompt=["a", "b"], return_metrics=True).body["metrics"]
    assert whole["time_to_first_content_token_ms"] is None and whole["tokens_per_second"] > 0
    timed = serve(enable_per_request_metrics=True)
    *events, last = timed.chat(stream=True, stream_options=RUNNING, max_tokens=1).body
    assert not any("metrics" in event for event in events)
    figures = last["metrics"]
    assert figures["time_to_first_content_token_ms"] == figures["time_to_first_token_ms"]
    assert figures["generation_time_ms"] == 0 and "mean_itl_ms" not in figures
    assert "include_usage" in timed.chat(stream=True).headers["X-Lockstep-Notice"]


def test_a_chat_returns_its_rendered_prompt(site):
    text = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert site.chat(return_prompt_text=True).body["prompt_text"] == text
    first, *rest = site.chat(return_prompt_text=True, stream=True).body
    assert first["prompt_text"] == text and not any("prompt_text" in event for event in rest)


def test_both_doors_describe_the_tokenizer(site):
    text = "Hello there 😀<|im_end|>"
    expected = byte_level_tokenizer().encode(text)
    reply = site.ask("/tokenize", {"prompt": text, "return_token_strs": True}).body
    info = site.ask("/tokenizer_info").body
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", CHAT_TEMPLATE)
    assert info["added_tokens_decoder"]["0"] == {"content": "<|im_end|>", "special": True}
    with Client(site.address) as client:
        assert client.token_strs(expected.ids) == reply["token_strs"] == expected.tokens
        assert client.tokenizer_info() == info


def test_ping_is_health_and_only_those_need_no_key_under_any_root(serve):
    site = serve(api_key="k", root_path="/llm/")
    for root in ("", "/llm"):
        assert [site.ask(f"{root}/ping", body).status for body in (None, {})] == [200, 200]
        assert {site.ask(root + path).status for path in ("/load", "/tokenizer_info")} == {401}
        key = {"Authorization": "Bearer k"}
        assert site.ask(f"{root}/v1/completions", {"prompt": "Hi"}, key).status == 200
    site.monitor.is_serving = False
    assert site.ask("/ping").status == 503


def test_a_server_may_name_tokens_by_id_unless_a_request_says_not_to(serve):
    site = serve(return_tokens_as_token_ids=True)
    for asked in (None, False):
        (choice,) = site.complete(logprobs=0, return_tokens_as_token_ids=asked).body["choices"]
        assert choice["logprobs"]["tokens"][0].startswith("token_id:") is (asked is None)


def test_a_batch_of_chats_is_answered_as_each_would_be(site):
    begun = [*HELLO, {"role": "assistant", "content": "Well, "}]
    options = {"n": 2, "echo": True, "return_token_ids": True, "logprobs": True}
    alone = [site.chat(messages=messages, **options).body for messages in (HELLO, begun)]
    batch = site.ask("/v1/chat/completions/batch", {"messages": [HELLO, begun], **options}).body
    assert [choice["index"] for choice in batch["choices"]] == [0, 1, 2, 3]
    for reply, first, second in zip(
        alone, batch["choices"][::2], batch["choices"][1::2], strict=True
    ):
        assert first["prompt_token_ids"] == reply["prompt_token_ids"]
        assert second | {"index": 1} == reply["choices"][1]
    assert batch["usage"]["total_tokens"] == sum(each["usage"]["total_tokens"] for each in alone)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": HELLO}, "messages[0]", "array"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": [HELLO] * 2049}, "messages", "limit is 2048"),
        ({"messages": [HELLO] * 40, "n": 256}, "messages", "limit is 8192"),
        ({"messages": [HELLO] * 2000, "documents": [{"a": "b" * 9000}]}, "messages", "a copy"),
        ({"messages": [HELLO, HELLO, [{}]]}, "messages", "in the prompt at index 2"),
        ({"messages": [HELLO], "stream": True}, "stream", "by itself"),
    ],
)
def test_a_bad_batch_of_chats_is_refused_whole(site, fields, param, words):
    reply = site.ask("/v1/chat/completions/batch", fields)
    assert (reply.status, reply.body["error"]["param"]) == (400, param)
    assert words in reply.body["error"]["message"] and not site.backend.live
