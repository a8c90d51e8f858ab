"""Pictures as the groups get them, and what the doors must know of a model's vision tower."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal

# "smolvlm" stands for Idefics3 as well, and "qwen3_vl" for Qwen3.5.
TowerFamily = Literal["smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"]


@dataclass(frozen=True, slots=True)
class Picture:
    """What a tower takes in one piece: a resized picture, or one crop of it."""

    height: int
    width: int
    pixels: bytes = field(compare=False, repr=False)  # 8-bit RGB, [height, width, 3]
    digest: bytes  # of the three fields above

    @classmethod
    def of(cls, height: int, width: int, pixels: bytes) -> "Picture":
        """A picture with its digest. That reads every pixel, so keep it off an event loop."""
        assert len(pixels) == height * width * 3
        digest = sha256(b"picture %d %d " % (height, width))
        digest.update(pixels)
        return cls(height, width, pixels, digest.digest())


@dataclass(frozen=True, slots=True)
class PictureSpan:
    """The positions of a prompt that the tower's output for one picture fills."""

    start: int
    length: int
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class VisionSpec:
    """The pictures that a model takes."""

    family: TowerFamily
    token_id: int  # the placeholder that stands at each position of a span
    patch_size: int
    merge: int  # a token is made of a square of so many patches a side
    side: int | None  # every picture is a square of this side, if the tower takes only one size
    max_tokens: int  # of one picture
    # The image processor's settings: preprocessor_config.json, then the `image_processor` of
    # processor_config.json, then `mm_processor_kwargs`. A key that none states is absent.
    settings: dict[str, object] = field(repr=False)

    @property
    def token_side(self) -> int:
        """The pixels along a token's side. Any that a picture has over are not read."""
        return self.patch_size * self.merge

    def tokens(self, height: int, width: int) -> int:
        """The length of the span that a picture of this size fills."""
        return (height // self.token_side) * (width // self.token_side)
