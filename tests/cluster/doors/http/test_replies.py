"""What completions and chats say, field by field."""

import asyncio
import dataclasses
import itertools
import math
from unittest import mock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import GenerationError
from lockstep.protos.tokens.sequences import TokenLogprobs
from tests.support.backends import FINGERPRINT, byte_level_tokenizer, scripted_bundle
from tests.support.doors import HELLO, read_reply, wait_until

UNICODE = "café 𝄞😀😎 日本語の"


def ids_of(text):
    return byte_level_tokenizer().encode(text).ids


def pieces(events, index=0):
    return [choice for event in events for choice in event["choices"] if choice["index"] == index]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_each_of_several_prompts_gets_its_own_choices(serve, stream, as_ids):
    site = serve(lambda submission: [*submission.prompt.ids, 20 + submission.choice])
    texts = ["Hello", " there", " fox"]
    prompts = [ids_of(text) for text in texts] if as_ids else texts
    body = site.complete(prompt=prompts, n=2, stream=stream).body
    said = ["".join(p["text"] for p in pieces(body if stream else [body], i)) for i in range(6)]
    marks = [byte_level_tokenizer().decode([20 + choice]) for choice in range(2)]
    assert said == [text + mark for text in texts for mark in marks]
    if not stream:
        assert body["usage"]["prompt_tokens"] == sum(len(ids_of(text)) for text in texts)
        assert body["usage"]["completion_tokens"] == site.observer.generated_tokens


