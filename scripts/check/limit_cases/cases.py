"""The limits that the manual states, each with a request of any size.

The numbers are written out, and not imported, so that the product is held to the manual.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

CONTEXT = 8192
VOCAB_SIZE = 16_384
MAX_LOGPROBS = 255  # the server's flag; a high one reaches the limit on entries in few tokens
MIB = 2**20
HTTP, GRPC = ("http",), ("grpc",)


@dataclass
class Limit:
    """`request(size)` gives a route and a body in HTTP's shape, which gRPC's is made from."""

    name: str
    limit: float
    field: str | None  # which the refusal names
    request: Callable
    usual: int | None = None  # ten times this is tried too
    doors: tuple = ("http", "grpc")
    past: float | None = None  # by default one more than the limit
    grpc_field: str | None = None  # where gRPC has another name
    stated: object = None  # what the refusal quotes, if not the limit itself
    refused_as: tuple = ("400", "INVALID_ARGUMENT")


def complete(**fields):
    return "/v1/completions", {"prompt": "Hi", "max_tokens": 1, **fields}


def chat(**fields):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "max_tokens": 1, "truncate_prompt_tokens": 64, **fields}
    return "/v1/chat/completions", body


def option(name, limit, value=lambda size: size, usual=None, others=None, **more):
    def request(size):
        return complete(**{name: value(size)}, **(others or {}))

    return Limit(f"{name} {more.pop('what', limit)}", limit, name, request, usual, **more)


def real_range(name, low, high, **more):
    for end, beyond in ((low, -math.inf), (high, math.inf)):
        yield option(name, end, past=math.nextafter(end, beyond), stated=f"{end:g}", **more)


def constraint(kind, limit, value, usual, what="characters"):
    def request(size):
        return complete(structured_outputs={kind: value(size)})

    return Limit(f"{kind} {what}", limit, "structured_outputs", request, usual, grpc_field=kind)


def phrases(count, chars):
    return [f"{number:04}".rjust(chars, "a") for number in range(count)]


def nested(depth):
    return json.loads('{"a":' * depth + "0" + "}" * depth)


def prose(chars):
    return ("The future of AI is in the hands of the people. " * (chars // 48 + 1))[:chars]


def schema(chars):
    """A property for each 256 characters, and a description for the rest."""
    fields = {f"field_{number}": {"type": "string"} for number in range(chars // 256)}
    bare = {"type": "object", "properties": fields, "description": ""}
    return {**bare, "description": "é" * (chars - len(compact(bare)))}


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def tools(count, name_chars=8, **function):
    names = phrases(count, name_chars)
    return [{"type": "function", "function": {"name": name, **function}} for name in names]


def turn_with_calls(count):
    return {"role": "assistant", "tool_calls": tools(count, arguments="{}")}


def conversation_of(items):
    turns, rest = divmod(items - 1, 512)
    return chat(messages=[turn_with_calls(511)] * turns + [turn_with_calls(rest)])


def rendering_to(chars):
    template_chars = len("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n")
    return chat(messages=[{"role": "user", "content": prose(chars - template_chars)}])


def response_of(items):
    """Most are a hosted tool's calls, since larger items would first pass the limits on JSON."""
    given = [{"type": "web_search_call"}] * (items - 1) + [{"role": "user", "content": "Hi"}]
    return "/v1/responses", {"input": given, "max_output_tokens": 1, **CUT}


def with_custom_tool(chars):
    grammar = {"syntax": "lark", "definition": f'start: "{"a" * chars}"'}
    custom = {"name": "run", "format": {"type": "grammar", "grammar": grammar}}
    return chat(tools=[{"type": "custom", "custom": custom}], tool_choice="required")


def with_arguments_of(nodes):
    """Each of four calls has an object, a key and a list, which holds a quarter of the rest."""
    each, rest = divmod(nodes - 12, 4)
    lists = ([[]] * (each + extra) for extra in (0, 0, 0, rest))
    calls = [tools(1, arguments=compact({"a": items}))[0] for items in lists]
    return chat(messages=[{"role": "assistant", "tool_calls": calls}])


def response_with_tools(count):
    given = [{"type": "function", "name": name} for name in phrases(count, 8)]
    return "/v1/responses", response_of(1)[1] | {"tools": given, "tool_choice": "required"}


def message_with_tools(count):
    given = [{"name": name, "input_schema": {"type": "object"}} for name in phrases(count, 8)]
    return "/v1/messages", chat(tools=given, tool_choice={"type": "any"})[1]


