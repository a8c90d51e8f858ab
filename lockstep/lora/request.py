"""`LoRARequest`: the adapter that a prompt is answered with."""

import os
from dataclasses import dataclass

from lockstep.protos.errors import InvalidRequestError

__all__ = ["LoRARequest"]


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder or on the hub.

    The name and the id are the caller's own labels. Adapters are told apart by their contents.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


def place_of(adapter: str) -> str:
    """A folder's absolute path, since ranks run in other directories, or else the name itself."""
    folder = os.path.expanduser(adapter)
    return os.path.abspath(folder) if os.path.isdir(folder) else adapter


def lora_path_of(request: object) -> str | None:
    """`Request.lora_path` for a call's `lora_request`."""
    if request is None:
        return None
    if not (isinstance(request, LoRARequest) and isinstance(request.lora_path, str | os.PathLike)):
        raise InvalidRequestError("lora_request must be a LoRARequest with a path", "lora_request")
    return place_of(request.path)