@pytest.mark.parametrize("tokens_per_update", [1, 3, 500])
@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(serve, tokens_per_update, echo):
    site = serve(UNICODE * 4, backend={"tokens_per_update": tokens_per_update})
    options = {"logprobs": 2, "echo": echo, "max_tokens": 200, "return_token_ids": True}
    whole = site.complete(**options).body["choices"][0]
    chunks = pieces(site.complete(stream=True, **options).body)
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert whole["text"] == ("Hi" if echo else "") + UNICODE * 4
    assert "\ufffd" not in str(chunks)
    assert [i for chunk in chunks for i in chunk["token_ids"]] == whole["token_ids"]
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"] == ids_of("Hi")
    for key, values in whole["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][key]] == values


def test_a_long_echo_sends_only_the_first_event_to_a_thread(serve, monkeypatch):
    site = serve("Hello there " * 20, backend={"step_s": 0.001})
    to_thread = mock.Mock(wraps=asyncio.to_thread)
    monkeypatch.setattr(asyncio, "to_thread", to_thread)
    site.complete(prompt=[5] * 100, echo=True, logprobs=1, stream=True, max_tokens=40)
    assert to_thread.call_count == 2  # one shapes the prompt's logprobs, and one writes them


def test_a_reply_written_in_pieces_is_the_same_document(site, monkeypatch):
    options = {"prompt": ["Hi", "é"], "n": 2, "logprobs": 1, "request_id": "a"}
    whole = site.complete(**options)
    monkeypatch.setattr("lockstep.cluster.doors.http.answers._INLINE_BYTES", 0)
    in_pieces = site.complete(**options)
    assert "Content-Length" in whole.headers and "Content-Length" not in in_pieces.headers
    assert in_pieces.headers["X-Request-Id"] == "a"
    assert in_pieces.body == {**whole.body, "created": in_pieces.body["created"]}


def test_offsets_count_characters(serve):
    choice = serve("😎 fox").complete(prompt="é Hello", echo=True, logprobs=0).body["choices"][0]
    offsets = dict(zip(*(choice["logprobs"][k] for k in ("tokens", "text_offset")), strict=True))
    assert offsets[" fox"] == choice["text"].index(" fox")


def test_chat_logprobs_have_the_exact_bytes(serve):
    content = serve(UNICODE).chat(logprobs=True).body["choices"][0]["logprobs"]["content"]
    assert bytes(b for token in content[:-1] for b in token["bytes"]).decode() == UNICODE
    assert "bytes:\\x9d" in [token["token"] for token in content]
    assert all(token["top_logprobs"] == [] for token in content)


@pytest.mark.parametrize("as_ids", [False, True])
def test_scoring_a_prompt_generates_nothing(site, as_ids):
    ids = ids_of("Hello there, fox")
    prompt = ids if as_ids else "Hello there, fox"
    body = site.complete(prompt=prompt, max_tokens=0, echo=True, logprobs=1).body
    choice = body["choices"][0]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == "Hello there, fox"
    assert choice["logprobs"]["token_logprobs"] == [None, *(-(1 + i / 1000) for i in ids[1:])]
    assert choice["logprobs"]["top_logprobs"][0] is None
    assert (choice["finish_reason"], body["usage"]["completion_tokens"]) == ("length", 0)


def test_prompt_logprobs_and_tokens_as_ids(site):
    ids = ids_of("Hello there")
    options = {"prompt_logprobs": 1, "logprobs": 3, "return_tokens_as_token_ids": True}
    choice = site.complete(prompt=ids, echo=True, **options).body["choices"][0]
    assert [list(position or ()) for position in choice["prompt_logprobs"]] == [
        [],
        *([str(i)] for i in ids[1:]),
    ]
    assert choice["logprobs"]["tokens"][: len(ids)] == [f"token_id:{i}" for i in ids]
    body = site.chat(prompt_logprobs=0).body
    assert len(body["prompt_logprobs"]) == body["usage"]["prompt_tokens"]


def test_an_impossible_token_has_a_finite_logprob(site):
    impossible = TokenLogprobs(-math.inf, 9, (7,), (-math.inf,))
    site.backend._scores = lambda ids, top: None if top is None else (impossible,) * len(ids)
    choice = site.complete(logprobs=1, prompt_logprobs=1).body["choices"][0]
    assert set(choice["logprobs"]["token_logprobs"]) == {-9999}
    assert set(choice["logprobs"]["top_logprobs"][0].values()) == {-9999}
    assert {entry["logprob"] for entry in choice["prompt_logprobs"][1].values()} == {-9999}
    token = site.chat(logprobs=True, top_logprobs=1).body["choices"][0]["logprobs"]["content"][0]
    assert token["logprob"] == token["top_logprobs"][0]["logprob"] == -9999


def test_no_part_of_a_stop_string_is_streamed(serve):
    chunks = pieces(serve("ABC DEF ABCDEFGHIJ").chat(stream=True, stop="DEFGHIJ").body)
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == "ABC DEF ABC"
    assert (chunks[-1]["finish_reason"], chunks[-1]["stop_reason"]) == ("stop", "DEFGHIJ")


def test_an_empty_reply_names_the_token_that_ended_it(serve):
    choice = serve("").complete().body["choices"][0]
    eos = byte_level_tokenizer().token_to_id("<|im_end|>")
    assert (choice["text"], choice["stop_reason"]) == ("", eos)


def test_a_leading_space_and_one_bos_with_a_sentencepiece_tokenizer(serve):
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁Hello": 3, "▁there": 4}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    template = "{{ bos_token }}{{ messages[0].content }}"
    site = serve(
        [4], bundle=scripted_bundle(tokenizer, chat_template=template, eos="</s>", bos="<s>")
    )
    assert site.complete(prompt="Hello").body["choices"][0]["text"] == " there"
    site.chat()
    assert [submission.prompt.ids for submission in site.backend.submissions] == [(1, 3)] * 2


def test_running_usage(site):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = site.complete(stream=True, stream_options=options, return_token_ids=True).body
    counts = [len(piece["token_ids"]) for piece in pieces(events)]
    expected = [*itertools.accumulate(counts), sum(counts)]
    assert [event["usage"]["completion_tokens"] for event in events] == expected


def test_a_chat_s_stream_has_the_prompt_s_ids_once(site):
    options = {"n": 3, "return_token_ids": True, "stream_options": {"include_usage": True}}
    first, *rest = site.chat(stream=True, **options).body
    assert first["prompt_token_ids"] == site.chat(**options).body["prompt_token_ids"]
    assert not any("prompt_token_ids" in event for event in rest)
    assert first["usage"] is None


def test_chat_echo_repeats_the_turn_that_is_continued(site):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    reply = site.chat(messages=messages, continue_final_message=True, echo=True)
    assert reply.body["choices"][0]["message"]["content"] == "Well, Hello there"


def test_a_model_with_no_template_chats(serve):
    site = serve(bundle=scripted_bundle(chat_template=None))
    assert site.chat().body["choices"][0]["message"]["content"] == "Hello there"


def test_template_variables_reach_the_template(serve):
    site = serve(requests=RequestConfig(chat_template="{{ mood }} {{ reasoning_effort }}"))
    body = {"messages": HELLO, "chat_template_kwargs": {"mood": "glad"}, "reasoning_effort": "low"}
    assert site.ask("/tokenize", body).body["tokens"] == ids_of("glad low")


def test_tokenize_and_detokenize(site):
    ids = ids_of(UNICODE)
    expected = {"count": len(ids), "max_model_len": 2048, "tokens": ids, "token_strs": None}
    assert site.ask("/tokenize", {"prompt": UNICODE}).body == expected
    assert site.ask("/detokenize", {"tokens": ids}).body == {"prompt": UNICODE}
    assert site.ask("/tokenize", {"prompt": "a", "model": "other"}).status == 404
    assert site.ask("/tokenize", {}).status == 400


def test_unset_options_take_the_models_defaults(serve):
    bundle = scripted_bundle()
    model = dataclasses.replace(bundle.model, default_sampling={"temperature": 0.5, "top_k": 7})
    site = serve(bundle=dataclasses.replace(bundle, model=model))
    site.complete(temperature=None)
    site.complete(temperature=0, max_tokens=None)
    prompt_tokens = site.chat(priority=3, cache_salt="tenant").body["usage"]["prompt_tokens"]
    first, second, chat = site.backend.submissions
    assert (first.task.temperature, first.task.top_k) == (0.5, 7)
    assert (first.task.max_tokens, second.task.temperature) == (16, 0)
    assert second.task.max_tokens == 2048 - len(ids_of("Hi"))
    assert chat.task.max_tokens == 2048 - prompt_tokens
    assert (chat.priority, chat.prompt.cache_salt) == (3, "tenant")


def test_every_spelling_of_a_schema_gives_one_grammar_and_response_format_closes_it(site):
    schema = {"type": "object", "properties": {"b": {"type": "null"}, "a": {"type": "null"}}}
    named = {"name": "x", "schema": schema, "strict": True}
    site.chat(guided_json=schema, guided_decoding_backend="guidance")
    site.chat(structured_outputs={"json": schema, "regex": None})
    site.chat(structured_outputs={"json": schema, "disable_additional_properties": True})
    site.chat(response_format={"type": "json_schema", "json_schema": named})
    site.chat(response_format={"type": "text"})
    *constrained, free = [submission.task.grammar for submission in site.backend.submissions]
    assert constrained[0] == constrained[1] != constrained[2] == constrained[3]
    assert constrained[0] is not None and free is None


def test_a_rule_that_is_not_enforced_is_named_in_a_header_or_refused_under_strict(site):
    def reply(strict):
        named = {"schema": {"type": "array", "uniqueItems": True}, "strict": strict}
        wanted = {"type": "json_schema", "json_schema": named}
        body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": wanted}
        return site.ask("/v1/chat/completions", body)

    assert "uniqueItems" in reply(False).headers["X-Lockstep-Notice"]
    refusal = reply(True)
    assert (refusal.status, refusal.body["error"]["param"]) == (400, "response_format")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_every_prompt(site, stream, errors_logged):
    site.hold()
    connection = site.send("/v1/completions", {"prompt": ["a", "b", "c"], "stream": stream})
    wait_until(lambda: len(site.backend.live) == 3)
    connection.close()
    wait_until(lambda: len(site.backend.aborted) == 3)
    assert site.layer.num_in_flight == 0
    assert errors_logged() == []


def test_one_bad_prompt_refuses_them_all(site):
    site.hold()
    assert site.complete(prompt=["a", "b", [200_000]]).status == 400
    assert site.layer.num_in_flight == 0


def test_one_prompt_failing_ends_the_stream_and_the_others(serve):
    failing = [GenerationError("the logits are not finite")]
    site = serve(lambda s: failing if len(s.prompt.ids) == 1 else itertools.repeat(40))
    site.backend.step_s = 0.05
    events = site.complete(prompt=[[5, 6], [5]], stream=True, max_tokens=2000).body
    assert events[-1]["error"]["code"] == 500
    wait_until(lambda: site.backend.aborted)


def test_a_timeout_ends_the_request(site):
    site.hold()
    assert site.complete(timeout=0.01).status == 504
    assert site.layer.num_in_flight == 0


def test_a_request_id_is_refused_only_while_in_flight(site):
    site.hold()
    first = site.send("/v1/completions", {"prompt": "Hi"}, {"X-Request-Id": "mine"})
    wait_until(lambda: site.backend.live)
    assert site.chat(request_id="mine").status == 409
    site.release()
    reply = read_reply(first.getresponse())
    first.close()
    assert (reply.headers["X-Request-Id"], reply.body["id"]) == ("mine", "cmpl-mine")
    assert reply.body["choices"][0]["text"] == "Hello there"
    assert site.chat(request_id="mine").headers["X-Request-Id"] == "mine"


def test_a_reader_that_stalls_delays_nobody_and_loses_nothing(serve):
    site = serve(bundle=scripted_bundle(max_model_len=4096), backend={"tokens_per_update": 64})
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}
    stalled = site.send("/v1/chat/completions", {**body, "ignore_eos": True, "max_tokens": 4000})
    wait_until(lambda: site.observer.records)  # some 5 MB, of which nothing has been read
    assert site.complete().status == 200
    events = read_reply(stalled.getresponse()).body
    stalled.close()
    assert sum(len(piece["logprobs"]["content"]) for piece in pieces(events)[1:]) == 4000


