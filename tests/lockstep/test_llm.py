import asyncio
import dataclasses
import gc
import io
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from tqdm import tqdm

from lockstep import LLM, BeamSearchParams, EngineArgs, SamplingParams, StructuredOutputsParams
from lockstep.protos.errors import InvalidRequestError, ModelError, UnavailableError
from lockstep.workers.engine.engine import Engine
from tests.support.models.checkpoints import chat_model, tiny_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
ENDLESS = SamplingParams(n=64, max_tokens=None, ignore_eos=True)
EVERY_OPTION = [
    {"temperature": 0},
    {"n": 3},
    {"n": 2, "best_of": 4},
    {"presence_penalty": 1.5, "frequency_penalty": -0.5},
    {"repetition_penalty": 1.4},
    {"top_p": 0.7, "top_k": 30, "temperature": 1.3},
    {"min_p": 0.1},
    {"use_beam_search": True, "n": 3, "temperature": 0, "length_penalty": 0.5},
    {"stop": ["e", "ab"], "include_stop_str_in_output": True},
    {"stop_token_ids": list(range(5, 90)), "min_tokens": 4},
    {"prompt_logprobs": 2},
    {"logit_bias": {50: 4.0}, "ignore_eos": True},
    {"allowed_token_ids": [60, 61, 62]},
    {"bad_words": ["a", "the"], "skip_special_tokens": False},
    {"truncate_prompt_tokens": 5},
    {"structured_outputs": StructuredOutputsParams(regex="[a-f]{3}-[0-9]{2}")},
]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_checkpoint(), device="cpu") as model:
        yield model


