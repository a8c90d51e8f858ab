"""With this folder on the path, vLLM's code for moving weights runs on a CPU, and no more of vLLM.

That code is imported from the wheel that VLLM_WHEEL names. A socket on loopback stands for NCCL,
mocks stand for CUDA's streams, and every other module of vLLM is this one's `__getattr__`.
"""

import base64
import os
import sys
import time
from importlib import import_module
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

WHEEL = Path(os.environ["VLLM_WHEEL"])
TRANSFER = "vllm.distributed.weight_transfer"
LOOPBACK = "127.0.0.1"

__version__ = WHEEL.name.split("-")[1]
__path__: list[str] = []


class Communicator:
    """Of two ranks: the trainer, which listens, and the server."""

    disabled = False

    def __init__(self, group: SimpleNamespace, device: object) -> None:
        self.group, self.rank, self.device = group, group.rank, torch.device("cpu")
        if self.rank == 0:
            with Listener((LOOPBACK, group.port)) as listener:
                self._connection = listener.accept()
            return
        for _ in range(600):
            try:
                self._connection = Client((LOOPBACK, group.port))
                return
            except ConnectionRefusedError:
                time.sleep(0.1)
        raise TimeoutError("no trainer listens")

    def broadcast(self, tensor: torch.Tensor, src: int, stream: object = None) -> None:
        data = tensor.view(-1).view(torch.uint8).numpy()
        for part in (data[start : start + 2**18] for start in range(0, len(data), 2**18)):
            if self.rank == src:
                self._connection.send_bytes(part)
            else:
                assert self._connection.recv_bytes_into(part) == len(part)


STAND_INS = {
    "PyNcclCommunicator": Communicator,
    "StatelessProcessGroup": SimpleNamespace(create=SimpleNamespace),
    "get_ip": lambda: LOOPBACK,
    "round_down": lambda value, unit: value // unit * unit,
    "round_up": lambda value, unit: -(-value // unit) * unit,
}


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return STAND_INS.get(name) or MagicMock()


class Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_ours = name.startswith("vllm.") and not name.startswith(f"{TRANSFER}.")
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == TRANSFER:
            module.__path__ = [str(WHEEL.joinpath(*TRANSFER.split(".")))]
        else:
            module.__getattr__ = __getattr__


sys.meta_path.insert(0, Finder())
sys.modules.setdefault("pybase64", base64)
torch.Tensor.record_stream = lambda *_: None
_MOCKS = {name: MagicMock() for name in ("cuda", "accelerator", "Event")}
for _name in ("nccl_common", "nccl_engine", "packed_tensor"):
    import_module(f"{TRANSFER}.{_name}").torch = SimpleNamespace(**vars(torch) | _MOCKS)
