"""Real models keep every bit when their pages come from a tier or from another group."""

import random
import shutil
import socket
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from lockstep import LLM, SamplingParams
from lockstep.protos.config import SpeculativeConfig
from lockstep.protos.errors import ConfigError, StartupError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.pages import form
from lockstep.workers.pages.neighbours import Access
from lockstep.workers.pages.wire import Wire
from tests.support.cpu.golden_models import CASES, VOCAB_SIZE, write_model, write_tokenizer
from tests.support.engine.groups import shared_memory_seats, started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.draft_heads import TAPS, Eagle3
from tests.support.models.hybrids import hybrid_checkpoint

pytestmark = pytest.mark.usefixtures("no_load_is_late")

ACCESS = Access("127.0.0.1", "a secret of this cluster")
# Each kind of cache, and whether its model can be cut into stages.
KINDS = {
    "llama float32": True,
    "llama heads of 64": True,
    "mistral bfloat16": True,  # every layer has a window
    "gemma3_text float16": True,  # some have
    "gemma4_text float32": False,  # some read another's cache
    "gemma4 without sharing": True,  # layers of two widths take turns in a page
    "deepseek_v3 float16": True,  # latent
    "qwen3_5_text float32": True,
    "nemotron_h bfloat16": True,
}


def chat(number, length=100):
    prompt = TokenPrompt(tuple(random.Random(number).choices(range(3, VOCAB_SIZE), k=length)))
    return Submission(number, prompt, TokenSampling(6, number, 1.0, ignore_eos=True, logprobs=2))


CHATS = [chat(number) for number in range(3)]


@contextmanager
def group(model, ranks=1, speculative=None, fingerprint="fp", **options):
    options = {"num_gpu_blocks_override": 32, "max_num_batched_tokens": 48} | options
    if folder := options.pop("folder", None):
        options["kv_cache_dir"] = str(folder)
    # With a tier, even ranks that are threads of this process are ready to move pages.
    options.setdefault("kv_offloading_size", 0.0 if folder else 0.1)
    with started_engine(model, ranks, speculative, seats=shared_memory_seats, **options) as engine:
        engine.open_pages(fingerprint, ACCESS)
        engine.address = engine._cache.moves.store.address
        yield engine


def alone(model, submissions=CHATS):
    with started_engine(model, enable_prefix_caching=False, num_gpu_blocks_override=32) as engine:
        return run(engine, submissions)


def records_in(folder):
    paths = sorted(folder.glob("*/[!n]*/*"))
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def cached(outcomes):
    return [outcome.cached_tokens for outcome in outcomes]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cache_moves_between_any_ranks_and_stages(kind, tmp_path):
    (model := tmp_path / "model").mkdir()
    write_model(CASES[kind], model)
    write_tokenizer(model)
    expected, stages = alone(model), 1 + KINDS[kind]
    with group(model, folder=tmp_path / "one") as engine:
        assert run(engine, CHATS) == expected
    with group(model, 3, folder=tmp_path / "three") as lender:
        assert run(lender, CHATS) == expected
        with group(model, 2, stages=stages, num_gpu_blocks_override=8) as borrower:
            borrowed, store = [], borrower._cache.moves.store
            for each in CHATS:
                borrowed += run(borrower, [replace(each, source=lender.address)])
                # An eviction waits for no copy, so the next chat could take pages that are unsaved.
                assert all(saver.wait(600) for saver in store._savers)
            assert borrower.load.pages_from_groups and not borrower.load.pages_from_memory
            run(borrower, [chat(7, 120)])  # which takes the whole pool
            from_memory = run(borrower, CHATS)
            assert borrower.load.pages_from_memory
    # Which states are saved besides the last follows from how the prompts were cut into steps.
    one, three = records_in(tmp_path / "one"), records_in(tmp_path / "three")
    both = one.keys() & three.keys()
    assert len(both) >= max(18, len(one) - 6) and all(one[name] == three[name] for name in both)
    with group(model, stages=stages, folder=tmp_path / "three") as engine:
        from_folder = run(engine, CHATS)
    assert borrowed == from_memory == from_folder == expected
    assert [*map(cached, (borrowed, from_memory, from_folder))] == [[96] * 3] * 3


