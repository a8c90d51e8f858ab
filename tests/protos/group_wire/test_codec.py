import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.protos.errors import GenerationError, InvalidRequestError
from lockstep.protos.group_wire import codec, group_pb2
from lockstep.protos.model import Adapter
from lockstep.protos.pictures import Picture, PictureSpan
from lockstep.protos.tenants import DEFAULT_TENANT
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    GroupLoad,
    HeldPrefixes,
    PagePurge,
    Pooling,
    Scoring,
    SequenceUpdate,
    StepReport,
    Submission,
    TokenLogprobs,
    TokenSampling,
    WeightCheck,
)

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
u32, u64 = st.integers(0, 2**32 - 1), st.integers(0, 2**64 - 1)
i64 = st.integers(-(2**63), 2**63 - 1)
reals = st.floats(allow_nan=False)
texts = st.sampled_from(["", "tenant", "\ud800\x00é"])


def tuples(elements):
    return st.lists(elements, max_size=3).map(tuple)


def every_field(cls, **strategies):
    """Fails when a field is added to `cls` and not to this test, and so not to the wire."""
    assert set(strategies) == {field.name for field in dataclasses.fields(cls) if field.init}
    return st.builds(cls, **strategies)


modes = st.sampled_from(["raw_logprobs", "processed_logits"])
samplings = st.builds(
    TokenSampling,
    logprobs_mode=modes,
    **dict.fromkeys(["max_tokens", "seed", "top_k", "min_tokens"], u64),
    **dict.fromkeys(["temperature", "top_p", "min_p", "presence_penalty"], reals),
    **dict.fromkeys(["frequency_penalty", "repetition_penalty"], reals),
    **dict.fromkeys(["logprobs", "prompt_logprobs"], st.none() | u32),
    ignore_eos=st.booleans(),
    stop_token_ids=tuples(u32),
    logit_bias=tuples(st.tuples(u32, reals)),
    allowed_token_ids=st.none() | tuples(u32),
    bad_words=tuples(tuples(u32)),
    grammar=st.none() | texts,
)
pictures = st.sampled_from([Picture.of(1, n, bytes(range(n, 4 * n))) for n in (1, 2, 5)])
prompts = every_field(
    TokenPrompt,
    pictures=tuples(every_field(PictureSpan, start=u32, length=u32, picture=pictures)),
    ids=st.sampled_from([(), (1, 2), (3,)]),
    fingerprint=texts,
    cache_salt=texts,
    adapter=st.none()
    | every_field(
        Adapter, location=texts, revision=st.none() | st.just("c0ffee"), digest=st.just("ab12")
    ),
)
submissions = every_field(
    Submission,
    **dict.fromkeys(["sequence_id", "attempt"], u64),
    **dict.fromkeys(["choice", "pinned_tokens"], u32),
    prompt=prompts,
    task=samplings
    | every_field(Scoring, prompt_logprobs=st.none() | u32, option_tokens=u32, logprobs_mode=modes)
    | every_field(Pooling, first_pooled=u32, second_text=u32)
    | st.sampled_from([WeightCheck(), PagePurge()]),
    output_ids=tuples(u32),
    replayed_ids=tuples(u32),
    marked=st.booleans(),
    family=st.none() | i64,
    priority=i64,
    call_id=st.text(max_size=4),
    tenant=st.just(DEFAULT_TENANT),  # no group is told of it
    source=st.sampled_from(["", "::1:4711"]),
)
positions = st.builds(
    lambda logprob, rank, top: TokenLogprobs(logprob, rank, tuple(top), tuple(top.values())),
    reals | st.just(-math.inf),
    u32,
    st.dictionaries(u32, reals, max_size=2),
)
updates = every_field(
    SequenceUpdate,
    **dict.fromkeys(["sequence_id", "attempt"], u64),
    **dict.fromkeys(["queue_s", "scheduler_s", "forward_s", "execute_s"], reals),
    **dict.fromkeys(["logprobs", "prompt_logprobs"], st.none() | tuples(positions)),
    token_ids=st.tuples(u32) | tuples(u32),
    finish=st.sampled_from([None, "stop", "length"]),
    error=st.none(),
    cached_tokens=u32,
    marks=tuples(u32),
    pooled=st.none() | st.binary(min_size=4, max_size=8),
)


@quick
@given(st.lists(u64, max_size=3), st.lists(submissions, max_size=3), u32)
def test_orders_survive_the_wire(aborts, submissions, credit):
    orders = codec.Orders(aborts, submissions, credit)
    decoded = codec.decode_orders(codec.encode_orders(orders))
    assert decoded == orders
    assert repr(decoded) == repr(orders)  # equality leaves some fields out
    for submission in decoded.submissions:
        for picture in (span.picture for span in submission.prompt.pictures):
            assert Picture.of(picture.height, picture.width, picture.pixels) == picture


@quick
@given(
    tuples(updates),
    st.builds(GroupLoad, *[u64] * len(GroupLoad._fields)),
    st.none() | st.builds(HeldPrefixes, st.just("host:1"), st.dictionaries(i64, st.booleans())),
    reals,
)
def test_reports_survive_the_wire(updates, load, prefixes, stalled_s):
    report = StepReport(updates, load, prefixes)
    assert codec.decode_report(codec.encode_report(report, stalled_s)) == (report, stalled_s)


class EngineOnlyError(GenerationError):
    pass


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (InvalidRequestError("bad \ud800", "grammar"), InvalidRequestError),
        (EngineOnlyError("not finite"), GenerationError),
    ],
)
def test_errors_keep_their_public_class_message_and_field(error, kind):
    report = StepReport((SequenceUpdate(1, 0, (), "error", error=error),), GroupLoad())
    decoded = codec.decode_report(codec.encode_report(report, 0.0))[0].updates[0].error
    assert (type(decoded), str(decoded), vars(decoded)) == (kind, str(error), vars(error))


def test_choices_share_one_copy_of_their_prompt_and_options():
    ids = tuple(range(1000, 3000))
    first = Submission(0, TokenPrompt(ids), TokenSampling(1, allowed_token_ids=ids))
    family = [dataclasses.replace(first, sequence_id=i) for i in range(16)]
    one, many = (len(codec.encode_orders(codec.Orders((), s))) for s in ([first], family))
    assert many < 1.5 * one
    assert codec.decode_orders(codec.encode_orders(codec.Orders([], family))).submissions == family


@pytest.mark.parametrize("size", [0, 1, codec.FRAME_BYTES, 2 * codec.FRAME_BYTES + 1])
def test_frames_join_into_their_message(size):
    data, joiner = (b"0123456" * size)[:size], codec.Joiner()
    frames = [group_pb2.Frame.FromString(f.SerializeToString()) for f in codec.split(data)]
    assert [joiner.add(frame) for frame in frames] == [*[None] * (len(frames) - 1), data]
    assert max(len(frame.data) for frame in frames) <= codec.FRAME_BYTES


def test_orders_that_are_cut_anywhere_are_refused():
    span = PictureSpan(0, 1, Picture.of(1, 2, bytes(6)))
    submission = Submission(1, TokenPrompt((5, 6), pictures=(span,)), TokenSampling(1))
    data = codec.encode_orders(codec.Orders(submissions=[submission]))
    for size in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            codec.decode_orders(data[:size])
