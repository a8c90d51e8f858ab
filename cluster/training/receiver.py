"""Takes a trainer's tensors over NCCL, as the one worker of a vLLM server would.

How tensors lie in the broadcasts is vLLM's own affair, and changes between its releases. So this
calls the installed vLLM, as the trainer's side does.
"""

import json
import os
from collections.abc import Callable, Iterable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from lockstep.cluster.training.sending import parts_of
from lockstep.protos.errors import InvalidRequestError, LockstepError
from lockstep.protos.training import Command, JoinTrainer, ReceiveTensors

_PACKAGE = "vllm.distributed.weight_transfer"
_ONLY_WORKER = SimpleNamespace(data_parallel_index=0, world_size=1, rank=0)


class Receiver:
    """It needs a process of its own, in which CUDA has not started. `send` takes what arrives."""

    def __init__(self, gpu_id: str | None, send: Callable[[Command], object]) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id or ""
        self._send = send
        self._settings: Any = None
        self._group: Any = None
        self._last_infos: dict[int, Any] = {}  # by the rank that sent them

    def join(self, command: JoinTrainer) -> None:
        """Wait until the trainer has joined too."""
        common = _vllm("nccl_common")
        self._settings = _parsed(common.NCCLWeightTransferInitInfo, "init_info", command.init_info)
        if self._settings.world_size != self._settings.rank_offset + 1:
            raise InvalidRequestError(
                "init_info: world_size must be rank_offset + 1, since the server joins as one "
                "worker, as /get_world_size says",
                "init_info",
            )
        self._group = common.worker_init_process_group(self._settings, _ONLY_WORKER)

    def receive(self, command: ReceiveTensors) -> None:
        """Take every broadcast even after a tensor is refused, or the trainer would hang."""
        import torch

        kind = _vllm("nccl_engine").NCCLWeightTransferUpdateInfo
        info = _parsed(kind, "update_info", command.update_info)
        refusals: list[LockstepError] = []
        if not (type(info.src) is int and 0 <= info.src < self._settings.rank_offset):
            raise InvalidRequestError("update_info: src must be a trainer's rank", "update_info")
        if info.names:
            self._last_infos[info.src] = info
        else:  # vLLM's trainer leaves out a list that it has sent before.
            info = self._last_infos.get(info.src, info)
        dtypes: list[Any] = [getattr(torch, str(name), None) for name in info.dtype_names]
        if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
            raise InvalidRequestError("update_info: dtype_names must be torch's", "update_info")
        expected = zip(info.names, zip(info.shapes, dtypes, strict=True), strict=True)

        def pass_on(pairs: Iterable[tuple[str, Any]]) -> None:
            try:
                for part in () if refusals else parts_of(pairs, command.update_id):
                    self._send(part)
            except LockstepError as error:
                refusals.append(error)

        if self._settings.packed:
            _vllm("packed_tensor").packed_nccl_broadcast_consumer(
                iterator=expected,
                group=self._group,
                src=info.src,
                post_unpack_func=pass_on,
                buffer_size_bytes=self._settings.packed_buffer_size_bytes,
                num_buffers=self._settings.packed_num_buffers,
                device=self._group.device,
            )
        else:
            for name, (shape, dtype) in expected:
                tensor = torch.empty(shape, dtype=dtype, device=self._group.device)
                self._group.broadcast(tensor, src=info.src)
                pass_on([(name, tensor)])
        torch.cuda.empty_cache()  # the ranks are about to measure what the card has left
        if refusals:
            raise refusals[0]


def _vllm(module: str) -> Any:
    try:
        return import_module(f"{_PACKAGE}.{module}")
    except ImportError as error:
        raise InvalidRequestError(
            "weights over NCCL need a server that has a GPU, and the trainer's release of vLLM "
            f"installed beside Lockstep ({error}). Client.training().update_weights needs neither."
        ) from None


def _parsed(kind: Any, field: str, text: str) -> Any:
    try:
        return kind(**json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field}: {error!s:.300}", field) from None
