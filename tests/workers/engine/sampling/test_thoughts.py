"""Where a thought's budget allows only its closing."""

from array import array

import pytest
from llguidance import LLMatcher

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.engine.sampling.grammar import Grammar, GrammarCompiler
from lockstep.workers.engine.sampling.thoughts import BoundedThought
from tests.support.backends import byte_level_tokenizer

TOKENIZER = byte_level_tokenizer()


def ids(text):
    return tuple(TOKENIZER.token_to_id(char) for char in text.replace(" ", "Ġ"))


@pytest.fixture(scope="module")
def compiler():
    compiler = GrammarCompiler(TOKENIZER.to_str(), TOKENIZER.get_vocab_size(), (0,))
    compiler.tokenizer.result()
    yield compiler
    compiler.close()


@pytest.mark.parametrize(
    ("text", "regex", "allowed"),
    [
        ("<t>a", None, None),
        ("<t>ab", None, "<"),
        ("  <t>ab<", None, "/"),
        ("<t>ab</>", None, "xy"),
        ("<t>ab</>xcdefg", None, None),
        ("<t></", None, "<"),
        ("<u>abcdef", None, None),
        ("<t>!abcdef", None, None),
        ("<t>ab", "<t>ab[#%].*", "#%"),
        ("<t>ab", "<t>ab(</x|#)", "<#"),  # a closing that cannot be finished is not begun
        ("<t>ab<", "<t>ab<(/x|#)", "/#"),
        ("<t>ab#", "<t>ab[#%].*", "<"),
        ("<t>ab</>", "<t>ab</>[yz]", "y"),
    ],
)
def test_the_mask_follows_from_the_tokens_however_they_came(compiler, text, regex, allowed):
    task = TokenSampling(
        99,
        thought_tokens=2,
        thought_opening="<t>",
        thought_endings=("</>", "!"),
        thought_closings=(ids("</>x"), ids("</>y")),
    )
    for known in range(len(text) + 1):  # the rest is a draft
        submission, grammar = Submission(0, TokenPrompt((9,)), task, ids(text[:known])), None
        if regex:
            grammar = Grammar(compiler, LLMatcher.grammar_from_regex(regex), submission)
            grammar.ready()
            grammar._matcher.result()
        thought, tokens = BoundedThought(compiler, submission, grammar), (9, *ids(text[:known]))
        thought.masks(array("i", tokens), ids("zzz"))  # a draft that is refused leaves no trace
        bits = thought.masks(array("i", tokens), ids(text[known:]))[-1][0]
        wanted = allowed and sum(1 << token for token in ids(allowed))
        assert (bits and int.from_bytes(bits, "little")) == wanted
