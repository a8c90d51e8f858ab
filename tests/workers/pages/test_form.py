"""The bytes of a record, which other releases and other kinds of CPU must read alike."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.kernels.cache_views import CacheCopier
from lockstep.kernels.recurrence import StateShape
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.pages.folder import FolderTier
from lockstep.workers.pages.form import STATE, WHOLE, Form, Name, Records, Share
from tests.support.engine.fake_engine import expected_output, fake_engine, fake_limits
from tests.support.engine.fake_pages import ByHand, attach_store
from tests.support.fuzzing import fuzz
from tests.support.spoiling import damaged
from tests.workers.engine.cache.test_moves import run_with

FIXTURE = Path(__file__).parent / "format_1"
SUBMISSION = Submission(0, TokenPrompt(tuple(range(8, 43)), "fp_1", "salt"), TokenSampling(2))
NAME = Name(b"k" * 32, WHOLE)


def through_folder(folder):
    """A hybrid with a window, so that there are records of all three kinds."""
    limits, runner = fake_limits(page_size=16, max_tokens=64, max_model_len=48), ByHand()
    engine = fake_engine(8, limits, windows=(None, 20), state_slots=8)
    attach_store(engine, runner, folder=lambda records: FolderTier(str(folder), 2**20, records))
    [outcome] = run_with(engine, runner, [SUBMISSION])
    assert outcome.token_ids == expected_output(SUBMISSION)
    return outcome.cached_tokens


def records_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/[!n]*/*")}


def test_a_folder_of_format_1_is_read_and_is_what_this_release_writes(tmp_path):
    assert through_folder(shutil.copytree(FIXTURE, tmp_path / "old")) == 32
    assert through_folder(tmp_path / "new") == 0
    assert records_in(tmp_path / "new") == records_in(FIXTURE)


@fuzz(examples=30)
@given(st.data())
def test_whatever_becomes_of_its_files_no_reply_changes(data):
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(FIXTURE, Path(scratch, "pages"))
        records = sorted(records_in(folder).items())
        names = st.sampled_from([*dict(records), "pages-1/usage"])
        for name in data.draw(st.lists(names, min_size=1, max_size=3, unique=True)):
            (path := folder / name).unlink(missing_ok=True)
            other = data.draw(st.sampled_from(records))
            match data.draw(st.integers(0, 6 if name != "pages-1/usage" else 2)):
                case 0 | 1:
                    path.write_bytes(data.draw(damaged(dict(records).get(name, b"0" * 20))))
                case 2:
                    path.write_bytes(other[1])
                case 3:
                    path.symlink_to(folder / other[0])
                case 4:
                    os.mkfifo(path)
                case 5:
                    path.mkdir()
        assert through_folder(folder) in (0, 16, 32)


def test_units_lie_in_the_stated_order():
    kernels, shape = ReferenceKernels(torch.device("cpu")), StateShape(2, 4, 3, 5, taps=3)
    cache, states = kernels.new_kv_cache(3, 4, 2, 5, torch.float32), kernels.new_states(3, shape)
    for tensor in (cache.keys, cache.values, states.tails, states.matrices):
        tensor.normal_()
    q, k, v = states.tails[1].split([6, 6, 20], 1)
    page = [x[4:8, head] for head in range(2) for x in (cache.keys, cache.values)]
    state = []
    for group in range(2):
        state.append(states.matrices[1].view(2, 2, 5, 3)[group].transpose(0, 1))
        state += [x.chunk(2, 1)[group] for x in (q, k, v)]
    for views, parts in (
        (kernels.page_views(cache, 4, torch.float32), page),
        (kernels.state_views(states, shape), state),
    ):
        copier = CacheCopier(views)
        rows = np.empty((1, copier.units * copier.unit_bytes), np.uint8)
        copier.read(np.array([1]), rows)
        assert rows.tobytes() == b"".join(x.contiguous().numpy().tobytes() for x in parts)


def test_the_form_is_the_same_however_ranks_divide_or_repeat_the_units():
    def shares(layer, kind, *runs, table=0):
        return [Share(0, layer, kind, table, first, units, 8) for first, units in runs]

    alone = Form([shares(0, WHOLE, (0, 3)) + shares(1, 9, (0, 3)) + shares(2, STATE, (0, 2))], 1)
    divided = [
        shares(2, STATE, (0, 2)),
        shares(0, WHOLE, (0, 1), (1, 1)) + shares(1, 9, (0, 2), table=1),
        shares(0, WHOLE, (1, 2)) + shares(1, 9, (1, 2), table=1),
    ]
    assert Form(divided, 1).description == alone.description != Form(divided, 2).description


@pytest.fixture
def records():
    return Records(Form([[Share(0, 0, WHOLE, 0, 0, 1, 24)]], None), "fp_1")


def test_no_flipped_bit_and_no_other_length_passes(records):
    record = records.seal(NAME, np.arange(records.form.record_bytes(WHOLE), dtype=np.uint8))
    assert records.fault(NAME, record) is None
    for bit in range(8 * len(record)):
        flipped = record.copy()
        flipped[bit // 8] ^= 1 << bit % 8
        assert records.fault(NAME, flipped)
    for length in set(range(len(record) + 9)) - {len(record)}:
        assert records.fault(NAME, np.resize(record, length)) == "damaged"


def test_a_sound_record_of_another_page_or_model_is_foreign(records):
    record = np.zeros(records.form.record_bytes(WHOLE), np.uint8)
    assert records.fault(NAME, records.seal(Name(b"j" * 32, WHOLE), record)) == "foreign"
    assert records.fault(NAME, Records(records.form, "fp_2").seal(NAME, record)) == "foreign"
