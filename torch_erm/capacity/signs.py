"""Rademacher signs, in blocks of bounded size."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_ENTRIES_PER_BLOCK = 2**21


def bits_of(numbers: Tensor, width: int) -> Tensor:
    """`(len(numbers), width)` flags."""
    return (numbers[:, None] >> torch.arange(width, device=numbers.device)) & 1 == 1


def sign_blocks(
    n: int, draws: int | None, seed: int, device: torch.device, width: int = 1
) -> Iterator[Tensor]:
    """`(m, n)` float64 signs: `draws` random rows in all, or every pattern for `None`.

    `width` is how many numbers the caller makes from each row. The signs do not depend on it.
    """
    total, size = draws or 2**n, max(_ENTRIES_PER_BLOCK // max(n, width), 16)
    source, words = np.random.PCG64(seed), -(-n // 64)
    for start in range(0, total, size):
        count = min(size, total - start)
        if draws is None:
            bits = bits_of(torch.arange(start, start + count), n)
        else:
            raw = source.random_raw((count, words)).view(np.uint8)
            bits = torch.from_numpy(np.unpackbits(raw, axis=1, count=n))
        yield (2 * bits.to(device, torch.int8) - 1).double()
