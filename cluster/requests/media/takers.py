"""What the request layer asks of pictures, whether or not its model takes any."""

import logging
from collections.abc import Hashable
from typing import Protocol

from lockstep.cluster.requests.bounds.lanes import Lanes
from lockstep.cluster.requests.media.layouts import Processor
from lockstep.cluster.requests.media.shown import NO_PICTURES, Pictures
from lockstep.protos.config import ModelConfig, RequestConfig
from lockstep.protos.text.requests import Prompt

logger = logging.getLogger(__name__)


class PictureTaker(Protocol):
    """Call it from one event loop."""

    async def take(
        self, prompt: Prompt, holder: Hashable, context: int | None, scope: Hashable | None
    ) -> tuple[Prompt, Pictures]:
        """The prompt with marks in place of a chat's pictures, and the pictures.

        They hold memory in the name of `holder`, which the caller must release however this ends.
        Pictures that alone overrun `context` are refused. Those of one `scope` are decoded once,
        and no other scope can tell from its timing what they were.
        """

    def release(self, holder: Hashable) -> None:
        """Free the memory that `holder` has, if any."""

    def close(self) -> None:
        """Refuse the requests that wait, and end the threads."""


class _TakesNone:
    """It leaves any picture in the prompt, whose encoder then refuses it."""

    async def take(
        self, prompt: Prompt, holder: Hashable, context: int | None, scope: Hashable | None
    ) -> tuple[Prompt, Pictures]:
        return prompt, NO_PICTURES

    def release(self, holder: Hashable) -> None:
        pass

    def close(self) -> None:
        pass


def picture_taker(
    processor: Processor | None, model: ModelConfig, config: RequestConfig, lanes: Lanes
) -> PictureTaker:
    """The one for a model that has this processor, or none."""
    if processor is not None:
        from lockstep.cluster.requests.media.intake import PictureIntake  # imports Pillow

        return PictureIntake(processor, model.max_pictures, config, lanes)
    given = {
        "limit_mm_per_prompt": model.max_pictures not in (0, ModelConfig.max_pictures),
        "mm_processor_kwargs": model.mm_processor_kwargs,
        "allowed_media_domains": config.allowed_media_domains,
        "allowed_local_media_path": config.allowed_local_media_path,
        "max_picture_memory_mib": (
            config.max_picture_memory_mib != RequestConfig.max_picture_memory_mib
        ),
    }
    for name in filter(given.get, given):
        logger.info("%s has no effect: the model takes no pictures", name)
    return _TakesNone()