def replies(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def with_every_option():
    prompts = [f"One long opening that they all share, then {i}" for i in range(len(EVERY_OPTION))]
    base = {"seed": 5, "max_tokens": 12, "logprobs": 2}
    return prompts, [SamplingParams(**base, **options) for options in EVERY_OPTION]


def test_every_form_of_prompt(llm):
    (text,) = llm.generate("Hello there", GREEDY)
    ids = text.prompt_token_ids
    assert (text.prompt, text.finished) == ("Hello there", True)
    assert ids == llm.get_tokenizer().encode("Hello there")
    for prompt in ({"prompt": "Hello there"}, [{"prompt_token_ids": ids}], ids, np.array([ids])):
        assert replies(llm.generate(prompt, GREEDY)) == replies([text])
    assert replies(llm.generate(prompt_token_ids=[ids], sampling_params=GREEDY)) == replies([text])
    assert len(llm.generate("Hi")[0].outputs[0].token_ids) <= 16
    assert llm.generate([]) == []


def test_a_chat_with_a_template_of_its_own(llm):
    options = {
        "chat_template": "{{ messages[0].content }}!",
        "chat_template_content_format": "string",
    }
    assert llm.chat([{"role": "user", "content": "Hi"}], GREEDY, **options)[0].prompt == "Hi!"


def test_habits_of_vllm_scripts(llm):
    params = SamplingParams(stop_token_ids=np.array([5]), logit_bias={6: -np.inf}, max_tokens=1)
    assert (params.stop_token_ids, params.logit_bias) == ([5], {6: -100})
    (output,) = llm.generate(list(np.array([7, 8])), params, priority=np.array([1]))
    output.score = output.outputs[0].score = 1
    assert vars(output)["prompt_token_ids"] == [7, 8]
    assert vars(output.metrics) == dataclasses.asdict(output.metrics)
    assert len(llm.chat((({"role": "user", "content": "Hi"},),) * 2, params)) == 2
    with pytest.raises(InvalidRequestError, match="priority has 2 entries"):
        llm.chat([{"role": "user", "content": "Hi"}], params, priority=[1, 2])
    with pytest.raises(InvalidRequestError, match="lora_request"):
        llm.beam_search("Hi", BeamSearchParams(2, 2), "not an adapter")


def test_the_options_may_come_as_one_object(llm):
    with LLM.from_engine_args(EngineArgs(tiny_checkpoint(), device="cpu")) as other:
        assert replies(other.generate("Hi", GREEDY)) == replies(llm.generate("Hi", GREEDY))


def test_results_come_in_input_order_through_a_full_window(llm, monkeypatch):
    monkeypatch.setattr(llm._runtime, "window", 7)
    prompts = [f"prompt {i}" for i in range(60)]
    params = [dataclasses.replace(GREEDY, max_tokens=9 - i % 9) for i in range(60)]
    shown = io.StringIO()
    outputs = llm.generate(prompts, params, use_tqdm=partial(tqdm, file=shown))
    assert [output.prompt for output in outputs] == prompts
    assert [len(o.outputs[0].token_ids) for o in outputs] == [p.max_tokens for p in params]
    assert "60/60" in shown.getvalue()


def test_sixteen_threads_get_what_one_gets_with_every_option(llm):
    one = partial(llm.generate, use_tqdm=False)
    alone = [replies(one(*pair)) for pair in zip(*with_every_option(), strict=True)]
    with ThreadPoolExecutor(16) as pool:
        assert [replies(outputs) for outputs in pool.map(one, *with_every_option())] == alone


@pytest.mark.cluster
def test_a_cluster_gives_what_the_embedded_engine_gives():
    def run(**options):
        with LLM(tiny_checkpoint(), device="cpu", seed=3, **options) as model:
            unseeded = model.generate(["a", "a", "b"] * 5, SamplingParams(logprobs=1))
            chat = model.chat([{"role": "user", "content": "Hi"}], GREEDY)
            chat += model.chat([{"role": "user", "content": "Hi"}], GREEDY, chat_template="Own")
            return replies(unseeded + chat + model.generate(*with_every_option()))

    assert run(tensor_parallel_size=2) == run()


def test_the_engines_seed_fixes_unseeded_requests():
    def run(seed):
        with LLM(tiny_checkpoint(), seed=seed) as model:
            return [o.outputs[0].token_ids for o in model.generate(["same"] * 3)]

    first = run(1)
    assert first == run(1) != run(2)
    assert len(set(map(tuple, first))) == 3


@pytest.mark.parametrize("quiet", [True, False])
def test_metrics_are_whole_and_in_order(quiet):
    with LLM(tiny_checkpoint(), disable_log_stats=quiet) as model:
        metrics = dataclasses.astuple(model.generate("Hello", GREEDY)[0].metrics)
    assert list(metrics[:5]) == sorted(metrics[:5])
    assert all(value > 0 for value in metrics)


def test_a_bad_prompt_is_named_and_the_rest_of_its_call_is_dropped(llm):
    with pytest.raises(InvalidRequestError, match="prompt 1: "):
        llm.generate(["fine", {"prompt_token_ids": [-1]}], ENDLESS)
    with pytest.raises(InvalidRequestError, match="2 entries for 1 prompts"):
        llm.generate("a", [GREEDY, GREEDY])
    with pytest.raises(InvalidRequestError, match="lora_request"):
        llm.generate("a", lora_request=object())
    with pytest.raises(InvalidRequestError, match="multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}})
    assert llm.generate("a", GREEDY, lora_request=None)[0].finished


def after_first_reply(action):
    """A progress bar that acts once a call is surely under way."""

    class Bar(tqdm):
        def update(self, n=1):
            if not self.n:
                action()
            self.n = 1

    return partial(Bar, file=io.StringIO())


def test_ctrl_c_aborts_the_call_and_leaves_it_usable(llm):
    before = replies(llm.generate("a", GREEDY))
    interrupt = partial(signal.pthread_kill, threading.main_thread().ident, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 99, [GREEDY] + [ENDLESS] * 98, use_tqdm=after_first_reply(interrupt))
    assert replies(llm.generate("a", GREEDY)) == before
    assert not llm._runtime.run(llm._runtime.service.abort(str(next(llm._request_ids) - 2)))


def test_closing_fails_a_call_in_flight_and_those_after():
    model = LLM(tiny_checkpoint())
    closer = threading.Thread(target=model.close)
    close = after_first_reply(closer.start)
    with pytest.raises(UnavailableError, match="closed"):
        model.generate(["a"] * 99, [GREEDY] + [ENDLESS] * 98, use_tqdm=close)
    with pytest.raises(UnavailableError, match="closed"):
        model.generate("a")
    closer.join()


@pytest.mark.parametrize("how", ["close", "del"])
def test_the_weights_and_threads_are_let_go(how):
    def held():
        gc.collect()
        decoders = sum(type(o).__name__ == "Decoder" for o in gc.get_objects())
        return decoders, sum(t.name.startswith("lockstep-e") for t in threading.enumerate())

    before = held()
    model = LLM(tiny_checkpoint())
    model.generate("a", GREEDY)
    assert held() == (before[0] + 1, before[1] + 1)
    if how == "close":
        model.close()
    else:
        del model
    assert held() == before


def test_a_failed_start_leaves_no_thread(tmp_path):
    before = threading.active_count()
    with pytest.raises(ModelError, match=r"config\.json"):
        LLM(tmp_path)
    assert threading.active_count() <= before


async def test_inside_a_running_event_loop():
    with LLM(tiny_checkpoint()) as model:
        assert model.generate("a", GREEDY)[0].finished
    await asyncio.sleep(0)


def test_beams_come_best_first_and_begin_with_the_prompt(llm):
    (result,) = llm.beam_search([{"prompt": "Hello"}], BeamSearchParams(3, 5, ignore_eos=True))
    scores = [beam.cum_logprob for beam in result.sequences]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)
    assert all(beam.text.startswith("Hello") for beam in result.sequences)


def test_a_script_chats_with_a_real_model_and_imports_little(tmp_path):
    script = f"""
import sys
from lockstep import LLM, SamplingParams
ask = lambda place: [{{"role": "user", "content": f"What is the capital of {{place}}?"}}]
llm = LLM(model={chat_model()!r}, gpu_memory_utilization=0.8, device="cpu")
for out in llm.chat([ask("France"), ask("Japan")], SamplingParams(temperature=0), use_tqdm=False):
    print(out.outputs[0].text)
assert not {{"ray", "grpc", "aiohttp", "transformers", "pydantic"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("Paris") < done.stdout.index("Tokyo")
    assert all(line.startswith("INFO") for line in done.stderr.splitlines()), done.stderr


def test_the_prompts_of_one_call_take_turns_as_one(llm, monkeypatch):
    callers, submit = [], Engine.submit

    def note(engine, submissions, arrived_s):
        callers.extend(submission.caller for submission in submissions)
        submit(engine, submissions, arrived_s)

    monkeypatch.setattr(Engine, "submit", note)
    for _ in range(2):
        llm.generate([[5], [6], [7]], GREEDY, use_tqdm=False)
    assert callers == [callers[0]] * 3 + [callers[3]] * 3 and callers[0] != callers[3]
