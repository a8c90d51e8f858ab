"""Thinking budgets, on a real engine whose random model would never end a thought."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from lockstep import LLM, RequestWarning, SamplingParams, StructuredOutputsParams
from lockstep.cluster.requests.parsers.formats import CALL_FORMATS, THOUGHT_FORMATS
from lockstep.cluster.requests.validation.budgets import EFFORT_BUDGETS
from tests.support.call_templates import TEMPLATES
from tests.support.models.checkpoints import EOS_TOKEN_ID, tiny_checkpoint
from tests.support.round_trips import ASKED

OPENS_THOUGHT = TEMPLATES["qwen3.5"].source
HARMONY = [*sorted(m for m in CALL_FORMATS["openai"].markers if m[0] == "<"), "<|call|>"]
UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": UNIT}}


@pytest.fixture(scope="module", params=["tokens", "spelled"])
def llm(request, tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint(vocab_size=400), tmp_path_factory.mktemp("m") / "m")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if request.param == "tokens":
        tokenizer.add_special_tokens([*THOUGHT_FORMATS["qwen3"].markers, *HARMONY])
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(str(folder), device="cpu", max_model_len=2048, chat_template=OPENS_THOUGHT) as llm:
        llm.encode = lambda text: tokenizer.encode(text, add_special_tokens=False).ids
        yield llm


def reply(llm, budget, chat=None, bias=None, **options):
    """The model is kept to the letter a, wherever it has a choice."""
    bias = {EOS_TOKEN_ID: -50, llm.encode("a")[0]: 50, **(bias or {})}
    options = {"max_tokens": 200, "temperature": 0, "logit_bias": bias, **options}
    params = SamplingParams(thinking_token_budget=budget, **options)
    return llm.chat(ASKED, params, False, **{"parse_output": True, **(chat or {})})[0].outputs[0]


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_thought_ends_at_its_budget(llm, budget):
    said, thought = reply(llm, budget, max_tokens=30), "\n".rjust(budget, "a")
    assert (said.reasoning, set(said.text)) == (thought, {"a"})
    whole = reply(llm, budget, {"parse_output": False}, max_tokens=30, skip_special_tokens=False)
    assert whole.text == thought + "</think>" + said.text
    params = SamplingParams(max_tokens=30, seed=1, thinking_token_budget=budget, ignore_eos=True)
    [completed] = llm.generate(
        {"prompt_token_ids": llm.encode("So <think>")}, params, use_tqdm=False
    )
    closing = llm.encode("</think>")
    assert completed.outputs[0].token_ids[len(thought) :][: len(closing)] == closing


def test_an_effort_is_a_budget_unless_one_is_given(llm):
    def thought(effort, budget=None):
        chat = {"chat_template_kwargs": {"reasoning_effort": effort}}
        return len(reply(llm, budget, chat, max_tokens=300).reasoning or "")

    last_words = "\n\nI must answer now.\n"
    own = EFFORT_BUDGETS["minimal"] - len(llm.encode(last_words))
    assert (thought("none"), thought("minimal")) == (1, own + len(last_words))
    assert reply(llm, 60).reasoning.lstrip("a") == last_words
    assert (thought("minimal", 3), thought("max"), thought("minimal", -1)) == (3, 300, 300)
    assert reply(llm, -1, use_beam_search=True, logit_bias=None, max_tokens=2).token_ids


def test_a_grammar_takes_over_from_a_thought_that_was_cut(llm):
    said = reply(llm, 4, structured_outputs=StructuredOutputsParams(choice=["yes"]))
    assert (said.reasoning, said.text, said.finish_reason) == ("aaa\n", "yes", "stop")
    said = reply(llm, 4, {"tools": [TOOL], "tool_choice": TOOL})
    [call] = said.tool_calls
    assert (said.reasoning, call.name, [*json.loads(call.arguments)]) == ("aaa\n", "f", ["unit"])


def test_harmony_goes_on_to_an_answer_or_a_call(llm):
    chat = {"chat_template": TEMPLATES["harmony"].source}
    bias = {llm.encode(" ")[0]: -20}
    said = reply(llm, 5, chat, structured_outputs=StructuredOutputsParams(regex="b"))
    assert (said.reasoning, said.text) == ("aaaaa", "b")
    said = reply(llm, 5, chat | {"tools": [TOOL], "tool_choice": "required"}, bias)
    assert (said.reasoning, said.finish_reason, len(said.tool_calls)) == ("aaaaa", "tool_calls", 1)


def test_a_reply_that_opens_no_thought_is_left_alone(llm):
    chat = {"chat_template": TEMPLATES["hermes"].source}
    assert reply(llm, 0, chat, max_tokens=9).text == "a" * 9


def test_a_budget_that_can_have_no_effect_is_named(llm):
    with pytest.warns(RequestWarning, match="can have no thought"):
        reply(llm, 3, {"chat_template": TEMPLATES["olmo 3"].source}, max_tokens=5)
    with pytest.warns(RequestWarning, match="allowed_token_ids"):
        assert reply(llm, 3, allowed_token_ids=llm.encode("a"), max_tokens=5).reasoning == "a" * 5
