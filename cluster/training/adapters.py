"""The adapters that are added to a model, and taken from it, while it serves."""

from dataclasses import replace

from lockstep.protos.errors import InvalidRequestError, UnknownModelError
from lockstep.protos.model import Adapter, ModelBundle
from lockstep.protos.reading.checks import invalid
from lockstep.protos.training import LoadAdapter
from lockstep.workers.loading.adapters import CONFIG, NoAdapterError, find_adapter
from lockstep.workers.loading.updates.copies import Copy

MAX_ADAPTERS = 1024
# A request that still waits for a slot needs its adapter's files, so these outlive its name.
RETIRED_S, MAX_RETIRED = 600.0, 32


def check_loadable(command: LoadAdapter, bundle: ModelBundle, own_names: tuple[str, ...]) -> None:
    """Refuse it for any reason that needs no file."""
    name = command.lora_name
    if bundle.model.config.lora is None:
        raise InvalidRequestError("adapters need a model that is started with --enable-lora")
    if name in own_names:
        raise invalid("lora_name", f"{name!r} is the name of the model itself")
    if name in bundle.adapters and not command.load_inplace:
        # A program that was written for vLLM knows this refusal by its words.
        raise invalid("lora_name", f"{name!r} has already been loaded; load_inplace replaces it")
    if name not in bundle.adapters and len(bundle.adapters) >= MAX_ADAPTERS:
        raise InvalidRequestError(f"a model may have {MAX_ADAPTERS} adapters; unload one first")


def copy_adapter(place: str, bundle: ModelBundle, copy: Copy) -> Adapter:
    """Check the adapter in a folder or on the hub, and give it as it lies in `copy`. It blocks."""
    try:
        files = find_adapter(place, bundle.model)
    except NoAdapterError as error:
        raise UnknownModelError(f"no adapter was found at lora_path: {error}") from None
    copy.add(files.weights.with_name(CONFIG))
    copy.add(files.weights)
    return Adapter(str(copy.path), None, files.adapter.digest)


def with_adapter(bundle: ModelBundle, name: str, adapter: Adapter, root: str) -> ModelBundle:
    adapters, roots = bundle.adapters | {name: adapter}, bundle.adapter_roots | {name: root}
    return replace(bundle, adapters=adapters, adapter_roots=roots)


def without_adapter(bundle: ModelBundle, name: str) -> ModelBundle:
    if name not in bundle.adapters:
        raise UnknownModelError(f"no adapter is loaded under the name {name!r}")
    adapters, roots = dict(bundle.adapters), dict(bundle.adapter_roots)
    del adapters[name]
    roots.pop(name, None)
    return replace(bundle, adapters=adapters, adapter_roots=roots)


class RetiredAdapters:
    """The folders of those that were unloaded or replaced a short while ago."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def add(self, adapter: Adapter, now: float) -> None:
        self._since[adapter.location] = now

    def folders(self, now: float) -> list[str]:
        latest = list(self._since.items())[-MAX_RETIRED:]
        self._since = {folder: since for folder, since in latest if now - since < RETIRED_S}
        return list(self._since)
