"""Detokenizing and stop strings, against the tokenizer's own decoding of the whole sequence."""

import asyncio
import codecs
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.replies.detokenizer import Detokenizer
from lockstep.cluster.requests.replies.stops import StopScanner
from tests.support.backends import byte_level_tokenizer, collect, scripted_bundle, scripted_layer
from tests.support.fuzzing import fuzz
from tests.support.models.sentencepiece import sentencepiece_bundle, sentencepiece_tokenizer

KINDS = {
    "byte_level": (byte_level_tokenizer, scripted_bundle),
    "sentencepiece": (sentencepiece_tokenizer, sentencepiece_bundle),
}
both_kinds = pytest.mark.parametrize("kind", KINDS)
# Few enough fragments that stop strings match, overlap and nearly match all the time.
fragments = st.sampled_from(["a", "b", "ab", " ", " the", "\n", "é", "日本", "😀", "😁", "\x00"])
anything = st.characters(codec="utf-8", exclude_characters="▁\ufffd")
texts = st.lists(st.one_of(fragments, fragments, anything), max_size=20).map("".join)
stop_lists = st.lists(st.lists(fragments, min_size=1, max_size=3).map("".join), max_size=3)


@functools.cache
def bundle_of(kind):
    return KINDS[kind][1]()


def decode_reply(tokenizer, reply_ids):
    prompt_ids = tokenizer.encode("Hi").ids
    return tokenizer.decode(prompt_ids + list(reply_ids)).removeprefix("Hi")


