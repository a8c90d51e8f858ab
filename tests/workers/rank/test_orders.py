"""Orders reach the followers whole."""

import pickle
from dataclasses import astuple, fields, replace
from typing import get_args, get_type_hints

import numpy as np
import pytest

from lockstep.kernels.inputs import Int32s, StepInputs
from lockstep.protos.model import Adapter
from lockstep.workers.architectures.towers.layout import Encoding
from lockstep.workers.rank.orders import (
    CheckWeights,
    Encode,
    Forward,
    LoadAdapter,
    Order,
    Stop,
    decode,
    encode,
)

NAMES = [field.name for field in fields(StepInputs)]


def random_inputs(seed):
    """Each field is absent, or has up to three sizes, and may be empty or not contiguous."""
    rng = np.random.default_rng(seed)
    shapes = [rng.integers(0, 5, rng.integers(0, 4)) for _ in NAMES]
    arrays = [rng.integers(-(2**31), 2**31, s, np.int32).T if len(s) else None for s in shapes]
    return StepInputs(*arrays)


def test_every_field_of_a_batch_has_a_type_that_orders_carry():
    assert set(get_type_hints(StepInputs).values()) <= {Int32s, Int32s | None}


def test_every_field_of_a_batch_arrives():
    for seed in range(200):
        sent = random_inputs(seed)
        order = decode(encode(Forward(seed % 2, sent)))
        assert order.model == seed % 2
        for name in NAMES:
            got, wanted = getattr(order.inputs, name), getattr(sent, name)
            np.testing.assert_array_equal(got, wanted, strict=True)
            assert got is None or (got.flags.writeable and got.flags.aligned)


def test_an_array_of_another_type_is_refused():
    with pytest.raises(TypeError, match="int64"):
        encode(Forward(0, replace(random_inputs(0), token_ids=np.arange(3, dtype=np.int64))))


@pytest.mark.parametrize(("first", "pixels", "slots"), [(0, b"abcdef", [9, 4]), (3, b"", [])])
def test_the_towers_work_arrives(first, pixels, slots):
    work = decode(encode(Encode(Encoding(1, 2, first, 5, pixels, np.array(slots, np.int32))))).work
    assert (*astuple(work)[:-1], work.slots.tolist()) == (1, 2, first, 5, pixels, slots)


def test_every_other_order_arrives():
    orders = [LoadAdapter(3, Adapter("/a/\N{SNOWMAN}", None, "digest")), CheckWeights(7), Stop()]
    assert {Forward, Encode, *map(type, orders)} == set(get_args(Order))
    assert [decode(encode(order)) for order in orders] == orders


def test_bytes_that_are_no_order_raise():
    cut = encode(Forward(0, StepInputs(*[np.ones(9, np.int32)] * len(NAMES))))[:-1]
    for message in (cut, pickle.dumps(Stop()), b"\1" + pickle.dumps(Stop()), b"\1[0]"):
        with pytest.raises((TypeError, ValueError, IndexError)):
            decode(message)
