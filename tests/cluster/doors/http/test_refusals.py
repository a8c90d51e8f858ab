"""Bad bodies get a 4xx that names what is wrong, and the server goes on serving."""

import pytest

from lockstep.cluster.apis.core.sizes import MAX_PROMPTS
from lockstep.cluster.doors.http import body as body_module
from lockstep.cluster.doors.http.body import MAX_BODY_BYTES
from lockstep.cluster.requests.validation import rules
from lockstep.protos.config import RequestConfig
from tests.support.doors import read_reply

IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
NO_SUCH_TYPE = {"schema": {"type": "thing"}}
LONG_ANSWER = {"role": "assistant", "content": "a" * 200_000}
# Each call's arguments are within the limits on JSON, and all of them together are not.
CALL = {"function": {"name": "f", "arguments": "[" + "[]," * 100_000 + "0]"}}

EITHER_ROUTE = [
    ({"logit_bias": {"200000": 1}}, "logit_bias"),
    ({"stop_token_ids": [200_000]}, "stop_token_ids"),
    ({"temperature": "hot"}, "temperature"),
    ({"n": True}, "n"),
    ({"max_completion_tokens": -1}, "max_completion_tokens"),
    ({"stream": "yes"}, "stream"),
    ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
    ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ({"temprature": 0}, "temprature"),
    ({"logits_processors": ["x"]}, "logits_processors"),
    ({"request_id": "a\r\nSet-Cookie: b"}, "request_id"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ({"guided_regex": 5}, "guided_regex"),
    ({"guided_regex": "("}, "guided_regex"),
    ({"guided_choice": ["a"], "use_beam_search": True}, "guided_choice"),
    ({"response_format": {"type": "json_schema", "json_schema": NO_SUCH_TYPE}}, "response_format"),
    ({"timeout": -1}, "timeout"),
    ({"max_completion_tokens": 5000}, "max_completion_tokens"),
    ({"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
    ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
]
COMPLETIONS = [
    *(({"prompt": p}, "prompt") for p in (None, "", [], [[]], [-1], [200_000], 5, ["a"] * 2049)),
    ({"prompt": [1, "a"]}, "prompt[1]"),
    ({"prompt": ["a"] * MAX_PROMPTS, "n": 5}, "prompt"),
    ({"suffix": "end"}, "suffix"),
    ({"logprobs": 21}, "logprobs"),
    # What prompts and choices multiply.
    ({"prompt": ["a"] * 2048, "allowed_token_ids": [5] * 513}, "prompt"),
    ({"prompt": ["a"] * 2048, "guided_json": {"title": "a" * 8192}}, "prompt"),
    ({"prompt": ["a"] * 2048, "guided_json": {"properties": {"a" * 8192: {}}}}, "prompt"),
    ({"prompt": ["a" * 5000] * 32, "n": 256, "echo": True}, "n"),
    ({"prompt": ["q" * 1000] * 200, "echo": True, "logprobs": 20, "stream": True}, "logprobs"),
    ({"prompt": [5] * 1000, "n": 256, "prompt_logprobs": 20}, "prompt_logprobs"),
    ({"prompt": ["a"] * 2048, "logprobs": 20, "max_tokens": 100}, "logprobs"),
    ({"prompt": ["a"] * 2048, "logprobs": 1, "max_tokens": None}, "logprobs"),
]
CHATS = [
    *(({"messages": m}, "messages") for m in (None, [], "Hello", [IMAGE])),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 20, "n": 256, "max_tokens": 1000}, "top_logprobs"),
    ({"messages": [LONG_ANSWER], "echo": True, "n": 256, "truncate_prompt_tokens": 9}, "n"),
    ({"messages": [{"role": "assistant", "tool_calls": [CALL] * 3}]}, "messages"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"tool_choice": "required"}, "tool_choice"),
]


def test_a_bad_field_is_named(site):
    routes = [(site.complete, EITHER_ROUTE + COMPLETIONS), (site.chat, EITHER_ROUTE + CHATS)]
    for post, cases in routes:
        for fields, name in cases:
            status, _, body = post(**fields)
            assert (status, body["error"]["param"]) == (400, name), (fields, body)
            assert name in body["error"]["message"]
            assert body["error"]["type"] == "invalid_request_error"
    assert site.backend.submissions == []


