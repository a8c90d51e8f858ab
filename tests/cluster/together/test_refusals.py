"""The manual's table of combinations has a row for each refusal, and each row is true."""

import re

import pytest

from lockstep.cluster.supervision import recipes
from lockstep.options.args import ServerArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.errors import ConfigError, ModelError, StartupError
from tests.support.backends import scripted_layer
from tests.support.manual import CHECKOUT
from tests.support.together import models
from tests.support.together.refusals import REFUSALS


def test_the_table_has_these_rows():
    lines = (CHECKOUT / "docs/combinations.md").read_text().splitlines()
    rows = [tuple(line[2:].split(" | ")[:2]) for line in lines if line.startswith("| `")]
    assert rows == list(REFUSALS)


@pytest.mark.parametrize("row", REFUSALS, ids=" with ".join)
def test_each_is_refused_by_name_without_a_group(row):
    """So a model that starts parked is refused too, and a deploy costs the old edition nothing."""
    options, family, stored, _ = REFUSALS[row]
    model = models.checkpoint(family, stored)
    options = {"device": "cpu", "tokenizer": str(models.tokenizer(family)), **options}
    with pytest.raises((ConfigError, ModelError, StartupError)) as refusal:
        config = cluster_config(ServerArgs(model, **options))
        scripted_layer(config=config.requests, bundle=recipes.resolve(config)).layer.close()
    for flag in re.findall(r"`--(?:no-)?([\w-]+)", " ".join(row)):
        assert flag.replace("-", "_") in str(refusal.value)