def test_a_default_of_the_model_s_never_refuses_beams(serve):
    bundle = scripted_bundle()
    model = dataclasses.replace(bundle.model, default_sampling={"repetition_penalty": 1.05})
    site = serve(bundle=dataclasses.replace(bundle, model=model))
    assert site.complete(use_beam_search=True, n=2, max_tokens=2).status == 200
    assert site.complete(use_beam_search=True, repetition_penalty=1.05).status == 400
    site.complete()
    assert site.backend.submissions[-1].task.repetition_penalty == 1.05


def test_a_whole_number_may_be_written_with_a_point(site):
    assert site.complete(max_tokens=2.0, top_k=5.0, seed=1e3, logprobs=1.0, n=1.0).status == 200
    rules = site.backend.submissions[-1].task
    assert (rules.max_tokens, rules.top_k, rules.seed, rules.logprobs) == (2, 5, 1000, 1)
    assert [site.complete(max_tokens=value).status for value in (2.5, 1e300)] == [400, 400]


@pytest.mark.parametrize("route", ["complete", "chat"])
def test_every_reply_and_every_chunk_has_the_fingerprint(site, route):
    ask = getattr(site, route)
    chunks = ask(n=2, stream=True, stream_options={"include_usage": True}).body
    assert len(chunks) > 2
    assert {each["system_fingerprint"] for each in (ask().body, *chunks)} == {FINGERPRINT}
