import pytest

from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.requests import ChatPrompt
from tests.support.backends import collect, scripted_layer
from tests.support.pictures import asking, picture_bundle, url_part


class Model:
    """A request layer over a scripted model that takes pictures."""

    def __init__(self, bundle, config):
        served = scripted_layer("Hi", config, bundle)
        self.layer, self.backend = served.layer, served.backend

    async def prompt(self, prompt, **options):
        """What the engine gets for this prompt, or for these messages."""
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        self.reply = await collect(self.layer, ChatPrompt(prompt) if is_chat else prompt, **options)
        return self.backend.submissions[-1].prompt

    async def tiles(self, *sources):
        prompt = await self.prompt(asking(*map(url_part, sources)))
        return [span.picture for span in prompt.pictures]

    async def refusal(self, *sources):
        with pytest.raises(InvalidRequestError) as caught:
            await self.tiles(*sources)
        assert caught.value.field == "messages"
        return str(caught.value)


@pytest.fixture
def model():
    """Makes a `Model` of a bundle, with these `RequestConfig` options."""
    made = []

    def make(bundle=None, **options):
        made.append(Model(bundle or picture_bundle(), RequestConfig(**options)))
        return made[-1]

    yield make
    for each in made:
        each.layer.close()
