import asyncio

from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.protos.config import GroupConfig, ModelConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.models.checkpoints import tiny_checkpoint


async def tokens_of(hold_s):
    """A short sequence's tokens, and a long one's as they stood when the short one ended."""
    bundle = resolve_bundle(ModelConfig(str(tiny_checkpoint())))
    backend = EmbeddedBackend(bundle, GroupConfig(), hold_s)
    tokens, ended = {0: [], 1: []}, asyncio.Event()

    def sink(update):
        tokens[update.sequence_id] += update.token_ids
        if update.finish:
            backend.abort([0])
            ended.set()

    lengths = enumerate((2000, 40))
    backend.submit(
        [Submission(i, TokenPrompt((5, 6)), TokenSampling(n, ignore_eos=True)) for i, n in lengths],
        sink,
    )
    await ended.wait()
    backend.close()
    return tokens


async def test_holding_tokens_loses_none_and_never_delays_an_end():
    held = await tokens_of(hold_s=3600)
    assert held == await tokens_of(hold_s=0)
    assert [len(held[0]), len(held[1])] == [40, 40]