def test_pages_of_one_byte_a_value_move_too(tmp_path):
    outcomes = []
    for ranks in (2, 1):
        with group(tiny_checkpoint(), ranks, folder=tmp_path, kv_cache_dtype="fp8_e4m3") as engine:
            outcomes.append(run(engine, CHATS))
    assert outcomes[0] == outcomes[1] and cached(outcomes[1]) == [96] * 3


@pytest.mark.parametrize("model", [tiny_checkpoint, lambda: hybrid_checkpoint("qwen3.5")])
def test_the_native_layout_becomes_the_order_of_the_reference(model, tmp_path):
    for backend in ("auto", "reference"):
        with group(model(), folder=tmp_path / backend, kernel_backend=backend) as engine:
            run(engine, [chat(0, 40)])
    native, reference = (records_in(tmp_path / backend) for backend in ("auto", "reference"))
    assert native.keys() == reference.keys() != set()
    for name in native:
        floats = (np.frombuffer(x[name], np.float32, offset=64) for x in (native, reference))
        np.testing.assert_allclose(*floats, atol=1e-3, rtol=1e-3)


def test_a_draft_head_guesses_from_moved_pages_as_from_its_own(tmp_path):
    served, logits = tiny_checkpoint(), []
    head = Eagle3(served, options={TAPS: [0, 1, 2]}).save(tmp_path / "head")
    for ranks in (2, 1):
        speculative = SpeculativeConfig("eagle3", str(head))
        with group(served, ranks, speculative, folder=tmp_path / "pages") as engine:
            speculator = engine._speculator
            speculator._drafter.cost, speculator._depth = 0.0, lambda *_: 2
            speculator.observe = lambda *_: None
            outcomes = run(engine, CHATS[:1])
            logits.append(speculator._drafter._executor.runner._decoder.logits[0].clone())
            assert outcomes == alone(served, CHATS[:1]) and engine.load.draft_tokens
    assert cached(outcomes) == [96] and logits[0].equal(logits[1])


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A model, its replies, a folder of its pages, and a folder of another model's."""
    model, folders = hybrid_checkpoint("qwen3.5"), tmp_path_factory.mktemp("pages")
    for name, each in (("own", model), ("other", hybrid_checkpoint("qwen3.5", seed=1))):
        with group(each, folder=folders / name, fingerprint=name) as engine:
            run(engine, CHATS)
    return model, alone(model), folders / "own", folders / "other"


def flipped(data, _):
    return data[:-100] + bytes([data[-100] ^ 4]) + data[-99:]


