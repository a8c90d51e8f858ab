"""What the supervisor hands to an actor's successor."""

from concurrent.futures import Future
from types import SimpleNamespace

from lockstep.cluster.router.actor import RouterActor
from lockstep.cluster.supervision.services import RouterService
from lockstep.cluster.views import GroupInfo
from lockstep.protos.config import ClusterConfig, ModelConfig
from tests.support.backends import scripted_bundle
from tests.support.cluster.actors import LocalHandle, RecordingSupervisor


async def test_a_router_that_starts_while_no_group_is_ready_tells_the_last_fingerprint():
    bundle = Future()
    bundle.set_result(scripted_bundle())
    config, supervisor = ClusterConfig(ModelConfig("scripted")), LocalHandle(RecordingSupervisor())
    service = RouterService(
        SimpleNamespace(config=config, bundle=bundle, secret="s", supervisor=supervisor)
    )
    service.set_groups([GroupInfo(0, 1, "", None, fingerprint="fp_proved")])
    service.set_groups([])
    router = RouterActor(*service._arguments())
    await router.set_groups(2, [])
    assert (await router._layer.model_info()).fingerprint == "fp_proved"
    router._layer.close()
