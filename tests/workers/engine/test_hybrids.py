"""A real hybrid keeps every bit through all that moves, shares or rolls back its state."""

import logging
from dataclasses import replace
from functools import partial

import pytest

from lockstep import LLM, SamplingParams
from lockstep.protos.config import LoraConfig, SpeculativeConfig
from lockstep.protos.errors import StartupError
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.rank.host import MemoryLimit
from lockstep.workers.rank.memory import cache_sizes
from tests.support.engine.groups import bundle_of, started_engine
from tests.support.engine.runs import run
from tests.support.models.adapters import make_adapter
from tests.support.models.hybrids import hybrid_checkpoint
from tests.workers.engine.scheduling.test_replays import replay_of
from tests.workers.engine.test_same_tokens import each_alone, make_submissions

SUBMISSIONS = make_submissions(count=13, longest_prompt=100)
tiny_hybrid = partial(hybrid_checkpoint, "qwen3.5")


@pytest.fixture(scope="module")
def alone():
    return each_alone(tiny_hybrid(), SUBMISSIONS)


def test_cold_and_cached(alone):
    with started_engine(tiny_hybrid(), max_num_batched_tokens=23) as engine:
        cold, cached = run(engine, SUBMISSIONS), run(engine, SUBMISSIONS)
    assert cold == cached == alone
    for submission, outcome in zip(SUBMISSIONS, cached, strict=True):
        reads_cache = submission.task.prompt_logprobs is None
        assert outcome.cached_tokens == reads_cache * (len(submission.prompt.ids) - 1) // 16 * 16


@pytest.mark.parametrize("stages", [1, 2])
def test_preempted(alone, stages):
    options = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 40}
    with started_engine(tiny_hybrid(), stages=stages, **options) as engine:
        assert run(engine, SUBMISSIONS) == alone and engine.load.preemptions > 0


@pytest.mark.parametrize(("method", "ranks", "floor"), [("ngram", 2, 15), ("draft_model", 1, 45)])
def test_with_speculation_and_then_audited(alone, method, ranks, floor):
    draft = str(tiny_hybrid(dtype="bfloat16")) if method == "draft_model" else None
    speculative = SpeculativeConfig(method, draft, prompt_lookup_min=1)
    options = {"max_num_seqs": 3, "block_size": 4, "audit_fraction": 1.0}
    marked = [replace(submission, marked=True) for submission in SUBMISSIONS]
    with started_engine(tiny_hybrid(), ranks, speculative, **options) as engine:
        engine._speculator._drafter.cost = 0.0  # or a draft as large as the model is never asked
        served = run(engine, marked)
        assert served == alone
        assert floor < engine.load.accepted_draft_tokens < engine.load.draft_tokens
        outcomes = run(engine, [*map(replay_of, marked[:4], served), *marked[4:]])
        assert [outcome.marks for outcome in outcomes] == [outcome.marks for outcome in served]


def test_an_adapters_states_are_its_own(alone, tmp_path):
    make_adapter(tiny_hybrid(), tmp_path)
    adapter = find_adapter(str(tmp_path), bundle_of(tiny_hybrid(), lora=LoraConfig()).model).adapter
    plain = SUBMISSIONS[0]
    adapted = replace(plain, sequence_id=1, prompt=replace(plain.prompt, adapter=adapter))
    with started_engine(tiny_hybrid(), lora=LoraConfig(), enable_prefix_caching=False) as engine:
        expected = [alone[0], *run(engine, [adapted])]
    with started_engine(tiny_hybrid(), lora=LoraConfig()) as engine:
        assert run(engine, [plain, adapted]) == (cached := run(engine, [plain, adapted]))
    assert cached == expected != expected[::-1] and cached[1].cached_tokens


def test_with_little_memory_fewer_run_at_once_and_with_less_it_does_not_start(
    alone, monkeypatch, caplog
):
    def leave(size_bytes):
        monkeypatch.setattr(cache_sizes, "memory_limits", lambda: [MemoryLimit(0, size_bytes)])

    with started_engine(tiny_hybrid()) as engine:
        slot_bytes = engine._executor.runner._decoder.state_slot_bytes
    leave(20 * slot_bytes)
    with caplog.at_level(logging.INFO, "lockstep"), started_engine(tiny_hybrid()) as engine:
        assert engine.capacity.max_num_seqs == 3 and run(engine, SUBMISSIONS) == alone
    assert "Recurrent state: 4 slots" in caplog.text and "lets 3 sequences run" in caplog.text
    leave(3 * slot_bytes)
    with pytest.raises(StartupError, match="needs 4 slots"), started_engine(tiny_hybrid()):
        pass


def test_a_model_with_no_attention_at_all():
    model, submissions = tiny_hybrid(layer_types=["linear_attention"] * 4), SUBMISSIONS[:3]
    with started_engine(model) as engine:
        assert (
            run(engine, submissions) == run(engine, submissions) == each_alone(model, submissions)
        )
        assert engine.load.prefix_hit_tokens > 0


# As Qwen's does, it opens a thought for the coming reply, and leaves it out of earlier ones.
THINKING = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n<t>\n"
)


def test_a_second_turn_choices_and_beams_as_a_user_asks_for_them():
    params = SamplingParams(max_tokens=20, seed=1, ignore_eos=True, logprobs=0)
    words = " ".join(str(number) for number in range(1000, 1820))
    chat = [{"role": "user", "content": words}]

    def turns(**options):
        with LLM(tiny_hybrid(max_position_embeddings=8192), **options) as llm:
            ask = {"chat_template": THINKING, "use_tqdm": False}
            [first] = llm.chat(chat, params, **ask)
            more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
            [second] = llm.chat([*chat, *more], replace(params, n=3), **ask)
            beams = SamplingParams(max_tokens=20, n=3, use_beam_search=True, temperature=0)
            [searched] = llm.generate(words[:50], beams, use_tqdm=False)
        choices = [*second.outputs, *searched.outputs]
        return first, second, [(list(c.token_ids), c.cumulative_logprob) for c in choices]

    first, second, choices = turns()
    assert len(first.prompt_token_ids) >= 4096
    assert second.num_cached_tokens > len(first.prompt_token_ids) - 24
    assert choices == turns(enable_prefix_caching=False)[2]