DAMAGE = {
    "truncated": (lambda data, _: data[: len(data) // 2], "damaged_pages"),
    "emptied": (lambda data, _: b"", "damaged_pages"),
    "lengthened": (lambda data, _: data + b"\0", "damaged_pages"),
    "bit-flipped": (flipped, "damaged_pages"),
    "another model's": (lambda data, others: others[len(data)], "foreign_pages"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_files_change_no_reply_and_are_counted_and_replaced(hybrid, damage, tmp_path):
    (model, expected, own, other), (spoil, counter) = hybrid, DAMAGE[damage]
    folder = shutil.copytree(own, tmp_path / "pages")
    others = {len(data): data for data in records_in(other).values()}
    for name, data in records_in(folder).items():
        (folder / name).write_bytes(spoil(data, others))
    for tokens in (0, 96):
        with group(model, folder=folder, fingerprint="own") as engine:
            outcomes = run(engine, CHATS)
            assert outcomes == expected and cached(outcomes) == [tokens] * 3
            assert (getattr(engine.load, counter) >= 3 * 7) == (tokens == 0)


def test_another_fingerprint_finds_nothing_in_a_folder_and_takes_nothing_from_a_group(hybrid):
    model, expected, own, _ = hybrid
    with (
        group(hybrid_checkpoint("qwen3.5", seed=1), fingerprint="other") as lender,
        group(model, folder=shutil.copytree(own, own.parent / "copy"), fingerprint="new") as engine,
    ):
        run(lender, CHATS)
        outcomes = run(engine, [replace(each, source=lender.address) for each in CHATS])
        assert outcomes == expected and cached(outcomes) == [0] * 3 and engine.load.foreign_pages


@pytest.mark.parametrize("whole_records", [0, 1, 4])
def test_a_lender_that_breaks_off_in_the_middle_of_a_record(hybrid, whole_records, monkeypatch):
    (model, expected, *_), send, sent = hybrid, Wire.send, []

    def breaking(wire, message):
        if not isinstance(message, bytes) and sent.append(0) is None and len(sent) > whole_records:
            wire._socket.sendall(message.size.to_bytes(8, "little") + bytes(message.size // 2))
            wire.close()
        send(wire, message)

    monkeypatch.setattr(form, "BATCH_BYTES", 1)
    with group(model) as lender, group(model) as engine:
        run(lender, CHATS[:1])
        monkeypatch.setattr(Wire, "send", breaking)
        assert run(engine, [replace(CHATS[0], source=lender.address)]) == expected[:1]
        assert engine.load.pages_from_groups == whole_records and engine.load.missing_pages


def test_a_group_that_is_gone_or_has_another_secret_lends_nothing(hybrid):
    model, expected, *_ = hybrid
    with group(model) as lender, group(model) as engine, socket.socket() as unheard:
        run(lender, CHATS)
        with pytest.raises(OSError):
            wire = Wire.dial(lender.address, "another secret", 60)
            wire.send(b"?")
            wire.receive(0)
        wire.close()
        unheard.bind(("127.0.0.1", 0))
        gone = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert run(engine, [replace(CHATS[0], source=gone)]) == expected[:1]
        assert engine.load.missing_pages == 6


def test_a_clean_stop_saves_the_pages_of_a_sequence_that_is_still_running(hybrid, tmp_path):
    model, expected, *_ = hybrid
    with group(model, 2, folder=tmp_path) as engine:
        engine.submit(CHATS[:1])
        while not ((report := engine.step()) and report.updates):
            pass
    with group(model, folder=tmp_path) as engine:
        outcomes = run(engine, CHATS[:1])
    assert outcomes == expected[:1] and cached(outcomes) == [96]


def test_an_llm_finds_the_pages_of_an_earlier_one_with_the_same_weights_and_salt(tmp_path):
    prompt, params = {"prompt_token_ids": list(CHATS[0].prompt.ids)}, SamplingParams(seed=1)
    found, texts = [], []
    for seed, more in ((0, {}), (0, {}), (1, {}), (0, {"cache_salt": "theirs"})):
        with LLM(tiny_checkpoint(seed=seed), kv_cache_dir=tmp_path, device="cpu") as llm:
            [output] = llm.generate(prompt | more, params, use_tqdm=False)
        found.append(output.num_cached_tokens)
        texts.append(output.outputs[0].token_ids)
    assert found == [0, 96, 0, 0] and texts[0] == texts[1] == texts[3]


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_cache_dir_size": 1}, "kv_cache_dir_size needs kv_cache_dir"),
        ({"prefill_min_tokens": 9}, "prefill_min_tokens needs prefill_replicas"),
        ({"kv_offloading_size": 1e-9}, "kv_offloading_size=1e-09 GiB holds no more than a page"),
        ({"kv_offloading_size": 1e6}, "GiB of memory that this host allows"),
    ],
)
def test_options_that_could_do_nothing_are_refused(options, refusal):
    with pytest.raises((ConfigError, StartupError), match=refusal):
        LLM(tiny_checkpoint(), device="cpu", **options)
