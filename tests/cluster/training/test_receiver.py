"""The receiver of a trainer's broadcasts. `scripts/check/trl` runs it over vLLM's own code."""

import json
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from lockstep import InvalidRequestError
from lockstep.cluster.training import receiver as receiver_module
from lockstep.cluster.training.receiver import Receiver
from lockstep.cluster.training.sending import parts_of
from lockstep.protos.training import JoinTrainer, ReceiveTensors

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(5, dtype=torch.bfloat16)}
INFO = {"names": ["a", "b"], "dtype_names": ["float32", "bfloat16"], "shapes": [[2, 3], [5]]}
GROUP = {"rank_offset": 2, "world_size": 3}


@dataclass
class InitInfo:
    rank_offset: int
    world_size: int
    packed: bool = False
    packed_buffer_size_bytes: int = 2**30
    packed_num_buffers: int = 2


@dataclass
class UpdateInfo:
    names: tuple = ()
    dtype_names: tuple = ()
    shapes: tuple = ()
    src: int = 0


def consume(iterator, group, src, post_unpack_func, buffer_size_bytes, num_buffers, device):
    for name, (shape, dtype) in iterator:
        group.broadcast(tensor := torch.empty(shape, dtype=dtype, device=device), src)
        post_unpack_func([(name, tensor)])
        tensor.zero_()  # vLLM reuses its buffers.


@pytest.fixture
def broadcasts(monkeypatch):
    """What each of the trainer's ranks has yet to send."""
    queues = [deque(), deque()]
    group = SimpleNamespace(device="cpu", broadcast=lambda t, src: t.copy_(queues[src].popleft()))
    vllm = SimpleNamespace(
        NCCLWeightTransferInitInfo=InitInfo,
        NCCLWeightTransferUpdateInfo=UpdateInfo,
        worker_init_process_group=lambda *_: group,
        packed_nccl_broadcast_consumer=consume,
    )
    monkeypatch.setattr(receiver_module, "import_module", lambda _: vllm)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # A receiver sets it, and this restores it.
    return queues


@pytest.mark.parametrize(("packed", "src"), [(True, 0), (True, 1), (False, 1)])
def test_a_refusal_leaves_no_broadcast_unread_and_a_list_is_sent_once(broadcasts, packed, src):
    sent, refusals = [], [InvalidRequestError("a has no place")]

    def send(command):
        if refusals:
            raise refusals.pop()
        sent.append(command)

    receiver = Receiver(None, send)
    receiver.join(JoinTrainer(json.dumps(GROUP | {"packed": packed})))
    broadcasts[src] += [*(tensor * 2 for tensor in TENSORS.values()), *TENSORS.values()]
    with pytest.raises(InvalidRequestError, match="a has no place"):
        receiver.receive(ReceiveTensors("id", json.dumps(INFO | {"src": src})))
    receiver.receive(ReceiveTensors("id", json.dumps({"src": src})))
    assert sent == [part for pair in TENSORS.items() for part in parts_of([pair], "id")]


@pytest.mark.parametrize(
    ("group", "info", "words"),
    [
        ({}, INFO, "rank_offset"),
        ([], INFO, "init_info"),
        (GROUP | {"world_size": 4}, INFO, "one worker"),
        (GROUP, INFO | {"src": 2}, "src"),
        (GROUP, INFO | {"dtype_names": ["nn", "nn"]}, "dtype_names"),
    ],
)
def test_what_would_hang_is_refused_at_once(broadcasts, group, info, words):
    receiver = Receiver(None, print)
    with pytest.raises(InvalidRequestError, match=words):
        receiver.join(JoinTrainer(json.dumps(group)))
        receiver.receive(ReceiveTensors("id", json.dumps(info)))
