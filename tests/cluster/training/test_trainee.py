"""A trainer's calls on a model in its own process."""

import asyncio
import gc
import shutil
import tempfile
import threading
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from lockstep import LLM, AsyncEngineArgs, AsyncLLMEngine, InvalidRequestError, UnavailableError
from lockstep.cluster.training.embedded import EmbeddedHost
from lockstep.protos import training as commands
from lockstep.protos.errors import StartupError
from lockstep.workers.loading.updates import copies as copies_module
from lockstep.workers.models.decoder import Decoder
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.decoding import load_oracle
from tests.support.models.hybrids import hybrid_checkpoint
from tests.support.training import PARAMS, PROMPT, ask, bad_updates, bits_of, fresh, tensors_of

MODELS = {
    "tied": (lambda seed: tiny_checkpoint(seed=seed, tie_word_embeddings=True), {}),
    "other names": (lambda seed: tiny_checkpoint("gpt2", seed=seed), {"dtype": "bfloat16"}),
    "stacked experts": (lambda seed: tiny_checkpoint("mixtral", seed=seed), {}),
    "recurrent": (lambda seed: hybrid_checkpoint("qwen3.5-moe", seed=seed), {}),
    "rounded at load": (lambda seed: tiny_checkpoint(seed=seed), {"quantization": "int8"}),
}


@pytest.fixture(scope="module")
def old():
    return fresh(tiny_checkpoint())


@pytest.fixture(scope="module")
def new():
    return fresh(tiny_checkpoint(seed=1))


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """The private folders that exist now. None may outlive its model."""
    here = SimpleNamespace(gettempdir=lambda: str(tmp_path), mkdtemp=tempfile.mkdtemp)
    monkeypatch.setattr(copies_module, "tempfile", here)
    yield lambda: list(tmp_path.glob("lockstep-copy-*"))
    assert not list(tmp_path.glob("lockstep-copy-*"))


@pytest.fixture
def llm(copies):
    with LLM(tiny_checkpoint(), device="cpu", num_threads=1) as llm:
        yield llm


def test_a_folder_gives_the_bits_and_the_fingerprint_of_a_fresh_load(
    llm, old, new, tmp_path, copies
):
    assert ask(llm).num_cached_tokens == 0 < ask(llm).num_cached_tokens
    llm.update_weights(folder := shutil.copytree(tiny_checkpoint(seed=1), tmp_path / "saved"))
    reply = ask(llm)
    assert bits_of(reply) == bits_of(new) != bits_of(old) and reply.num_cached_tokens == 0
    assert reply.system_fingerprint == new.system_fingerprint != old.system_fingerprint
    shutil.rmtree(folder)
    llm.sleep()
    llm.wake_up()
    assert bits_of(ask(llm)) == bits_of(new)
    llm.update_weights(tiny_checkpoint())
    assert ask(llm).system_fingerprint == old.system_fingerprint and len(copies()) == 1


@pytest.mark.parametrize(("checkpoint", "options"), MODELS.values(), ids=MODELS)
def test_a_model_in_training_gives_the_bits_of_its_saved_checkpoint(checkpoint, options):
    with LLM(checkpoint(0), device="cpu", num_threads=1, **options) as llm:
        before = ask(llm)
        llm.update_weights(load_oracle(checkpoint(1)).named_parameters())
        after = ask(llm)
    assert bits_of(after) == bits_of(fresh(checkpoint(1), **options)) != bits_of(before)
    assert after.system_fingerprint != before.system_fingerprint


def test_tensors_that_are_not_sent_stay_and_each_is_copied_as_it_comes(llm, new):
    def through_one_buffer(pairs):
        buffer = torch.empty(2**17)
        for name, tensor in pairs:
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    pairs = list(tensors_of(tiny_checkpoint(seed=1)).items())
    llm.update_weights(through_one_buffer(pairs[::2]))
    assert bits_of(ask(llm)) != bits_of(new)
    llm.update_weights(dict(pairs[1::2]))
    assert bits_of(ask(llm)) == bits_of(new)


