"""Real groups of one model, of which only some can load its vision tower."""

import pytest

from lockstep import Client, SamplingParams, Server
from lockstep.protos.errors import InvalidRequestError
from tests.support.engine.pictures import vision_of
from tests.support.models.vision import vision_checkpoint
from tests.support.pictures import file_of, noise

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.mark.parametrize("prefill_ranks", [1, 4])
def test_the_main_group_has_the_tower_only_if_the_prefill_group_can(prefill_ranks, ray_address):
    """The tower has three heads, so it does not fit four ranks."""
    vision = vision_of("gemma3")
    text = {"prompt_token_ids": [7, *[vision.token_id] * vision.max_tokens]}
    pictured = text | {"multi_modal_data": {"image": file_of(noise(8, 8))}}
    options = {"address": ray_address, "name": f"tower{prefill_ranks}", "port": 0, "grpc_port": 0}
    options |= {"prefill_replicas": 1, "prefill_tensor_parallel_size": prefill_ranks}
    options |= {"device": "cpu", "num_gpu_blocks_override": 16}
    with (
        Server(str(vision_checkpoint("gemma3")), **options) as server,
        Client(server.grpc_address) as client,
    ):
        assert list(client.stream(text, SamplingParams(max_tokens=2)))[-1].usage
        if prefill_ranks == 1:
            assert list(client.stream(pictured, SamplingParams(max_tokens=2)))[-1].usage
        else:
            with pytest.raises(InvalidRequestError, match="only text"):
                list(client.stream(pictured, SamplingParams(max_tokens=2)))
