"""Seeded random tensors for the self-check."""

import numpy as np
import torch
from torch import Tensor

ROWS = 3  # of a trial whose kernel treats each row alone


def draw(seed: int, like: Tensor, *shape: int, scale: float = 1.0) -> Tensor:
    values = scale * np.random.default_rng(seed).standard_normal(shape, np.float32)
    return torch.from_numpy(values).to(like.device, like.dtype)


def draw_rows(seed: int, like: Tensor) -> Tensor:
    return draw(seed, like, ROWS, like.shape[1])