def test_a_bad_update_changes_nothing(llm, old, tmp_path, copies):
    tensors = tensors_of(tiny_checkpoint(seed=1))
    cut = shutil.copytree(tiny_checkpoint(seed=1), tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    others = [
        ([], "no tensors"),
        (7, "pairs"),
        (tmp_path / "missing", "missing is not"),
        (tmp_path, "has no model.safetensors"),
        (cut, "truncated"),
        (tiny_checkpoint(rms_norm_eps=0.5), "differs in norm_eps"),
    ]
    for weights, words in [*bad_updates(tensors), *others]:
        with pytest.raises(InvalidRequestError, match=words):
            llm.update_weights(weights)
        reply = ask(llm)
        assert bits_of(reply) == bits_of(old) and not copies()
        assert reply.system_fingerprint == old.system_fingerprint


def test_the_rest_of_an_update_is_never_served_without_its_refused_part(llm, old):
    send, piece = llm._send, commands.TensorPiece("model.norm.weight", "float32", (192,))
    for pieces, words in [
        ([replace(piece, data=bytes(769))], "has 768 bytes"),
        ([replace(piece, offset=4)], "has 768 bytes"),
        ([piece, replace(piece, name="other")], "cut short"),
        ([replace(piece, shape=(2**40, 2**20))], "has room for"),
    ]:
        send(commands.StartUpdate())
        with pytest.raises(InvalidRequestError, match=words):
            send(commands.SendTensors(pieces=tuple(pieces)))
        with pytest.raises(InvalidRequestError, match="not open"):
            send(commands.FinishUpdate())
    send(commands.StartUpdate("first"))
    send(commands.StartUpdate("second"))
    with pytest.raises(InvalidRequestError, match="not open"):
        send(commands.SendFolder("first", str(tiny_checkpoint(seed=1))))
    assert bits_of(ask(llm)) == bits_of(old)


def test_a_trainer_may_save_over_the_served_folder(tmp_path, new):
    served = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    with LLM(served, device="cpu", num_threads=1) as llm:
        shutil.copy(tiny_checkpoint(seed=1) / "model.safetensors", served)
        with pytest.raises(InvalidRequestError, match="is missing"):
            llm.update_weights({"model.norm.weight": torch.ones(192)})
        llm.update_weights(served)
        assert bits_of(ask(llm)) == bits_of(new)


def test_sleep_as_a_colocated_trainer_uses_it(llm, old, new):
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.update_weights(tensors_of(tiny_checkpoint(seed=1)))
    assert llm.reset_prefix_cache() and llm.is_sleeping()
    with pytest.raises(UnavailableError, match="wake_up"):
        ask(llm)
    llm.wake_up(tags=["kv_cache"])
    assert not llm.is_sleeping() and bits_of(ask(llm)) == bits_of(new)

    llm.sleep()
    llm.update_weights(bad_updates(tensors_of(tiny_checkpoint()))[-1][0])
    with pytest.raises(InvalidRequestError, match="did not start"):
        llm.wake_up()
    assert bits_of(ask(llm)) == bits_of(new)
    for call, words in ((lambda: llm.sleep(3), "level"), (lambda: llm.wake_up(["w"]), "tags")):
        with pytest.raises(InvalidRequestError, match=words):
            call()


@pytest.mark.parametrize("seed", [0, 1], ids=["the same weights", "others"])
@pytest.mark.parametrize(("step", "failures"), [("load", 1), ("load", 2), ("unload", 1)])
def test_an_update_that_fails_half_way_leaves_the_model_serving_or_asleep(
    llm, old, new, monkeypatch, seed, step, failures
):
    real, errors = getattr(EmbeddedHost, step), [StartupError("no memory")] * failures

    async def failing(host, *bundle):
        await real(host, *bundle)
        if errors:
            raise errors.pop()

    monkeypatch.setattr(EmbeddedHost, step, failing)
    with pytest.raises((InvalidRequestError, UnavailableError), match="no memory"):
        llm.update_weights(tiny_checkpoint(seed=seed))
    assert llm.is_sleeping() == ((step, failures) != ("load", 1))
    llm.wake_up()
    assert bits_of(ask(llm)) == bits_of(old)
    llm.update_weights(tiny_checkpoint(seed=1))
    assert bits_of(ask(llm)) == bits_of(new)


@pytest.mark.usefixtures("no_load_is_late")
def test_many_updates_with_tiers_reuse_no_page_and_leak_nothing(old, new, copies, tmp_path):
    def held():
        gc.collect()
        decoders = sum(type(each) is Decoder for each in gc.get_objects())
        return decoders, len(copies()), psutil.Process().num_fds(), threading.active_count()

    tiers = {"kv_offloading_size": 0.01, "kv_cache_dir": str(tmp_path / "pages")}
    with LLM(tiny_checkpoint(), device="cpu", num_threads=1, **tiers) as llm:
        for turn in range(12):
            llm.update_weights(tiny_checkpoint(seed=turn % 2))
            reply = ask(llm)
            assert bits_of(reply) == bits_of((old, new)[turn % 2])
            assert (reply.num_cached_tokens > 0) == (turn > 1)  # the folder has that version's
            if turn == 2:
                early = held()
        *counts, files, threads = held()
    # Pools start their threads as they need them, and a page may be on its way to the folder.
    assert counts == list(early[:2]) and files < early[2] + 8 and threads < early[3] + 8


def test_what_is_not_done_as_vllm_does_it_is_logged_once(tmp_path, caplog):
    with LLM(tiny_checkpoint(), device="cpu", num_threads=1, kv_cache_dir=str(tmp_path)) as llm:
        for _ in range(2):
            llm.reset_prefix_cache(reset_running_requests=True)
            llm.sleep(mode="keep")
            llm.wake_up()
    for words in ("mode=keep", "at level 1", "leaves the pages", "reset_running_requests"):
        assert caplog.text.count(words) == 1


def test_a_reset_empties_the_folder_only_when_it_is_asked_to(tmp_path):
    with LLM(tiny_checkpoint(), device="cpu", num_threads=1, kv_cache_dir=str(tmp_path)) as llm:
        ask(llm)
        llm.sleep()  # Every page is in the folder after this.
        with pytest.raises(InvalidRequestError, match="wake it up"):
            llm.reset_prefix_cache(reset_connector=True)
        llm.wake_up()
        llm.reset_prefix_cache()
        assert ask(llm).num_cached_tokens > 0
        llm.reset_prefix_cache(reset_connector=True)
        assert ask(llm).num_cached_tokens == 0


def test_sleep_lets_go_of_the_model(llm):
    def decoders():
        return sum(type(each) is Decoder for each in gc.get_objects())

    gc.collect()
    awake = decoders()
    llm.sleep()
    assert decoders() == awake - 1


@pytest.mark.parametrize("checkpoint", [tiny_checkpoint, lambda: hybrid_checkpoint("qwen3.5")])
def test_a_reset_forgets_pages_and_saved_states(checkpoint):
    with LLM(checkpoint(), device="cpu", num_threads=1) as llm:
        first, second = ask(llm), ask(llm)
        llm.reset_prefix_cache()
        third = ask(llm)
    assert second.num_cached_tokens > 0 == third.num_cached_tokens
    assert bits_of(first) == bits_of(third)


def test_no_reply_mixes_two_versions(old, new):
    long = replace(PARAMS, max_tokens=1500)

    async def scenario(engine):
        async def last(stream):
            return [output async for output in stream][-1]

        running = engine.generate(PROMPT, replace(long, max_tokens=200), "running")
        await anext(running)
        update = asyncio.create_task(engine.update_weights(tiny_checkpoint(seed=1)))
        replies = []
        while not update.done():
            replies.append(await last(engine.generate(PROMPT, PARAMS, f"r{len(replies)}")))
        await update
        replies.append(await last(engine.generate(PROMPT, PARAMS, "after")))
        expected = {reply.system_fingerprint: bits_of(reply) for reply in (old, new)}
        assert all(bits_of(reply) == expected[reply.system_fingerprint] for reply in replies)
        assert bits_of(replies[-1]) == bits_of(new)
        through = await last(running)
        assert through.system_fingerprint == old.system_fingerprint

        # So many choices outlast any delay of the pause, which then spares their cost.
        aborted = engine.generate(PROMPT, replace(long, n=64), "aborted")
        await anext(aborted)
        await engine.pause_generation()
        assert (await last(aborted)).outputs[0].finish_reason == "abort"
        held = asyncio.create_task(last(engine.generate(PROMPT, PARAMS, "held")))
        await engine.update_weights(tiny_checkpoint())
        assert await engine.is_paused() and not held.done()
        await engine.resume_generation()
        assert bits_of(await held) == bits_of(old)
        again = await last(engine.generate(PROMPT, replace(long, max_tokens=200), "again"))
        assert bits_of(again) == bits_of(through)

    args = AsyncEngineArgs(tiny_checkpoint(), device="cpu", num_threads=1)
    with AsyncLLMEngine(args) as engine:
        asyncio.run(scenario(engine))
