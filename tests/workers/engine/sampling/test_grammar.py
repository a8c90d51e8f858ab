import json
import re
import threading
from array import array

import jsonschema
import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer, normalizers

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.engine.sampling.grammar import Grammar, GrammarCompiler
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run, step_into
from tests.support.models.checkpoints import EOS_TOKEN_ID, tiny_checkpoint

YES_OR_NO = LLMatcher.grammar_from_regex("yes|no")


@pytest.fixture(scope="module")
def engine():
    with started_engine(tiny_checkpoint()) as engine:
        yield engine


def submission(sequence_id, grammar, **options):
    sampling = TokenSampling(100, seed=sequence_id, temperature=1.0, grammar=grammar, **options)
    return Submission(sequence_id, TokenPrompt((5, 6, 7)), sampling)


def text_of(outcome):
    assert (outcome.finish, outcome.token_ids[-1]) == ("stop", EOS_TOKEN_ID)
    tokenizer = Tokenizer.from_file(str(tiny_checkpoint() / "tokenizer.json"))
    return tokenizer.decode(outcome.token_ids[:-1])


def test_sampled_replies_meet_their_schema(engine):
    schema = {
        "type": "object",
        "properties": {
            "n": {"type": "integer", "minimum": 3, "maximum": 40},
            "k": {"enum": [1, "x"]},
        },
        "required": ["n", "k"],
        "additionalProperties": False,
    }
    grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    texts = [text_of(o) for o in run(engine, [submission(i, grammar) for i in range(20)])]
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert len(set(texts)) > 3


@pytest.mark.parametrize("vocab_size", [270, 400])
def test_the_models_vocabulary_need_not_be_the_tokenizers(vocab_size):
    grammar = LLMatcher.grammar_from_regex("[0-9]{3}")
    with started_engine(tiny_checkpoint(vocab_size=vocab_size)) as engine:
        (outcome,) = run(engine, [submission(0, grammar, allowed_token_ids=tuple(range(270)))])
    assert re.fullmatch("[0-9]{3}", text_of(outcome))


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"min_tokens": 50}])
def test_a_complete_grammar_ends_the_reply(engine, options):
    assert text_of(*run(engine, [submission(0, YES_OR_NO, **options)])) in ("yes", "no")


def test_min_tokens_holds_while_the_grammar_can_go_on(engine):
    options = {"min_tokens": 6, "logit_bias": ((EOS_TOKEN_ID, 100.0),)}
    (outcome,) = run(engine, [submission(0, LLMatcher.grammar_from_regex("[0-9]*"), **options)])
    assert re.fullmatch("[0-9]{6}", text_of(outcome))


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (submission(1, "start: undefined_rule"), "undefined_rule"),
        (submission(1, YES_OR_NO, allowed_token_ids=(3,)), "no token is allowed"),
        (
            Submission(1, TokenPrompt((5,)), TokenSampling(9, grammar=YES_OR_NO), output_ids=(3,)),
            "grammar",
        ),
        # Each token can be any of thousands of parses, which is more than one mask may cost.
        (
            submission(1, "start: (" + "|".join(f'/[a-z]/ "{n}"' for n in range(6000)) + ")*"),
            "grammar cannot be followed",
        ),
    ],
    ids=["malformed", "nothing-allowed", "foreign-output", "too-costly"],
)
def test_a_grammar_that_cannot_be_followed_fails_its_own_sequence_only(engine, bad, reason):
    good = submission(0, YES_OR_NO)
    beside, failed = run(engine, [good, bad])
    assert isinstance(failed.error, InvalidRequestError) and reason in str(failed.error)
    assert [beside] == run(engine, [good])


def test_a_slow_compilation_stalls_no_one(engine, monkeypatch):
    slow, compiled = LLMatcher.grammar_from_regex("slow"), threading.Event()
    replay = GrammarCompiler._replay

    def held_replay(self, grammar, output_ids):
        assert grammar != slow or compiled.wait(60)
        return replay(self, grammar, output_ids)

    monkeypatch.setattr(GrammarCompiler, "_replay", held_replay)
    outcomes = {}
    engine.submit([submission(0, slow), submission(1, YES_OR_NO), submission(2, None)])
    while sum(outcome.finish is not None for outcome in outcomes.values()) < 2:
        step_into(engine, outcomes)
    assert set(outcomes) == {1, 2} and engine.step() is None
    compiled.set()
    while engine.has_work:
        step_into(engine, outcomes)
    assert text_of(outcomes[0]) == "slow"


@pytest.mark.parametrize("text", ["<think>a</think>", "x<b>y", "<s>", "e\u0301", "a [X] b"])
def test_forced_text_is_written_whatever_the_tokenizer_makes_of_it(text):
    tokenizer = Tokenizer.from_file(str(tiny_checkpoint() / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<b>", AddedToken("[X]", lstrip=True)])
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = normalizers.NFC()
    compiler = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), (EOS_TOKEN_ID,))
    matcher, ids = compiler.start(f"start: {json.dumps(text)}", ()).result(), []
    compiler.close()
    while not matcher.is_stopped():
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        ids.append(allowed.bit_length() - 1)
        assert matcher.consume_token(ids[-1]), matcher.get_error()
    assert tokenizer.decode(ids) == text


def follow(grammar, text):
    """Mask before each character of `text`, as the engine would if the model wrote it."""
    tokenizer = Tokenizer.from_file(str(tiny_checkpoint() / "tokenizer.json"))
    compiler = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), (EOS_TOKEN_ID,))
    place, tokens = Grammar(compiler, grammar, submission(0, grammar)), array("i", (5, 6, 7))
    place.ready()
    place._matcher.result()
    compiler.close()
    for char in text:
        tokens.extend(tokenizer.encode(char, add_special_tokens=False).ids)
        place.masks(tokens, ())


@pytest.mark.parametrize("rule", ['e e | "~" | "+"', 'e "+" e | "~"'], ids=["chosen", "forced"])
def test_an_ambiguous_grammar_is_stopped_before_it_holds_up_the_steps(rule):
    with pytest.raises(InvalidRequestError, match="probably ambiguous"):
        follow(f"start: e\ne: {rule}", "~+" * 2000)


@pytest.mark.parametrize("rule", ['e "+" "~" | "~"', '"~" ("+" e)?'])
def test_a_long_reply_under_a_plain_recursive_grammar_is_not(rule):
    follow(f"start: e\ne: {rule}", "~+" * 300)
