import contextlib
import logging

import pytest

from lockstep.protos.config import RequestConfig
from tests.support.backends import scripted_layer
from tests.support.doors import serving

OURS = ("lockstep", "aiohttp", "grpc")


@pytest.fixture
def serve():
    """Opens doors over a scripted model, which says `script` and then EOS."""
    with contextlib.ExitStack() as stack:

        def start(script="Hello there", *, requests=None, bundle=None, backend=None, **doors):
            served = scripted_layer(script, requests or RequestConfig(), bundle, **(backend or {}))
            site = stack.enter_context(serving(served.layer, **doors))
            site.backend, site.observer = served.backend, served.observer
            site.hold = lambda: site.call(served.backend.gate.clear)
            site.release = lambda: site.call(served.backend.gate.set)
            return site

        yield start


@pytest.fixture
def site(serve):
    return serve()


@pytest.fixture
def errors_logged(caplog):
    """What has been logged as an error so far, by us or by the servers' libraries."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.levelno >= logging.ERROR and record.name.startswith(OURS)
    ]