def test_fields_that_ask_for_nothing_are_accepted(site):
    fields = {"store": False, "metadata": {"a": "b"}, "modalities": ["text"], "audio": None}
    assert site.chat(**fields).status == 200


@pytest.mark.parametrize("schema", [{"type": "nonsense"}, {"enum": []}, "{"])
def test_a_schema_that_cannot_be_met_is_refused(site, schema):
    assert site.chat(guided_json=schema, stream=True).status == 400


def test_what_does_not_fit_is_refused_with_both_numbers(site):
    assert site.complete(prompt=[5] * 2000, max_tokens=48).status == 200
    assert site.complete(prompt=[5] * 2040).status == 200  # the default limit gives way
    status, _, body = site.complete(prompt=[5] * 2000, max_tokens=49)
    assert status == 400
    assert all(number in body["error"]["message"] for number in ("2000", "49", "2048"))


def test_a_reply_with_no_max_tokens_ends_at_the_limit_on_logprobs(site, serve, monkeypatch):
    monkeypatch.setattr(rules, "MAX_LOGPROBS", 61)
    options = {"n": 2, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    for max_tokens in (None, 10):
        assert site.chat(max_tokens=max_tokens, **options).body["usage"]["completion_tokens"] == 20
    assert site.chat(max_tokens=11, **options).status == 400
    assert site.chat(min_tokens=11, **options).status == 400
    trusting = serve(requests=RequestConfig(trusted_clients=True))
    assert trusting.chat(max_tokens=11, **options).status == 200


def test_detokenize_names_its_own_field(site):
    assert site.ask("/detokenize", {"tokens": [-1]}).body["error"]["param"] == "tokens"


def test_bodies_that_are_not_a_json_object(site):
    bodies = [
        b"",
        b"{",
        b"[]",
        b"]]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b"[" * 100_000,
        b'{"prompt": [' + b"[]," * 300_000 + b"[]]}",
    ]
    for data in bodies:
        status, _, body = site.ask("/v1/completions", data)
        assert (status, body["error"]["param"]) == (400, "body"), data[:50]


def test_control_characters_are_served_whole(site):
    prompt = "a\x00b\x1b[2J\r\n\u2028c"
    assert site.complete(prompt=prompt, echo=True).body["choices"][0]["text"].startswith(prompt)


def test_an_oversized_body_is_refused_before_it_is_sent(site):
    connection = site.send("/v1/completions", b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert read_reply(connection.getresponse()).status == 413
    connection.close()


def test_an_oversized_body_of_unstated_length_is_refused(site):
    pieces = [b" " * 2**20] * (MAX_BODY_BYTES // 2**20 + 1)
    assert site.ask("/tokenize", iter(pieces)).status == 413


def test_a_body_that_never_arrives_times_out(site, monkeypatch):
    monkeypatch.setattr(body_module, "BODY_TIMEOUT_S", 0.01)
    connection = site.send("/v1/completions", b"{", {"Content-Length": "10"})
    assert read_reply(connection.getresponse()).status == 408
    connection.close()


def test_other_http_mistakes_have_the_same_shape(site):
    replies = [
        site.ask("/v1/moderations", {}),
        site.ask("/v1/completions"),
        site.ask("/v1/completions", {"prompt": "a"}, {"Content-Encoding": "gzip"}),
        site.ask("/v1/completions", {"prompt": "a"}, {"X-Request-Id": b"\xff"}),
        site.ask("/v1/models/%ff%00"),
    ]
    assert [reply.body["error"]["code"] for reply in replies] == [404, 405, 415, 400, 404]


def test_a_fault_of_ours_is_logged_and_not_shown(site, errors_logged):
    site.backend.refusal = KeyError("private")
    status, _, body = site.complete()
    assert status == 500 and "private" not in str(body)
    assert errors_logged() == ["An HTTP request failed"]
