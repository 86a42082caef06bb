"""The feature matrix of a linear problem, read in blocks and never copied whole."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.stacked import Stacked, times

BLOCK_ENTRIES = 2**20
_SAMPLE_ROWS = 2048
_FAR = 1e3


def row_blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _lanes(block: Tensor) -> Tensor | None:
    """A large shared block as a batch of two halves per thread pair.

    MKL runs a matrix-vector product on one thread, but spreads a batch of them over all.
    """
    threads = torch.get_num_threads()
    large = len(block) == 1 and block.is_cpu and block[0].numel() >= 2**16
    if not large or threads == 1 or block.shape[1] % threads:
        return None
    return block[0].unflatten(0, (threads, -1))


def sample_mean(columns: Tensor, weights: Tensor) -> Tensor:
    """`(B, 1, d)`: the mean of some of the rows, which is all that conditioning needs."""
    stride = -(-columns.shape[1] // _SAMPLE_ROWS)
    some = weights[:, None, ::stride]
    total = some.sum(-1, keepdim=True).clamp(min=torch.finfo(some.dtype).tiny)
    return times(some / total, columns[:, ::stride].double())


@dataclass
class Design(Stacked):
    """The matrix `[1, x - shift]`, or `x` alone if there is no intercept. Results are float64."""

    x: Tensor
    """`(B, n, d)`, in any floating dtype."""
    intercept: bool = False
    shift: Tensor | None = None
    """`(B, 1, d)`."""
    far: bool = True
    """Whether the shift is so large that subtracting it after a product would lose digits."""

    @classmethod
    def centred(cls, x: Tensor, weights: Tensor) -> "Design":
        shift = sample_mean(x, weights.mean(0, keepdim=True) if len(x) == 1 else weights)
        shift = shift.to(x.dtype)
        far = x[0].numel() <= BLOCK_ENTRIES or bool(
            (shift.abs() > _FAR * (x[:, :_SAMPLE_ROWS] - shift).abs().amax(1, keepdim=True)).any()
        )
        return cls(x, True, shift, far)

    @property
    def rows(self) -> int:
        return self.x.shape[1]

    @property
    def width(self) -> int:
        return self.x.shape[2] + self.intercept

    def block_rows(self, copies: int = 1) -> int:
        """A number of rows that stays in cache, and that any usual thread count divides."""
        rows = max(BLOCK_ENTRIES // (copies * max(self.width, 1)), 2 * self.width // copies)
        return max(rows // 192, 1) * 192

    def block(self, rows: slice, dtype: torch.dtype, extra: Tensor | None = None) -> Tensor:
        """These rows of the matrix, with the columns of `extra` appended."""
        x = self.x[:, rows]
        if not self.intercept and extra is None:
            return x.to(dtype)
        members = len(x) if extra is None else max(len(x), len(extra))
        width = self.width + (0 if extra is None else extra.shape[2])
        block = x.new_empty(members, x.shape[1], width, dtype=dtype)
        block[..., : self.intercept] = 1
        features = block[..., self.intercept : self.width]
        if self.shift is None:
            features.copy_(x)
        else:
            # The difference is taken in the wider of the two dtypes.
            shift = self.shift.to(torch.promote_types(x.dtype, dtype))
            torch.sub(x.expand(members, -1, -1), shift, out=features)
        if extra is not None:
            block[..., self.width :] = extra[:, rows]
        return block

    def gram(self, weights: Tensor, dtype: torch.dtype, extra: Tensor | None = None) -> Tensor:
        """`Aᵀ diag(weights) A`, multiplied in `dtype` and summed over blocks in float64."""
        uniform = bool((weights == weights[:, :1]).all())
        total: Tensor | float = 0.0
        for rows in row_blocks(self.rows, self.block_rows(max(len(weights), len(self.x)))):
            block = self.block(rows, dtype, extra)
            left = block if uniform else block * weights[:, rows, None].to(dtype)
            total = total + gram_product(left, block).double()
        assert isinstance(total, Tensor)
        return total * weights[:, :1, None] if uniform else total

    def features(self, rows: slice) -> "FeatureBlock":
        x = self.x[:, rows].double()
        if self.shift is None:
            return FeatureBlock(x, self.intercept, None)
        shift = self.shift.double()
        return FeatureBlock(x - shift, True, None) if self.far else FeatureBlock(x, True, shift)


def gram_product(left: Tensor, right: Tensor) -> Tensor:
    """`leftᵀ right` over the rows of `(B, rows, columns)` blocks."""
    left_lanes, right_lanes = _lanes(left), _lanes(right)
    if left_lanes is None or right_lanes is None or left.shape[2] > 512:
        return left.mT @ right
    return (left_lanes.mT @ right_lanes).sum(0, keepdim=True)


@dataclass
class FeatureBlock:
    """Products with some rows of a design, which leave the intercept and shift implicit."""

    x: Tensor
    intercept: bool
    pending_shift: Tensor | None

    def scores(self, coefficients: Tensor) -> Tensor:
        """`(B, k, width)` to `(B, k, rows)`."""
        weight = coefficients[..., self.intercept :]
        lanes = _lanes(self.x) if weight.shape[:2] == (1, 1) else None
        if lanes is None:
            scores = times(weight, self.x.mT)
        else:
            scores = (weight.expand(len(lanes), 1, -1) @ lanes.mT).view(1, 1, -1)
        if not self.intercept:
            return scores
        bias = coefficients[..., :1]
        if self.pending_shift is not None:
            bias = bias - times(weight, self.pending_shift.mT)
        return scores.add_(bias)

    def adjoint(self, slopes: Tensor) -> Tensor:
        """`(B, k, rows)` to `(B, k, width)`."""
        lanes = _lanes(self.x) if slopes.shape[:2] == (1, 1) else None
        if lanes is None:
            weight = times(slopes, self.x)
        else:
            weight = (slopes.reshape(len(lanes), 1, -1) @ lanes).sum(0, keepdim=True)
        if not self.intercept:
            return weight
        bias = slopes.sum(-1, keepdim=True)
        if self.pending_shift is not None:
            weight = weight - bias * self.pending_shift
        return torch.cat([bias, weight], -1)
