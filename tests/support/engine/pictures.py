"""Real engines on the random checkpoints that take pictures, and what they are asked."""

from dataclasses import replace
from functools import cache

from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.engine.groups import bundle_of, started_engine
from tests.support.engine.runs import run
from tests.support.models.vision import CASES, prompt_of, random_picture, vision_checkpoint

FEW = (40, 41, 42)  # so few tokens that a reply repeats itself, and drafts are made
SAMPLING = TokenSampling(6, logprobs=1, allowed_token_ids=FEW)


def started(name, *arguments, **options):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 11, "block_size": 4} | options
    options = {"num_gpu_blocks_override": 256} | options
    return started_engine(vision_checkpoint(name), *arguments, **options)


def vision_of(name):
    return bundle_of(vision_checkpoint(name)).model.vision


def pictures_of(name):
    return [random_picture(*size, seed) for seed, size in enumerate(CASES[name].sizes)]


@cache
def submissions(name):
    """The second shares a picture with the first, and ends with it. The third is text."""
    first, second = pictures_of(name)
    layouts = [(5, first, 3, second, 7), (2, second), (9,)]
    tasks = [replace(SAMPLING, prompt_logprobs=0), SAMPLING, SAMPLING]
    prompts = [prompt_of(vision_of(name), *parts) for parts in layouts]
    return [Submission(i, *both) for i, both in enumerate(zip(prompts, tasks, strict=True))]


@cache
def alone(name):
    with started(name, enable_prefix_caching=False, max_num_batched_tokens=256) as engine:
        return [run(engine, [submission])[0] for submission in submissions(name)]
