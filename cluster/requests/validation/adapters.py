"""Finds the LoRA adapter that a request asks for."""

import functools
import os
import threading

from lockstep.protos.errors import InvalidRequestError, ModelError, UnknownModelError
from lockstep.protos.model import Adapter, ModelBundle
from lockstep.protos.reading.checks import check_text
from lockstep.protos.text.requests import Request

_MAX_PATH_CHARS = 4096
_REMEMBERED = 1024


class AdapterFinder:
    """By a served name, or by path where `allow_paths`. Any thread may use it."""

    def __init__(self, bundle: ModelBundle, base_names: tuple[str, ...], allow_paths: bool) -> None:
        self.served = bundle.adapters  # replaced whole when one is loaded or unloaded
        self._base_names = base_names
        self._bundle = bundle
        self._allow_paths = allow_paths
        self._lock = threading.Lock()  # so that a batch of requests reads its adapter once
        self._remembered = functools.lru_cache(_REMEMBERED)(functools.partial(_read, bundle))

    def named(self, name: str | None) -> Adapter | None:
        """The adapter that is served under this name, or None if it is the base model's."""
        if name is None or name in self._base_names:
            return None
        if (adapter := self.served.get(name)) is None:
            raise UnknownModelError(
                f"the model {name[:200]!r} is not served; use {self._base_names[0]!r}"
            )
        return adapter

    def find(self, request: Request) -> Adapter | None:
        """None is the base model. A request with a `lora_path` may take long."""
        named = self.named(request.model)
        if request.lora_path is None:
            return named
        if not self._allow_paths:
            reason = "a server reads no path for a client: use --lora-modules, and set model"
            raise InvalidRequestError(f"lora_path is refused, since {reason}", "lora_path")
        if not self._bundle.model.config.lora:
            raise InvalidRequestError("lora_request needs enable_lora=True", "lora_request")
        if named:
            raise InvalidRequestError("model names an adapter already", "lora_request")
        path = check_text("lora_request", request.lora_path, _MAX_PATH_CHARS)
        try:
            with self._lock:
                return self._remembered(path, _version(path))
        except (ModelError, OSError) as error:
            raise InvalidRequestError(f"lora_request: {error}", "lora_request") from None


def _read(bundle: ModelBundle, path: str, version: object) -> Adapter:
    from lockstep.workers.loading.adapters import find_adapter

    return find_adapter(path, bundle.model).adapter


def _version(path: str) -> object:
    """Changes when a folder's adapter is saved again, as it is during training."""
    if not os.path.isdir(path):
        return None
    with os.scandir(path) as entries:
        stats = [(e.name, e.stat()) for e in entries if e.name.startswith("adapter_")]
    return frozenset((name, stat.st_size, stat.st_ctime_ns) for name, stat in stats)
