"""The first half of a layer, where a token learns of the others. A kind of mixer is one file."""

from collections.abc import Callable

from lockstep.workers.architectures.architecture import LayerAttention
from lockstep.workers.architectures.latent import LayerLatentAttention
from lockstep.workers.architectures.recurrent import LayerDeltaNet, LayerMamba2
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.mixers.attention import SelfAttention
from lockstep.workers.models.mixers.interface import Mixer
from lockstep.workers.models.mixers.latent import LatentAttention
from lockstep.workers.models.mixers.recurrent import RecurrentMixer

# What builds a mixer, by the type of its entry in `Architecture.layers`.
MIXERS: dict[type, Callable[[PartMaker, int, int], Mixer]] = {
    LayerAttention: SelfAttention,
    LayerLatentAttention: LatentAttention,
    LayerDeltaNet: RecurrentMixer,
    LayerMamba2: RecurrentMixer,
}
