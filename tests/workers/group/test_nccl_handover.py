"""Stages that hand over from card to card, with gloo for NCCL, under real engines."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.protos.config import GroupConfig
from lockstep.protos.errors import StartupError
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.group.nccl_handover import NcclHandover
from lockstep.workers.rank.handover import HostHandover
from tests.support.cuda.host_nccl import HostNccl, join_all
from tests.support.engine.exchange import thread_exchanges
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import random_tokens


def seats(config):
    joined = [rank.result() for rank in join_all(config, [*map(HostNccl, range(config.ranks))])]
    return [(exchange or thread_exchanges(1)[0], stage) for exchange, stage in joined]


@pytest.mark.parametrize(("ranks", "stages"), [(1, 2), (1, 3), (2, 3)])
def test_stages_give_the_bits_of_one_rank_and_no_row_goes_through_a_pipe(
    ranks, stages, monkeypatch
):
    model = tiny_checkpoint(num_hidden_layers=3)
    submissions = [
        Submission(i, tuple(random_tokens(5 + 17 * i, VOCAB_SIZE)), TokenSampling(8, logprobs=3))
        for i in range(5)
    ]
    with started_engine(model) as engine:
        expected = run(engine, submissions)
    monkeypatch.delattr(HostHandover, "send")
    options = {"stages": stages, "seats": seats, "max_num_batched_tokens": 24}
    with started_engine(model, ranks, **options) as engine:
        assert run(engine, submissions) == expected


def test_the_warm_up_finds_a_damaged_layer_from_the_rows_that_it_received(tmp_path):
    for file in tiny_checkpoint().iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    tensors = load_file(tmp_path / "model.safetensors")
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.1.mlp.{name}.weight"] *= 1e30
    save_file(tensors, tmp_path / "model.safetensors")
    refused = pytest.raises(StartupError, match="first in the MLP of layer 1")
    with refused, started_engine(tmp_path, stages=2, seats=seats):
        pass


@pytest.mark.parametrize(
    ("ranks", "cards", "without", "uses_nccl"),
    [
        (1, "ab", (), True),
        (1, "aa", (), False),
        (2, "abab", (), False),
        (1, "ab", {"nccl_handover"}, False),
    ],
)
def test_stages_that_share_a_card_all_go_through_the_host(ranks, cards, without, uses_nccl):
    config = GroupConfig(ranks, pipeline_parallel_size=2)
    joined = join_all(config, [HostNccl(card, without=without) for card in cards])
    assert {rank.result()[1].handover is not None for rank in joined} == {uses_nccl}


@pytest.mark.parametrize(
    ("second_host", "suspect"), [("127.0.0.1", "peer_to_peer"), ("127.0.0.2", "nccl_handover")]
)
def test_rows_that_arrive_wrong_stop_the_start(second_host, suspect, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    monkeypatch.setenv("NCCL_P2P_LEVEL", "SYS")
    receive = NcclHandover.receive

    def lose(handover, parts):
        receive(handover, [torch.empty_like(rows) for rows in parts])

    monkeypatch.setattr(NcclHandover, "receive", lose)
    nccls = [HostNccl(0), HostNccl(1, second_host)]
    last, _ = join_all(GroupConfig(pipeline_parallel_size=2), nccls)
    assert last.exception().suspect == suspect