def cut_at_stop(text, stops, include):
    for end in range(1, len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


@both_kinds
@fuzz(examples=200)
@given(text=texts, stops=stop_lists, include=st.booleans(), chunk=st.integers(2, 5))
def test_chunks_add_up_to_the_unstreamed_reply(kind, text, stops, include, chunk):
    tokenizer = KINDS[kind][0]()
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    expected, stop = cut_at_stop(decode_reply(tokenizer, ids), stops, include)

    async def replies():
        served = scripted_layer(ids, bundle=bundle_of(kind))
        for served.backend.tokens_per_update in (1, chunk, 1000):
            yield await collect(
                served.layer, stop=stops, include_stop_str_in_output=include, logprobs=1
            )

    async def check():
        streamed, chunked, whole = [reply async for reply in replies()]
        assert len(whole.deltas) == 1
        assert streamed.choices == chunked.choices == whole.choices
        assert streamed.usage == chunked.usage == whole.usage
        [choice] = whole.choices
        assert choice.text == expected
        if stop is not None:
            assert choice.stop_reason == stop
            before_last = b"".join(
                scores[token].token_bytes
                for token, scores in zip(choice.token_ids[:-1], choice.logprobs, strict=False)
            )
            assert stop.encode() not in before_last

    asyncio.run(check())


@fuzz(examples=300)
@given(
    chunks=st.lists(st.text("abc", max_size=4), max_size=10),
    stops=st.lists(st.text("abc", min_size=1, max_size=6), min_size=1, max_size=4),
    include=st.booleans(),
    unarmed=st.integers(0, 3),
)
def test_stop_strings_hold_back_just_what_a_naive_search_would(chunks, stops, include, unarmed):
    scanner, seen, shown = StopScanner(stops, include), "", ""
    for number, chunk in enumerate(chunks):
        shown += scanner.feed(chunk, armed=number >= unarmed)
        for char in chunk:
            seen += char
            if number >= unarmed and (ending := [stop for stop in stops if seen.endswith(stop)]):
                assert scanner.matched == max(ending, key=len)
                assert shown == (seen if include else seen.removesuffix(scanner.matched))
                return
        beginnings = [stop[:end] for stop in stops for end in range(len(stop))]
        assert scanner.held == max(filter(seen.endswith, beginnings), key=len)
        assert (shown + scanner.held, scanner.matched) == (seen, None)


@functools.cache
def vocabulary_of(kind):
    return Vocabulary(bundle_of(kind).tokenizer)


@fuzz(examples=200)
@given(
    st.lists(st.integers(0, 255) | st.sampled_from("é日😀".encode()) | st.just("▁the")), st.data()
)
def test_any_byte_fallback_tokens_decode_as_python_decodes_their_bytes(pieces, data):
    tokenizer, pieces = sentencepiece_tokenizer(), [*pieces, "▁the"]
    ids = [tokenizer.token_to_id(p if p == "▁the" else f"<0x{p:02X}>") for p in pieces]
    spelled = [b" the" if piece == "▁the" else bytes([piece]) for piece in pieces]
    in_prompt = data.draw(st.integers(0, len(ids) - 1))
    python = codecs.getincrementaldecoder("utf-8")("replace")
    python.decode(b"".join(spelled[:in_prompt]))
    step = Detokenizer(vocabulary_of("sentencepiece"), ids[:in_prompt], frozenset()).step
    assert list(map(step, ids[in_prompt:])) == list(map(python.decode, spelled[in_prompt:]))


@fuzz(examples=200)
@given(data=st.data())
def test_any_byte_level_ids_decode_as_the_tokenizer_decodes_them(data):
    tokenizer, vocabulary = byte_level_tokenizer(), vocabulary_of("byte_level")
    ids = data.draw(st.lists(st.integers(0, tokenizer.get_vocab_size() + 3), max_size=12))
    ids += tokenizer.encode(".").ids  # which settles any unfinished character
    for hidden in (vocabulary.special_ids, frozenset()):
        step = Detokenizer(vocabulary, [], hidden).step
        assert "".join(map(step, ids)) == tokenizer.decode(ids, skip_special_tokens=bool(hidden))


@both_kinds
async def test_a_reply_cut_anywhere_has_no_replacement_character(kind):
    served = scripted_layer("a😀日本語é🎉", bundle=bundle_of(kind))
    for max_tokens in range(1, 24):
        [choice] = (await collect(served.layer, max_tokens=max_tokens)).choices
        assert "a😀日本語é🎉".startswith(choice.text.lstrip())


@both_kinds
async def test_a_reply_completes_the_character_that_the_prompt_began(kind):
    ids = KINDS[kind][0]().encode("a🎉b").ids
    served = scripted_layer(ids[-2:], bundle=bundle_of(kind))
    assert (await collect(served.layer, ids[:-2])).choices[0].text == "🎉b"


async def test_a_sentencepiece_reply_keeps_its_leading_space():
    served = scripted_layer("the fox", bundle=sentencepiece_bundle())
    [choice] = (await collect(served.layer, logprobs=0)).choices
    assert choice.text == " the fox"
    assert choice.logprobs[0][choice.token_ids[0]].decoded_token == " the"


async def test_a_stop_string_is_never_streamed_and_a_false_start_is_released():
    served = scripted_layer("ABC DEFGx DEFGHIJ and more")
    reply = await collect(served.layer, stop="DEFGHIJ")
    assert reply.choices[0].text == "ABC DEFGx "
    assert len(served.backend.aborted) == 1
    served.backend.script = "ABC DEFG"
    assert (await collect(served.layer, stop="DEFGHIJ")).choices[0].text == "ABC DEFG"


async def test_stop_strings_wait_for_min_tokens():
    served = scripted_layer("\nq\nz")
    assert (await collect(served.layer, stop="\n", min_tokens=1)).choices[0].text == "\nq"


async def test_stop_tokens_and_special_tokens():
    tokenizer = byte_level_tokenizer()
    served = scripted_layer("q<|im_start|>z!x")
    bang = tokenizer.token_to_id("!")

    async def outcome(**options):
        [choice] = (await collect(served.layer, **options)).choices
        return choice.text, choice.stop_reason, len(choice.token_ids)

    assert await outcome() == ("qz!x", None, 6)
    assert await outcome(skip_special_tokens=False) == ("q<|im_start|>z!x", None, 6)
    assert await outcome(stop_token_ids=[bang]) == ("qz", bang, 4)
    assert await outcome(stop_token_ids=[bang], include_stop_str_in_output=True) == ("qz!", bang, 4)
    assert await outcome(detokenize=False) == ("", None, 6)


async def test_added_tokens_that_spell_spaces_print_as_spaces_when_joined():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?"))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    tokenizer.add_tokens(["\n", "▁▁▁▁"])
    tokenizer.add_special_tokens(["<|im_end|>"])
    served = scripted_layer([2, 3, 3, 0], bundle=scripted_bundle(tokenizer))
    reply = await collect(served.layer, "a", spaces_between_special_tokens=False)
    assert reply.choices[0].text == "\n" + " " * 8 + "a"


async def test_spaces_between_special_tokens_where_the_decoder_writes_them():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?"))
    tokenizer.add_special_tokens(["<x>", "<|im_end|>"])
    served = scripted_layer([2, 2, 0], bundle=scripted_bundle(tokenizer))
    for spaces, text in ((True, " <x> <x> a"), (False, " <x><x> a")):
        reply = await collect(
            served.layer, "a", skip_special_tokens=False, spaces_between_special_tokens=spaces
        )
        assert reply.choices[0].text == text
