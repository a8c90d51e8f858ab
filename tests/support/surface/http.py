"""The HTTP routes, the fields of their bodies and the keys of their replies, from a real door."""

from lockstep.cluster.apis.core.errors import describe
from lockstep.cluster.apis.messages import body as messages
from lockstep.cluster.apis.openai import constraints, params, routes, schema
from lockstep.cluster.apis.responses import body as responses
from lockstep.cluster.apis.responses.store import ResponseStore
from lockstep.cluster.doors.http import control, server
from lockstep.cluster.doors.http.stored import StoredResponses
from lockstep.protos import errors
from lockstep.protos.config import DoorConfig, RequestConfig
from tests.support.backends import scripted_layer
from tests.support.doors import HELLO, serving
from tests.support.surface import changes, pooling
from tests.support.surface.traits import json_keys, struct_fields

_REPLY = '<think>Hm</think>Hi<tool_call>{"name": "f", "arguments": {}}</tool_call>'
_PARSERS = RequestConfig(
    tool_call_parser="hermes", enable_auto_tool_choice=True, reasoning_parser="qwen3"
)
_ALL = {"max_tokens": 200, "prompt_logprobs": 1, "return_token_ids": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}, "prompt_logprobs": None}
_COMPLETION = {"prompt": "Hi there", "logprobs": 1, **_ALL}
_CHAT = {"messages": HELLO, "logprobs": True, "top_logprobs": 1, **_ALL}
_CHAT["tools"] = [{"type": "function", "function": {"name": "f"}}]
_RESPONSE = {"input": "Hi", "tools": [{"type": "function", "name": "f"}], "top_logprobs": 1}
_MESSAGE = {"messages": HELLO, "max_tokens": 200, "tools": [{"name": "f", "input_schema": {}}]}
# Between them, these bring out every key of a reply. None is a GET.
_CALLS = {
    "/v1/completions": [_COMPLETION, _COMPLETION | _STREAM],
    "/v1/chat/completions": [_CHAT, _CHAT | _STREAM],
    "/v1/chat/completions/batch": [_CHAT | {"messages": [HELLO]}],
    "/v1/responses": [_RESPONSE, _RESPONSE | {"stream": True}],
    "/v1/responses/input_tokens": [_RESPONSE],
    "/v1/messages": [_MESSAGE, _MESSAGE | {"stream": True}],
    "/v1/messages/count_tokens": [_MESSAGE],
    "/v1/models": [None],
    "/tokenize": [{"prompt": "Hi"}],
    "/detokenize": [{"tokens": [9]}],
    "/tokenizer_info": [None],
    "/load": [None],
    "/version": [None],
    "/scale": [{"replicas": 1}],
    "/shutdown": [{}],
}


def listing():
    stored = StoredResponses(None, ResponseStore.of(DoorConfig()))
    every_route = server._routes(None, None, stored, DoorConfig())
    found = {f"{route.method} {route.path}": [] for route in every_route}
    layer = scripted_layer(_REPLY, _PARSERS, tokens_per_update=500).layer
    with serving(layer, strict_fields=True, enable_training_routes=True) as site:
        found |= _bodies(site) | changes.listing(site) | pooling.listing()
        for path, bodies in _CALLS.items():
            for body in bodies:
                reply = site.ask(path, body)
                if reply.status == 200:
                    found |= _reply(f"{'GET' if body is None else 'POST'} {path}", reply.body)
        refusal, noted = site.complete(n=0), site.complete(store=True)
        found |= json_keys("POST /v1/messages error", site.ask("/v1/messages", {}).body)
    found |= json_keys("error", refusal.body)
    found |= {f"header {name}": [] for name in noted.headers if name.startswith("X-")}
    for kind in errors.LockstepError.__subclasses__():
        if kind.__module__ == errors.__name__:
            found[f"status {kind.__name__}"] = [str(describe(kind("x")).status)]
    return found


def _reply(route, body):
    name, documents = ("event", body) if isinstance(body, list) else ("reply", [body])
    maps = [
        "added_tokens_decoder",
        "prompt_logprobs",
        *["top_logprobs"] * ("/v1/completions" in route),
    ]
    return json_keys(f"{route} {name}", *documents, maps=maps)


def _bodies(site):
    structs = {
        "/v1/completions": [schema.CompletionBody],
        "/v1/chat/completions": [schema.ChatBody, schema.ChatFields],
        "/tokenize": [schema.TokenizeBody],
        "/detokenize": [schema.DetokenizeBody],
        "/scale": [control.ScaleBody],
    }
    # These are taken out of a body before its struct is filled, so the door is asked of each.
    others = [*params.SAMPLING_FIELDS, *routes._UNUSED]
    others += schema.ChatFields.__struct_fields__
    found = {}
    for path, route, kind in (
        ("/v1/responses", responses.ROUTE, responses.ResponsesBody),
        ("/v1/messages", messages.ROUTE, messages.MessagesBody),
    ):
        owner = f"POST {path} body"
        found |= {owner: [], **{f"{owner} {name}": [] for name in route.knows}}
        found |= struct_fields(owner, kind)
    for path, kinds in structs.items():
        owner, base = f"POST {path} body", _CALLS[path][0]
        found[owner] = []
        for kind in kinds:
            found |= struct_fields(owner, kind)
        base = {"messages": HELLO} if path == "/tokenize" else base
        for name in others:
            reply = site.ask(path, {**base, name: [[]]})
            if reply.status != 404 and f"{name} is not a known field" not in str(reply.body):
                found.setdefault(f"{owner} {name}", [])
        if f"{owner} response_format" in found:
            found |= struct_fields(f"{owner} response_format", constraints.ResponseFormat)
            found |= {f"{owner} structured_outputs {n}": [] for n in constraints.CONSTRAINT_FIELDS}
    return found