def response_after(previous, size):
    """It adds about `size` bytes to its conversation, in an item that the model never sees."""
    route, body = response_of(2)
    body["input"][0] = {"type": "web_search_call", "action": "a" * size}
    return route, body | {"previous_response_id": previous}


def body_of(size):
    route, body = complete(user="")
    return route, {**body, "user": "a" * (size - len(compact(body)))}


def detokenized_to(size):
    """Token 0 has 13 characters and token 70 one. The reply's tag and length take 5 bytes."""
    long, short = divmod(size - 5, 13)
    return "/detokenize", {"tokens": [0] * long + [70] * short}


def scored(size):
    return {"prompt": [5] * size, "max_tokens": 0, "prompt_logprobs": MAX_LOGPROBS}


def generating(size):
    """64 choices of 256 tokens with 256 logprobs each make 4,194,304."""
    options = {"logprobs": MAX_LOGPROBS, "ignore_eos": True, "return_tokens_as_token_ids": True}
    return complete(n=64, max_tokens=size, **options)


BEAMS = {"use_beam_search": True}
CUT = {"truncate_prompt_tokens": 64}

SAMPLING = [
    option("allowed_token_ids", 262_144, lambda n: [i % VOCAB_SIZE for i in range(n)], 1000),
    option(
        "allowed_token_ids",
        262_144,
        lambda n: [i % VOCAB_SIZE for i in range(n)],
        others={"n": 256},
        what="in 256 choices",
    ),
    option("bad_words", 1024, lambda n: phrases(n, 1024), 20, what="entries"),
    option("bad_words", 1024, lambda n: phrases(1, n), 20, what="characters"),
    option("logit_bias", 16_384, lambda n: dict.fromkeys(map(str, range(n)), 1), 300),
    option("logprob_token_ids", 128, lambda n: list(range(n)), 4, {"logprobs": 0}),
    option("stop", 64, lambda n: phrases(n, 1024), 4, what="entries"),
    option("stop", 1024, lambda n: phrases(1, n), 20, what="characters"),
    option("stop_token_ids", 1024, lambda n: list(range(n)), 4),
    *real_range("repetition_penalty", 1e-6, 1e6),
    *real_range("presence_penalty", -2, 2),
    *real_range("frequency_penalty", -2, 2),
    *real_range("temperature", 0, 1e6),
    *real_range("min_p", 0, 1),
    *real_range("top_p", 1e-30, 1),
    *real_range("length_penalty", -32, 32, others=BEAMS),
    option("timeout", 10**9, grpc_field="timeout_s", stated="1e+09"),
    option("top_k", -1, past=-2),
    option("seed", 2**64 - 1, doors=HTTP),
    option("seed", -(2**63), past=-(2**63) - 1, doors=HTTP),
    option("n", 256, usual=8),
    option("best_of", 256, usual=8),
    option("best_of", 256, usual=4, others={**BEAMS, "max_tokens": 4}, what="beams"),
    option("logprobs", MAX_LOGPROBS, usual=5),
    option("prompt_logprobs", MAX_LOGPROBS, usual=5),
    option("priority", 2**31 - 1),
    option("priority", -(2**31), past=-(2**31) - 1),
    option("cache_salt", 1024, lambda n: "é" * n, 43),
    option("request_id", 200, lambda n: "a" * n, doors=HTTP),
    option("request_id", 256, lambda n: "é" * n, doors=GRPC),
    option("prompt", CONTEXT - 1, lambda n: [5] * n, 500, what="tokens", stated=CONTEXT),
    option("prompt", 4 * MIB, prose, 100_000, CUT, what="characters", doors=HTTP),
    option("max_tokens", 8, others={"prompt": [5] * (CONTEXT - 8)}, stated=CONTEXT),
    Limit("logprobs generated", 256, "logprobs", generating, 2, stated=4_194_304),
]

