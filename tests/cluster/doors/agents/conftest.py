import pytest

from tests.support.agents import AGENT_TEMPLATE
from tests.support.backends import byte_level_tokenizer, scripted_bundle


@pytest.fixture
def model(serve):
    """Opens doors over a scripted model that thinks and calls tools, by default with no flag."""

    def start(script="Hello there", *, context=8192, pace=1, config=None, **doors):
        bundle = scripted_bundle(chat_template=AGENT_TEMPLATE, max_model_len=context)
        backend = {"tokens_per_update": pace}
        site = serve(script, requests=config, bundle=bundle, backend=backend, **doors)
        site.last = lambda: site.backend.submissions[-1]
        site.prompt = lambda: byte_level_tokenizer().decode(site.last().prompt.ids, False)
        return site

    return start
