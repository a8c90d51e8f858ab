"""Gloo standing in for NCCL, so that the links between GPUs run without one.

Its sends and receives hold up the host where NCCL's hold up the card, so whatever would deadlock
on cards deadlocks here.
"""

import uuid
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from lockstep.workers.group.collectives import gloo_group
from lockstep.workers.group.member import Member
from lockstep.workers.group.nccl import Nccl
from tests.support.engine.groups import introduce

_by_group_name = {}


class HostNccl(Nccl):
    """The card named `card`, with NVLink to every other. It counts its one-shot all-reduces."""

    def __init__(self, card, host="127.0.0.1", without=()):
        self.card, self.host, self.without = str(card), host, without
        self.device = torch.device("cpu")
        self.one_shots = 0

    def activate(self):
        pass

    synchronize = leave_ranks = activate

    def capture(self, work):
        return work

    def join_ranks(self, store, rank, size):
        group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(gloo)
        group._register_backend(self.device, gloo, self.join_stages(store, rank, size))
        group._set_group_name(uuid.uuid4().hex)
        _by_group_name[group.group_name] = self
        self._group = group
        return group

    def join_stages(self, store, stage, stages):
        return gloo_group(store, stage, stages, self.host)

    def has_atomics_with(self, card):
        return True

    def symmetric_memory(self, size_bytes, group):
        self._memory = torch.empty(size_bytes, dtype=torch.uint8)
        return self._memory

    def add_up(self, own):
        parts = [torch.empty_like(own) for _ in range(self._group.size())]
        self._group.allgather([parts], [own]).wait()
        return sum(parts[1:], parts[0])


@torch.library.impl("symm_mem::one_shot_all_reduce_out", "cpu")
def _one_shot(own, reduce_op, group_name, out):
    """torch's own operator, with what its CUDA kernel checks or takes for granted."""
    nccl = _by_group_name[group_name]
    assert reduce_op == "sum" and own.data_ptr() == nccl._memory.data_ptr()
    assert own.dtype == out.dtype in (torch.bfloat16, torch.float32) and own.shape == out.shape
    assert own.is_contiguous() and out.is_contiguous()
    assert own.nbytes % 16 == out.data_ptr() % 16 == 0
    nccl.one_shots += 1
    return out.copy_(nccl.add_up(own))


def join_all(config, nccls):
    """A future of each rank's exchange and stage, once every one has joined or failed."""
    members = [Member(rank, nccl.host) for rank, nccl in enumerate(nccls)]
    contacts = introduce(config, lambda rank, name, *a: getattr(members[rank], name)(*a), "nccl")
    with ThreadPoolExecutor(len(members)) as threads:
        return [
            threads.submit(member.join, config, *own, nccl)
            for member, own, nccl in zip(members, contacts, nccls, strict=True)
        ]