CHATS = [
    Limit(
        "messages",
        8192,
        "messages",
        lambda n: chat(messages=[{"role": "user", "content": "Hello there"}] * n),
        100,
    ),
    Limit("messages rendered", 4 * MIB, "messages", rendering_to, 100_000, HTTP),
    Limit("role", 128, "messages", lambda n: chat(messages=[{"role": "a" * n, "content": "Hi"}])),
    Limit("calls in a message", 512, "messages", lambda n: chat(messages=[turn_with_calls(n)]), 5),
    Limit("conversation items", 16_384, "messages", conversation_of, 200, GRPC),
    Limit("tools", 512, "tools", lambda n: chat(tools=tools(n), tool_choice="required"), 20),
    Limit("tool name", 128, "tools", lambda n: chat(tools=tools(1, n), tool_choice="required")),
    Limit(
        "forced tools characters",
        262_144,
        "tools",
        lambda n: chat(tools=tools(1, parameters=schema(n)), tool_choice="required"),
        2000,
    ),
    # The manual says "about": a pattern has a few characters around its words.
    Limit("custom tool", 32_700, "tools", with_custom_tool, 200, HTTP, past=32_769, stated=32_768),
    Limit("calls' arguments", 262_144, "messages", with_arguments_of, 1000),
    Limit(
        "template arguments values",
        262_144,
        "chat_template_kwargs",
        lambda n: chat(chat_template_kwargs={"a": [0] * (n - 2)}),
        100,
    ),
    Limit(
        "template arguments depth",
        64,
        "chat_template_kwargs",
        lambda n: chat(chat_template_kwargs=nested(n)),
        doors=GRPC,
    ),
    constraint("json", 262_144, schema, 2000),
    constraint("regex", 262_144, lambda n: "(a|b)" + prose(n - 5).replace(".", ","), 200),
    constraint("grammar", 262_144, lambda n: 'start: "a" start? //'.ljust(n, "-"), 2000),
    constraint("choice", 16_384, lambda n: phrases(n, 8), 100, what="entries"),
    constraint("choice", 262_144, lambda n: [*phrases(255, 1024), "é" * (n - 255 * 1024)], None),
]

BODIES = [
    Limit("body bytes", 64 * MIB, None, body_of, 400_000, HTTP, refused_as=("413",)),
    Limit("body depth", 64, "body", lambda n: complete(metadata=nested(n - 1)), doors=HTTP),
    Limit(
        "body values",
        1_250_000,
        "body",
        lambda n: ("/detokenize", {"tokens": [70] * n}),
        100_000,
        HTTP,
    ),
    # The body, its three keys, the prompt and the list make six.
    Limit("body nodes", 262_144, "body", lambda n: complete(metadata=[[]] * (n - 6)), 1000, HTTP),
    Limit("body digits", 400, "body", lambda n: complete(metadata=10**n - 1), doors=HTTP),
    Limit(
        "unknown fields",
        64,
        "unknown_64",
        lambda n: complete(**{f"unknown_{number}": 1 for number in range(n)}),
        doors=HTTP,
    ),
    # The field's tag and length take 5 bytes.
    Limit(
        "request bytes",
        4 * MIB,
        None,
        lambda n: ("Abort", {"request_id": "a" * (n - 5)}),
        400_000,
        GRPC,
    ),
    Limit("reply bytes", 4 * MIB, None, detokenized_to, 400_000, GRPC),
    Limit("prompts", 2048, "prompt", lambda n: complete(prompt=["Hi"] * n), 32, HTTP),
    Limit(
        "prompts times choices",
        128,
        "prompt",
        lambda n: complete(prompt=["Hi"] * n, n=64),
        doors=HTTP,
        stated=8192,
    ),
    Limit(
        "prompts times options",
        64,
        "prompt",
        lambda n: complete(prompt=["Hi"] * n, allowed_token_ids=list(range(VOCAB_SIZE))),
        doors=HTTP,
        stated=16_777_216,
    ),
    Limit(
        "choices times echo",
        131_072,
        "n",
        lambda n: complete(prompt=prose(n), n=256, echo=True, return_token_ids=True, **CUT),
        2000,
        HTTP,
        stated=33_554_432,
    ),
    Limit(
        "choices times prompt logprobs",
        256,
        "prompt_logprobs",
        lambda n: complete(n=64, **scored(n)),
        2,
        HTTP,
        stated=4_194_304,
    ),
    Limit(
        "streamed echo with logprobs",
        CONTEXT - 512,
        "max_tokens",
        lambda n: complete(
            prompt=[5] * n, echo=True, logprobs=5, stream=True, max_tokens=512, ignore_eos=True
        ),
        100,
        HTTP,
        stated=CONTEXT,
    ),
]

AGENTS = [
    Limit("response items", 32_768, "input", response_of, 200, HTTP),
    Limit("response tools", 512, "tools", response_with_tools, 20, HTTP),
    Limit("Anthropic's tools", 512, "tools", message_with_tools, 20, HTTP),
    Limit(
        "Anthropic's messages",
        8192,
        "messages",
        lambda n: ("/v1/messages", chat(messages=[{"role": "user", "content": "Hi"}] * n)[1]),
        100,
        HTTP,
    ),
]

LIMITS = SAMPLING + CHATS + BODIES + AGENTS
