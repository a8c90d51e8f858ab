"""The everyday calls of the `openai` SDK, LangChain and LiteLLM, for `scripts/check/clients`.

    python framework_calls.py URL MODEL

Each call passes through a relay on loopback, which prints the fields that the framework wrote and
the server's notice. A call fails if it raises, or if the server did not know one of its fields.
"""

import json
import os
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import litellm
import openai
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

URL, MODEL = sys.argv[1:]
HELLO = [{"role": "user", "content": "Is the sky blue?"}]
OVERLONG = [{"role": "user", "content": "1 " * 1_000_000}]

exchanges: list[tuple[list[str], str]] = []  # each body's fields, and its reply's notice


class Verdict(BaseModel):
    """The answer to a question."""

    answer: Literal["yes", "no"]


class Relay(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type")}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(URL + self.path, body, headers))
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            exchanges.append((sorted(json.loads(body)), reply.headers.get("X-Lockstep-Notice", "")))
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.read())

    def log_message(self, *_: object) -> None:
        pass


def raises(kind, call, *args, **options) -> bool:
    try:
        call(*args, **options)
    except kind:
        return True
    return False


def sdk_calls(base: str):
    client = openai.OpenAI(base_url=base, max_retries=0)
    chat, usual = client.chat.completions, {"model": MODEL, "messages": HELLO, "max_tokens": 40}
    tools = [openai.pydantic_function_tool(Verdict)]

    def stream():
        with chat.stream(**usual, stream_options={"include_usage": True}) as events:
            return list(events) and events.current_completion_snapshot.usage.completion_tokens

    yield "chat", lambda: chat.create(**usual, store=True, verbosity="low", user="u").choices
    yield "stream", stream
    yield "parse", lambda: chat.parse(**usual, response_format=Verdict).choices[0].message.parsed
    named = {"type": "function", "function": {"name": "Verdict"}}
    yield "tool", lambda: chat.parse(**usual, tools=tools, tool_choice=named).choices
    yield "completion", lambda: client.completions.create(model=MODEL, prompt="The sky").choices


def langchain_calls(base: str):
    usual = {"base_url": base, "model": MODEL, "max_tokens": 40, "max_retries": 0}
    chat = ChatOpenAI(**usual, stream_usage=True)
    yield "chat", lambda: chat.invoke(HELLO).usage_metadata
    yield "stream", lambda: list(chat.stream(HELLO))
    for method in ("json_schema", "function_calling"):
        yield (
            method,
            lambda how=method: chat.with_structured_output(Verdict, method=how).invoke(HELLO),
        )
    yield "completion", lambda: OpenAI(**usual).generate(["The sky", "The sea"]).generations
    yield "overflow", lambda: raises(ContextOverflowError, chat.invoke, OVERLONG)


def litellm_calls(base: str, provider: str):
    usual = {"model": f"{provider}/{MODEL}", "api_base": base, "max_tokens": 40, "num_retries": 0}
    usual["api_key"] = os.environ["OPENAI_API_KEY"]

    def chat(messages=HELLO, **options):
        return litellm.completion(messages=messages, **usual, **options)

    def parsed():
        return Verdict.model_validate_json(chat(response_format=Verdict).choices[0].message.content)

    overflow = litellm.ContextWindowExceededError
    yield "chat", lambda: chat(metadata={"team": "a"}).choices
    yield "stream", lambda: list(chat(stream=True))
    yield "parse", parsed
    yield "completion", lambda: litellm.text_completion(prompt="The sky", **usual).choices
    yield "overflow", lambda: raises(overflow, chat, OVERLONG)
    yield "streamed overflow", lambda: raises(overflow, lambda: list(chat(OVERLONG, stream=True)))


def main() -> int:
    litellm.suppress_debug_info = True
    relay = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    base, failed = f"http://127.0.0.1:{relay.server_port}/v1", False
    frameworks = {"openai": sdk_calls(base), "LangChain": langchain_calls(base)}
    frameworks |= {f"LiteLLM {p}/": litellm_calls(base, p) for p in ("openai", "hosted_vllm")}
    for framework, calls in frameworks.items():
        for name, call in calls:
            exchanges.clear()
            try:
                problem = "" if call() else "the result is not what it should be"
            except Exception as error:
                problem = f"{error!r:.300}"
            if any("not a known field" in notice for _, notice in exchanges):
                problem = problem or "the server does not know a field"
            failed |= bool(problem)
            print(f"{framework} {name}: {problem or 'ok'}")
            for fields, notice in exchanges:
                print(f"    {' '.join(fields)}{notice and f' ({notice})'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
