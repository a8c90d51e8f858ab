"""Sends an `Ask` through its API, and reads the `Answer` out of that API's reply."""

import asyncio
import contextlib
import http.client
import json
from urllib.parse import urlsplit

from lockstep import AsyncClient, Client
from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos.errors import DeadlineError
from tests.support import pictures
from tests.support.cluster.clusters import PATIENCE_S
from tests.support.doors import read_reply
from tests.support.tenants import bearer, key_of
from tests.support.together.asks import (
    POOLING_APIS,
    REGEX,
    SCHEMA,
    TOOL,
    Answer,
    answer_of,
    floats,
    pooled_answer,
    pooling_request,
)


class HttpError(Exception):
    """A refusal, or a stream that failed. Its arguments are the status and the error."""

    @property
    def is_unavailable(self):
        """Once a stream has begun, only its last event can say so."""
        status, error = self.args
        return 503 in (status, error.get("code")) or "router was lost" in error["message"]


def send(server, name, ask):
    """`server` has an `http_url` and a `grpc_address`, and serves the model as `name`."""
    model = ask.model or name
    if ask.api == "grpc":
        with Client(server.grpc_address, key_of(ask.who), model=model) as client:
            return _generate(client, ask)
    if ask.api.startswith("grpc"):
        return asyncio.run(_pool(AsyncClient(server.grpc_address, key_of(ask.who)), ask, model))

    def post(path, body):
        return _post(server.http_url, path, {"model": model, **body}, ask.who)

    return _HTTP_APIS[ask.api](post, ask).as_told_by(ask.api)


def abandon(server, name, ask):
    """Send it over gRPC, and leave at the first word of its reply, or soon if it pools."""
    with Client(server.grpc_address, key_of(ask.who), model=ask.model or name) as client:
        if ask.api in POOLING_APIS:
            with contextlib.suppress(DeadlineError):
                client.score("Who?", ask.texts, timeout_s=0.01)
            return
        with contextlib.closing(client.stream(ask.prompt(), ask.params())) as deltas:
            next(deltas)


def _generate(client, ask):
    reply = ReplyCollector()
    for delta in client.stream(ask.prompt(), ask.params()):
        reply.add(delta)
    return answer_of(reply)


async def _pool(client, ask, model):
    try:
        return pooled_answer(await client.pool(pooling_request(ask, model)))
    finally:
        await client.close()


def _post(url, path, body, who):
    with contextlib.closing(
        http.client.HTTPConnection(urlsplit(url).netloc, None, PATIENCE_S)
    ) as c:
        c.request(
            "POST", path, json.dumps(body), {"Content-Type": "application/json", **bearer(who)}
        )
        status, _, reply = read_reply(c.getresponse())
    last = reply[-1] if isinstance(reply, list) else reply
    if error := last.get("response", last).get("error"):
        raise HttpError(status, error)
    return reply


def _fields(ask):
    """Those that every API takes under one name."""
    regex = {"structured_outputs": {"regex": REGEX}} if ask.grammar == "regex" else {}
    return {**ask.sampling, **regex, "stream": ask.stream}


def _openai(post, path, ask, body, text_of, logprobs_of):
    if ask.grammar == "schema":
        named = {"name": "x", "schema": SCHEMA}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if ask.stream:
        body["stream_options"] = {"include_usage": True}
    reply = post(path, _fields(ask) | body)
    events, count = reply if ask.stream else [reply], ask.sampling.get("n", 1)
    texts, numbers = [""] * count, [[] for _ in range(count)]
    for choice in (choice for event in events for choice in event["choices"]):
        texts[choice["index"]] += text_of(choice)
        numbers[choice["index"]] += floats(logprobs_of(choice.get("logprobs") or {}))
    usage, [fingerprint] = events[-1]["usage"], {event["system_fingerprint"] for event in events}
    texts = [json.loads(text) for text in texts] if ask.grammar == "tool" else texts
    return Answer(texts, numbers, usage["prompt_tokens"], usage["completion_tokens"], fingerprint)


def _completions(post, ask):
    def logprobs_of(logprobs):
        return logprobs.get("token_logprobs", [])

    body = {"prompt": ask.text, "logprobs": 0}
    return _openai(post, "/v1/completions", ask, body, lambda choice: choice["text"], logprobs_of)


