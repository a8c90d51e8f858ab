"""The first half of a layer, where a token learns of the others. A kind of mixer is one file."""

from lockstep.workers.architectures.architecture import LayerAttention
from lockstep.workers.models.mixers.attention import SelfAttention

# What builds a mixer, by the type of its entry in `Architecture.layers`.
MIXERS = {LayerAttention: SelfAttention}
