"""Sends one request through either door, with none of our own client's checks in the way."""

import contextlib
import http.client
import json
import time
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
from google.protobuf import json_format
from limit_cases.cases import compact

from lockstep.protos import inference_pb2 as pb

PATIENCE_S = 900
_OPTIONS = {
    "model": "model",
    "priority": "priority",
    "cache_salt": "cache_salt",
    "timeout": "timeout_s",
}


class Outcome(NamedTuple):
    status: str  # "served", an HTTP status or a gRPC code
    field: str | None
    message: str  # the error's, or the start of an HTTP reply
    seconds: float


def over_http(url, route, body, pause_s=0):
    """With `pause_s`, the body's last byte is sent that much later."""
    data = compact(body).encode()
    with contextlib.closing(
        http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_S)
    ) as link:
        start = time.monotonic()
        headers = {"Content-Type": "application/json", "Content-Length": len(data)}
        with contextlib.suppress(ConnectionError):  # a refusal may come before the body has gone
            link.request("POST", route, data[:-1], headers)
            time.sleep(pause_s)
            link.send(data[-1:])
        reply = link.getresponse()
        text = reply.read()
        seconds = time.monotonic() - start
    if reply.status == 200 and b'data: {"error"' not in text:
        return Outcome("served", None, text[:200].decode(errors="replace"), seconds)
    if reply.status == 200:
        return Outcome("failed in mid-stream", None, text[-500:].decode(), seconds)
    error = json.loads(text)["error"]
    return Outcome(str(reply.status), error.get("param"), error["message"], seconds)


def over_grpc(address, route, body):
    method, document = _as_message(route, dict(body))
    if method == "Abort":  # ParseDict would hold the GIL for seconds, and so pause the bystander.
        message = pb.AbortRequest(**document)
    else:
        message = json_format.ParseDict(document, getattr(pb, f"{method}Request")())
    data = message.SerializeToString()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        start = time.monotonic()
        call = channel.unary_stream(f"/lockstep.v1.Inference/{method}")(data, timeout=PATIENCE_S)
        try:
            for _ in call:
                pass
        except grpc.RpcError:
            field = dict(call.trailing_metadata()).get("lockstep-field-bin", b"").decode()
            return Outcome(
                call.code().name, field or None, call.details(), time.monotonic() - start
            )
        return Outcome("served", None, "", time.monotonic() - start)


def _as_message(route, body):
    if route == "Abort":
        return route, body
    if route == "/detokenize":
        return "Detokenize", {"token_ids": body["tokens"]}
    if route == "/v1/embeddings":
        del body["encoding_format"]
        return "Pool", {"inputs": [{"text": text} for text in body.pop("input")], **body}
    body.pop("return_tokens_as_token_ids", None)
    options = {ours: body.pop(name) for name, ours in _OPTIONS.items() if name in body}
    message = {
        "request_id": body.pop("request_id", ""),
        "options": {**options, "strict_max_tokens": True},
        "sampling": body,
    }
    if "structured_outputs" in body:
        [(kind, value)] = body["structured_outputs"].items()
        value = (
            {"values": value} if kind == "choice" else compact(value) if kind == "json" else value
        )
        body["structured_outputs"] = {kind: value}
    if "messages" in body:
        message["images"] = _take_images(body)
        return "Chat", {**message, "conversation": _take_conversation(body)}
    prompt = body.pop("prompt")
    given = {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": {"ids": prompt}}
    return "Generate", {**message, **given}


def _take_images(body):
    """A conversation with pictures has one message, and nothing else in it."""
    parts = body["messages"][0].get("content")
    if not isinstance(parts, list):
        return []
    body["messages"] = [{"role": "user", "image_count": len(parts)}]
    urls = (part["image_url"]["url"] for part in parts)
    return [{"data": url.partition(",")[2]} if "base64" in url else {"url": url} for url in urls]


def _take_conversation(body):
    def turn(message):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return {**message, "tool_calls": calls}

    return {
        "messages": [turn(message) for message in body.pop("messages")],
        "tools": [{"json": compact(tool)} for tool in body.pop("tools", ())],
        "tool_choice": body.pop("tool_choice", None),
        "chat_template_kwargs_json": compact(body.pop("chat_template_kwargs", {})),
    }
