"""The text side of the router's process: a request layer for each edition, behind a directory."""

import asyncio
from collections.abc import Callable

from lockstep.cluster.directory import Directory, RefusalSink
from lockstep.cluster.requests.admission import Admission
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.protos.config import RequestConfig
from lockstep.protos.model import ModelBundle
from lockstep.protos.requests import RequestObserver
from lockstep.protos.sequences import TokenBackend


class TextSide:
    """It reaches the token side only through what `add` is given."""

    def __init__(self, on_refused: RefusalSink) -> None:
        self.directory = Directory(on_refused)
        self.layers: dict[int, RequestLayer] = {}

    @property
    def num_in_flight(self) -> int:
        """Requests that are held, being prepared, waiting or running."""
        return self.directory.num_waiting + sum(x.num_in_flight for x in self.layers.values())

    async def add(
        self,
        number: int,
        bundle: ModelBundle,
        config: RequestConfig,
        backend: TokenBackend,
        observer: RequestObserver,
        admission: Admission,
        fingerprint: Callable[[], str],
    ) -> None:
        """Reading a tokenizer takes long enough to be felt in the other editions' streams."""
        self.layers[number] = layer = await asyncio.to_thread(
            RequestLayer, bundle, config, backend, observer, admission, fingerprint
        )
        self.directory.add(number, layer)

    def remove(self, number: int) -> None:
        self.directory.remove(number)
        if (layer := self.layers.pop(number, None)) is not None:
            layer.close()

    def close(self) -> None:
        """Fail what is in flight, and refuse the rest."""
        self.directory.close()
        for layer in self.layers.values():
            layer.close()
