"""What a deploy is refused for before anything starts."""

import pytest

from lockstep.cluster.supervision.models.registry import Models
from lockstep.protos.errors import InvalidRequestError


@pytest.mark.parametrize("key", ["model", "served-model-name"])
@pytest.mark.parametrize("value", [None, "", [], [""], [[]], {}, {"a": 1}, 7, True])
async def test_a_deploy_that_names_no_model_is_told_so(key, value):
    with pytest.raises(InvalidRequestError, match="give the model to deploy"):
        await Models([], object(), None, None).deploy({key: value}, reset=False, guarded=False)


async def test_a_new_name_without_a_model_is_refused_as_a_name():
    models = Models([], object(), None, None)
    with pytest.raises(InvalidRequestError, match=r"'chta' is not one of the served models \(none"):
        await models.deploy({"served-model-name": "chta"}, reset=False, guarded=False)
