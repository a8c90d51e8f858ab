"""What is refused when a model is read, before any of its groups starts."""

import pytest

from lockstep.cluster.supervision.recipes import resolve
from lockstep.options.args import ServerArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.errors import ConfigError
from tests.support.models.checkpoints import tiny_checkpoint


@pytest.mark.parametrize("option", ["tensor_parallel_size", "prefill_tensor_parallel_size"])
def test_more_ranks_than_heads_in_a_group_of_any_role(option):
    args = ServerArgs(tiny_checkpoint(), device="cpu", prefill_replicas=1, **{option: 64})
    with pytest.raises(ConfigError, match=f"^{option}.* attention heads"):
        resolve(cluster_config(args))
