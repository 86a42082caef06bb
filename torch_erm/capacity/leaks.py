"""Signs in the rows themselves that they are not independent draws."""

import numpy as np
import torch
from torch import Tensor

from torch_erm.estimates import clopper_pearson

_CHANCE = 1e-4
_ROWS_PER_BLOCK = 2**16


def copied_rows(first: Tensor, second: Tensor) -> int:
    """How many rows of `second` are in `first`, or 0 if independent draws would explain that."""
    ours, theirs = _fingerprints(first), _fingerprints(second)
    shared = int(np.isin(theirs, ours).sum())
    if not shared:
        return 0
    # With few possible rows everything repeats, and only the order gives a copy away.
    short = min(len(ours), len(theirs))
    varied = short - np.unique(theirs[:short], return_counts=True)[1].max() >= 16
    ends = (slice(short), slice(-short, None))
    if varied and any(np.array_equal(ours[end], theirs[end]) for end in ends):
        return shared
    _, group, sizes = np.unique(np.append(ours, theirs), return_inverse=True, return_counts=True)
    in_first = np.bincount(group[: len(ours)], minlength=len(sizes))
    if in_first.max() == 1 and (sizes - in_first).max() == 1:
        return shared
    # Were the samples alike, a row that occurs twice would be split between them at this rate.
    total, pairs = len(group), in_first[sizes == 2]
    rate = 2 * len(ours) * len(theirs) / (total * (total - 1))
    split = int((pairs == 1).sum())
    return shared if split and clopper_pearson(split, len(pairs), _CHANCE, "lower")[0] > rate else 0


def standardised(*parts: Tensor) -> bool:
    """Whether a column of these rows together has mean 0 and variance 1, past any chance."""
    if len({part.shape[1:] for part in parts}) > 1 or (n := sum(map(len, parts))) < 3:
        return False
    blocks = [b for part in parts for b in part.reshape(len(part), -1).split(_ROWS_PER_BLOCK)]
    mean, square = (
        torch.stack([block.double().pow(power).sum(0) for block in blocks]).sum(0) / n
        for power in (1, 2)
    )
    unit = torch.minimum((square - 1).abs(), (square * n / (n - 1) - 1).abs()) < 1e-5
    # Balanced signs or small integers have these moments by luck.
    fractional = (blocks[0] != blocks[0].double().round()).any(0)
    return bool((unit & (mean.abs() < 1e-6) & fractional).any())


def _fingerprints(rows: Tensor) -> np.ndarray:
    """A 64-bit hash of each row."""
    factors = np.random.default_rng(0).integers(2**63, size=rows[0].numel(), dtype=np.uint64)
    found = []
    for block in rows.reshape(len(rows), -1).split(_ROWS_PER_BLOCK):
        bits = (block.to("cpu", torch.float64) + 0.0).contiguous().numpy().view(np.uint64)
        # Round numbers differ only in their high bits, which a product alone would mostly lose.
        found.append((bits ^ (bits >> np.uint64(32))) @ (2 * factors + 1))
    return np.concatenate(found)
