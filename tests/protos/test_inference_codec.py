import dataclasses
import math

import pytest
from google.protobuf.message import Message

from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.inference_codec import MAX_MESSAGE_BYTES, encode_reply
from lockstep.protos.inference_codec.chat import decode_conversation, encode_conversation
from lockstep.protos.inference_codec.decode_reply import decode_delta
from lockstep.protos.inference_codec.params import decode_sampling, encode_sampling
from lockstep.protos.inference_codec.requests import decode_request, encode_request, parse
from lockstep.protos.text.outputs import Logprob, RequestMetrics
from lockstep.protos.text.requests import (
    ChatPrompt,
    ChoiceDelta,
    PromptEcho,
    Request,
    RequestDelta,
    ToolCallDelta,
    Usage,
)
from lockstep.protos.text.sampling import SamplingParams, StructuredOutputsParams

EVERY_OPTION = {
    "n": 2,
    "best_of": 3,
    "presence_penalty": 0.1,
    "frequency_penalty": -0.2,
    "repetition_penalty": 1.3,
    "temperature": 0.0,
    "top_p": 0.7,
    "top_k": -1,
    "min_p": 0.05,
    "seed": 2**64 - 1,
    "use_beam_search": True,
    "length_penalty": 0.0,
    "early_stopping": "never",
    "stop": ["a", "é"],
    "stop_token_ids": [0],
    "ignore_eos": True,
    "max_tokens": None,
    "min_tokens": 2,
    "logprobs": 0,
    "prompt_logprobs": 0,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "include_stop_str_in_output": True,
    "truncate_prompt_tokens": -1,
    "structured_outputs": StructuredOutputsParams(choice=["", "b"], whitespace_pattern=""),
    "logit_bias": {0: -0.1, 7: 100.0},
    "allowed_token_ids": [3, 1],
    "bad_words": ["x"],
}
CHAT = ChatPrompt(
    messages=[{"role": "user", "content": [{"type": "text", "text": "é"}], "mine": 2**70}],
    tools=[{"type": "function", "function": {"name": "f", "parameters": {"z": 1, "a": 1.0}}}],
    tool_choice={"type": "function", "function": {"name": "f"}},
    parallel_tool_calls=False,
    chat_template_kwargs={"enable_thinking": False},
    add_generation_prompt=False,
    continue_final_message=True,
    parse_output=False,
)


def test_the_api_has_every_sampling_option():
    local = {"output_kind", "guided_decoding", "logits_processors", "extra_args", "flat_logprobs"}
    names = {field.name for field in dataclasses.fields(SamplingParams)} - local
    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == names


def test_both_responses_are_one_message_on_the_wire():
    def shape(kind):
        return [(f.number, f.name, f.type, f.message_type) for f in kind.DESCRIPTOR.fields]

    assert shape(pb.ChatResponse) == shape(pb.GenerateResponse)


@pytest.mark.parametrize("prompt", ["", "Hi", [], [0, 5], CHAT, ChatPrompt([])])
@pytest.mark.parametrize("options", [EVERY_OPTION, {}, {"detokenize": False}])
def test_a_request_survives_the_wire(prompt, options):
    request = Request("a", prompt, SamplingParams(**options), "", False, -3, "", 0.0, False)
    message = encode_request(request)
    received = type(message).FromString(message.SerializeToString())
    # `repr` also sees the order of keys, and 1 from 1.0.
    assert repr(decode_request(received, {"temperature": 0.3, "top_k": 5})) == repr(request)


def parts_of(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None and field.name != "logit_bias":
            for part in [value] if isinstance(value, Message) else value:
                yield from parts_of(part)


def test_a_field_from_a_newer_api_is_refused_at_any_depth():
    sampling = {"structured_outputs": {"choice": {"values": ["a"]}}}
    turn = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    for whole in (
        pb.GenerateRequest(prompt_token_ids={"ids": [1]}, sampling=sampling, options={}),
        pb.ChatRequest(conversation={"messages": [turn], "tools": [{"name": "f"}]}),
    ):
        for part in parts_of(whole):
            part.MergeFromString(b"\xf8\x07\x01")  # field 127
            with pytest.raises(InvalidRequestError, match=f"^{part.DESCRIPTOR.name} field 127"):
                decode_request(parse(type(whole), whole.SerializeToString()), {})
            part.DiscardUnknownFields()


def large_delta(scale, prompt_text):
    position = {7: Logprob(-math.inf, 9, "\ufffd", b"\xf0"), 0: Logprob(-0.1, None, None, None)}
    text, ids = "😀" * 50 * scale, list(range(scale))
    calls = [ToolCallDelta(0, "id", "f", text), ToolCallDelta(1, "", "g", "")]
    choices = [
        ChoiceDelta(1, text, ids, [position] * scale, -2.0, text, calls, "stop", 0),
        ChoiceDelta(0, "", [], [], 0.0, finish_reason="stop", stop_reason="end"),
    ]
    echo = PromptEcho(text if prompt_text else None, ids, [None, *[position] * (scale - 1)], 3)
    return RequestDelta("a", choices, echo, Usage(1, 2, 3), RequestMetrics(*map(float, range(9))))


@pytest.mark.parametrize("prompt_text", [False, True])
@pytest.mark.parametrize("scale", [1, 25_000])
def test_a_delta_survives_the_wire_in_messages_under_the_limit(scale, prompt_text):
    delta = large_delta(scale, prompt_text)
    pieces = list(encode_reply.encode_delta(delta, echo_prompt=True))
    messages = [pb.GenerateResponse.FromString(piece) for piece in pieces]
    assert max(map(len, pieces)) < MAX_MESSAGE_BYTES / 2
    assert [message.continued for message in messages] == [True] * (len(pieces) - 1) + [False]
    assert (len(pieces) == 1) == (scale == 1)
    sent, received = ReplyCollector(), ReplyCollector()
    sent.add(delta)
    received.add(decode_delta(messages, SamplingParams(logprobs=1)))
    assert vars(received) == vars(sent)
    assert [e.token_bytes for e in received.choices[1].logprobs[-1].values()] == [b"\xf0", None]


def test_allowed_tools_and_strict_cross_the_wire():
    subset = {"mode": "required", "tools": [{"type": "function", "function": {"name": "f"}}]}
    chat = dataclasses.replace(CHAT, tool_choice={"type": "allowed_tools", "allowed_tools": subset})
    assert decode_conversation(encode_conversation(chat)) == chat
    typed = decode_conversation(pb.Conversation(tools=[pb.Tool(name="f", strict=True)]))
    assert typed.tools == [{"type": "function", "function": {"name": "f", "strict": True}}]
    strict = StructuredOutputsParams(json="{}", strict=True)
    sent = encode_sampling(SamplingParams(structured_outputs=strict))
    assert decode_sampling(sent, {}).structured_outputs == strict
