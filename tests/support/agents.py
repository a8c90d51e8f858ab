"""An agent on each of the three chat APIs, through the official SDKs.

Each keeps its conversation as its SDK returns it, and the SDKs validate every reply and event
against their own types.
"""

import itertools
import json
from dataclasses import dataclass, field

import anthropic
import openai

from tests.support.doors import PATIENCE_S

# As Qwen's does, this shows tools, calls and thoughts just as the model writes them.
AGENT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    'Call one as <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call><|im_end|>\n'
    "{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
_STRICT = {"max_retries": 0, "timeout": PATIENCE_S, "_strict_response_validation": True}


def written_call(name, **arguments):
    """A call as the model of `AGENT_TEMPLATE` writes it."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


@dataclass
class Said:
    """One reply, in terms that the three APIs share."""

    thought: str
    text: str
    calls: list  # each a name and its arguments
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = field(default=0, compare=False)


class Agent:
    """`turn` sends the conversation, and adds the reply to it."""

    def __init__(self, url, model, system="Be brief.", tools=(WEATHER,), api_key="none"):
        self.client = self._connect(url, api_key)
        self.history = []
        self._model, self._system, self._tools = model, system, tools
        self._unanswered = []
        self._turns = itertools.count()

    def say(self, text, role="user"):
        self.history.append({"role": role, "content": text})
        return self

    def answer_calls(self, text):
        self.history += self._results(self._unanswered, text)
        return self

    def turn(self, stream=False, *, force=None, limit=500, on_event=lambda: None, **extra):
        """`force` names a tool to call. `extra` are fields that the three APIs name alike."""
        # Claude Code starts its system prompt with such a line, and proxies pass that on.
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={next(self._turns):05x};"
        common = {"model": self._model, "extra_body": extra}
        return self._turn(stream, header, force, limit, on_event, common)

    def _connect(self, url, api_key):
        return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, **_STRICT)


class ChatAgent(Agent):
    def _results(self, ids, text):
        return [{"role": "tool", "tool_call_id": each, "content": text} for each in ids]

    def _turn(self, stream, header, force, limit, on_event, common):
        body = {
            "messages": [{"role": "system", "content": f"{header}\n{self._system}"}, *self.history],
            "tools": [{"type": "function", "function": tool} for tool in self._tools],
            "tool_choice": {"type": "function", "function": {"name": force}} if force else "auto",
            "max_tokens": limit,
            **common,
        }
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in self.client.chat.completions.create(
                **body, stream=True, stream_options=usage
            ):
                state.handle_chunk(chunk)
                on_event()
            reply = state.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**body)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.to_dict())
        calls = message.tool_calls or []
        self._unanswered = [call.id for call in calls]
        return Said(
            getattr(message, "reasoning", None) or "",
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )


class ResponsesAgent(Agent):
    def _results(self, ids, text):
        return [{"type": "function_call_output", "call_id": each, "output": text} for each in ids]

    def _turn(self, stream, header, force, limit, on_event, common):
        body = {
            "instructions": f"{header}\n{self._system}",
            "input": self.history,
            "tools": [{"type": "function", **tool} for tool in self._tools],
            "tool_choice": {"type": "function", "name": force} if force else "auto",
            "max_output_tokens": limit,
            "store": False,
            **common,
        }
        if stream:
            streamed = ""
            with self.client.responses.stream(**body) as events:
                for event in events:
                    streamed += event.delta if event.type == "response.output_text.delta" else ""
                    on_event()
            reply = event.response
            assert streamed == reply.output_text
        else:
            reply = self.client.responses.create(**body)
        self.history += [item.to_dict(warnings=False) for item in reply.output]
        calls = [item for item in reply.output if item.type == "function_call"]
        self._unanswered = [call.call_id for call in calls]
        return Said(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )


class MessagesAgent(Agent):
    def _connect(self, url, api_key):
        return anthropic.Anthropic(base_url=url, api_key=api_key, **_STRICT)

    def _results(self, ids, text):
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": text} for each in ids]
        return [{"role": "user", "content": blocks}]

    def _turn(self, stream, header, force, limit, on_event, common):
        body = {
            "system": [{"type": "text", "text": text} for text in (header, self._system)],
            "messages": self.history,
            "tools": [
                {
                    "name": t["name"],
                    "description": t["description"],
                    "input_schema": t["parameters"],
                }
                for t in self._tools
            ],
            "tool_choice": {"type": "tool", "name": force} if force else {"type": "auto"},
            "max_tokens": limit,
            **common,
        }
        if stream:
            with self.client.messages.stream(**body) as events:
                for _ in events:
                    on_event()
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**body)
        self.history.append({"role": "assistant", "content": reply.content})
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        self._unanswered = [call.id for call in calls]
        return Said(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.cache_read_input_tokens,
        )


AGENTS = (ChatAgent, ResponsesAgent, MessagesAgent)