def _chat(post, ask):
    def text_of(choice):
        said = choice["delta" if ask.stream else "message"]
        calls = [call["function"].get("arguments", "") for call in said.get("tool_calls") or ()]
        return "".join([said.get("content") or "", *calls])

    def logprobs_of(logprobs):
        return [token["logprob"] for token in logprobs.get("content") or ()]

    chat = ask.prompt()
    body = {"messages": chat.messages, "logprobs": True}
    if chat.tools:
        body |= {"tools": chat.tools, "tool_choice": chat.tool_choice}
    return _openai(post, "/v1/chat/completions", ask, body, text_of, logprobs_of)


def _responses(post, ask):
    content = [{"type": "input_text", "text": ask.text}]
    for file in ask.picture_files():
        content.append({"type": "input_image", "image_url": pictures.data_url(file)})
    body = _fields(ask) | {"input": [{"role": "user", "content": content}]}
    body |= {"include": ["message.output_text.logprobs"]}
    body["max_output_tokens"] = body.pop("max_tokens")
    if ask.grammar == "schema":
        body["text"] = {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}
    if ask.grammar == "tool":
        body["tools"] = [{"type": "function", **TOOL}]
        body["tool_choice"] = {"type": "function", "name": TOOL["name"]}
    reply = post("/v1/responses", body)
    response = reply[-1]["response"] if ask.stream else reply
    [item], usage = response["output"], response["usage"]
    part = item["content"][0] if "content" in item else {"text": item["arguments"], "logprobs": []}
    text = "".join(event.get("delta", "") for event in reply) if ask.stream else part["text"]
    return Answer(
        [json.loads(text) if ask.grammar == "tool" else text],
        [floats([token["logprob"] for token in part["logprobs"]])],
        usage["input_tokens"],
        usage["output_tokens"],
        response["system_fingerprint"],
    )


def _messages(post, ask):
    content = [{"type": "text", "text": ask.text}]
    for file in ask.picture_files():
        source = {"type": "base64", "data": pictures.data_url(file).partition(",")[2]}
        content.append({"type": "image", "source": source | {"media_type": "image/png"}})
    body = _fields(ask) | {"messages": [{"role": "user", "content": content}]}
    if ask.grammar == "schema":
        body["output_config"] = {"format": {"type": "json_schema", "schema": SCHEMA}}
    if ask.grammar == "tool":
        tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": SCHEMA}
        body |= {"tools": [tool], "tool_choice": {"type": "tool", "name": TOOL["name"]}}
    reply = post("/v1/messages", body)
    if ask.stream:
        message, deltas = reply[0]["message"], [event.get("delta", {}) for event in reply]
        text = "".join(delta.get("text", delta.get("partial_json", "")) for delta in deltas)
        text = json.loads(text) if ask.grammar == "tool" else text
        usage = message["usage"] | reply[-2]["usage"]
    else:
        message, [block], usage = reply, reply["content"], reply["usage"]
        text = block["input" if ask.grammar == "tool" else "text"]
    prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
    return Answer(
        [text], None, prompt_tokens, usage["output_tokens"], message["system_fingerprint"]
    )


def _pooled(reply, entries, key):
    entries = sorted(reply[entries], key=lambda entry: entry["index"])
    numbers = [floats(entry[key] if key == "embedding" else [entry[key]]) for entry in entries]
    return Answer([], numbers, reply["usage"]["prompt_tokens"], 0, reply["system_fingerprint"])


def _embeddings(post, ask):
    return _pooled(post("/v1/embeddings", {"input": ask.texts}), "data", "embedding")


def _score(post, ask):
    return _pooled(post("/score", {"queries": "Who?", "documents": ask.texts}), "data", "score")


def _rerank(post, ask):
    reply = post("/v2/rerank", {"query": "Who?", "documents": ask.texts})
    return _pooled(reply, "results", "relevance_score")


_HTTP_APIS = {
    "completions": _completions,
    "chat": _chat,
    "responses": _responses,
    "messages": _messages,
    "embeddings": _embeddings,
    "score": _score,
    "rerank": _rerank,
}
