"""What clients send that Lockstep does not use is served and named, or refused by name."""

import contextlib
from unittest import mock

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from lockstep import Client, InvalidRequestError
from lockstep.cluster.apis.core import unknown
from lockstep.cluster.apis.core.unknown import MAX_UNKNOWN_FIELDS
from lockstep.cluster.apis.openai import routes
from tests.support.doors import HELLO, read_reply, wait_until

NOTICE = "X-Lockstep-Notice"
BODIES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HELLO},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [9]},
}
NESTED = {
    "stream_options.chunk_size": {"stream": True, "stream_options": {"chunk_size": 1}},
    "response_format.label": {"response_format": {"type": "text", "label": "a"}},
    "response_format.json_schema.version": {
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}, "version": 2}}
    },
    "structured_outputs.engine": {"structured_outputs": {"regex": "a", "engine": "b"}},
    "stream_options": {"stream_options": {"include_usage": True}},
}


def test_every_field_of_the_official_client_is_known():
    assert set(ChatParams.__annotations__) <= set(routes.CHAT.knows)
    assert set(CompletionParams.__annotations__) <= set(routes.COMPLETION.knows)


@pytest.mark.parametrize("strict", [False, True])
def test_fields_that_clients_send_unasked_are_served(serve, strict):
    site = serve(strict_fields=strict)
    for name, value in {"store": True, "verbosity": "low"}.items():
        reply = site.chat(**{name: value})
        assert reply.status == 200 and reply.headers[NOTICE].startswith(f"{name} has no effect")
    quiet = site.chat(store=False, user="u", session_id="s", stream_interval=2, anything=None)
    assert quiet.status == 200 and NOTICE not in quiet.headers


def test_an_unknown_field_is_named_on_every_route_and_logged_once(serve, caplog):
    site, strict = serve(), serve(strict_fields=True)
    for path, body in BODIES.items():
        plain, reply = site.ask(path, body), site.ask(path, {**body, "team": {"a": 1}})
        assert reply.headers[NOTICE] == "team is not a known field, so it was ignored"
        assert reply.status == 200 and reply.body.get("choices") == plain.body.get("choices")
        assert strict.ask(path, {**body, "team": 1}).body["error"]["param"] == "team"
    assert caplog.text.count("team is not a known field") == 1


def test_one_inside_an_object_is_named_by_its_path(serve):
    site, strict = serve(), serve(strict_fields=True)
    for path, fields in NESTED.items():
        assert site.chat(**fields).headers[NOTICE].startswith(f"{path} ")
        assert strict.chat(**fields).body["error"]["param"] == path


def test_names_stay_text_and_are_bounded(site, caplog):
    reply = site.chat(**{"a\r\nSet-Cookie: b": 1, "日" * 100_000: 1})
    assert reply.headers[NOTICE].startswith(r"a\r\nSet-Cookie: b is not")
    assert len(reply.headers[NOTICE]) < 1000 and "\r" not in caplog.text
    many = {f"field {number}": 1 for number in range(MAX_UNKNOWN_FIELDS)}
    assert site.chat(**many).headers[NOTICE].endswith(" more")
    assert "the limit is" in site.chat(**many, another=1).body["error"]["message"]


def test_every_slip_in_a_real_name_is_refused(site):
    for real in ("seed", "top_p", "max_tokens", "temperature"):
        cuts = [(real[:at], real[at:]) for at in range(len(real) - 1)]
        slips = {a + b[1:] for a, b in cuts} | {a + b[0] + b for a, b in cuts}
        slips |= {a + b[1] + b[0] + b[2:] for a, b in cuts} | {a + "z" + b[1:] for a, b in cuts}
        for slip in (slips | {real.title().replace("_", "")}) - {real}:
            error = site.chat(**{slip: 1}).body["error"]
            assert error["param"] == slip and f"did you mean {real}?" in error["message"]
    assert site.chat(stream=True, stream_options={"include_usages": True}).status == 400


def test_names_that_only_resemble_real_ones_are_served(site):
    names = ["user_id", "message_id", "model_id", "tool_ids", "max_retries", "reasoning", "x"]
    assert site.chat(**dict.fromkeys(names, 1)).headers[NOTICE].count("ignored") == len(names)


def test_known_fields_that_cannot_be_honoured_are_refused(site):
    for post, name, value in [
        (site.chat, "audio", {"voice": "a"}),
        (site.chat, "web_search_options", {}),
        (site.chat, "watermarking", True),
        (site.chat, "prompt", "Hi"),
        (site.complete, "prompt_embeds", "AAAA"),
        (site.complete, "tools", [{"type": "function", "function": {"name": "f"}}]),
    ]:
        assert post(**{name: value}).body["error"]["param"] == name


def test_requests_may_share_a_header_but_not_a_request_id(site):
    site.hold()
    sent = [
        ("mesh", {"prompt": ["a", "b"]}),
        ("mesh", {"prompt": ["a", "b"]}),
        ("mesh-1", {"prompt": "a"}),  # the id of the first one's second prompt
        ("mesh", {"prompt": "a", "request_id": "own"}),
    ]
    with contextlib.ExitStack() as stack:
        waiting = []
        for (header, body), live in zip(sent, (2, 4, 5, 6), strict=True):
            waiting.append(site.send("/v1/completions", body, {"X-Request-Id": header}))
            stack.callback(waiting[-1].close)
            wait_until(lambda live=live: len(site.backend.live) == live)
        assert site.complete(request_id="own").status == 409
        assert site.ask("/load").body == {"server_load": 6}
        site.release()
        replies = [read_reply(connection.getresponse()) for connection in waiting]
    assert [reply.headers["X-Request-Id"] for reply in replies] == [header for header, _ in sent]
    assert len({reply.body["id"] for reply in replies}) == 4
    again = site.ask("/v1/completions", {"prompt": "a"}, {"X-Request-Id": "mesh"})
    assert again.body["id"] == replies[0].body["id"] == "cmpl-mesh"
    assert site.ask("/load").body == {"server_load": 0}


@pytest.mark.parametrize(("repeats", "max_tokens"), [(3000, None), (1000, 2000), (10**6, None)])
def test_every_overflow_has_the_words_that_frameworks_look_for(site, repeats, max_tokens):
    words = ("This model's maximum context length is 2048 tokens", "context_length_exceeded")
    text = "q" * repeats
    replies = [
        site.complete(prompt=text, max_tokens=max_tokens),
        site.chat(messages=[{"role": "user", "content": text}], max_tokens=max_tokens, stream=True),
    ]
    for status, _, body in replies:
        assert status == 400 and all(part in body["error"]["message"] for part in words)
    with Client(site.address) as client, pytest.raises(InvalidRequestError, match=words[1]):
        client.generate(text * 3)


def test_names_that_differ_only_past_what_is_shown_are_judged_once(monkeypatch):
    meant, ignored = mock.Mock(wraps=unknown._meant), {}
    monkeypatch.setattr(unknown, "_meant", meant)
    unknown.only_known({"x" * 100 + str(i): 1 for i in range(1000)}, routes.CHAT.knows, ignored)
    assert (meant.call_count, list(ignored)) == (1, ["x" * 100])
