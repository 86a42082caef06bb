"""The feature matrix of a linear problem, read in blocks and never copied whole."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_erm.problem.products import lanes_of, symmetric_product, weighted_gram
from torch_erm.stacked import Stacked, times

BLOCK_ENTRIES = 2**20
_SAMPLE_ROWS = 2048
_FAR = 1e3


def row_blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def sample_mean(columns: Tensor, weights: Tensor) -> Tensor:
    """`(B, 1, d)`: the mean of some of the rows, which is all that conditioning needs."""
    stride = -(-columns.shape[1] // _SAMPLE_ROWS)
    some = weights[:, None, ::stride]
    total = some.sum(-1, keepdim=True).clamp(min=torch.finfo(some.dtype).tiny)
    return (some / total) @ columns[:, ::stride].double()


class _Scratch:
    """Float64 memory that is kept between blocks, since fresh pages cost more than a copy."""

    memory: Tensor | None = None

    def like(self, block: Tensor) -> Tensor:
        if self.memory is None or self.memory.numel() < block.numel():
            self.memory = block.new_empty(block.numel(), dtype=torch.float64)
        return self.memory[: block.numel()].view(block.shape)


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
    scratch: _Scratch = field(default_factory=_Scratch)

    @classmethod
    def centred(cls, x: Tensor, weights: Tensor) -> "Design":
        shift = sample_mean(x, weights.mean(0, keepdim=True) if len(x) == 1 else weights)
        # A shift with few digits is subtracted exactly from most data.
        shift = shift.float().nan_to_num(0.0, 0.0, 0.0).to(x.dtype)
        far = x.numel() <= BLOCK_ENTRIES // 8
        if not far:
            some = x[:, :: -(-x.shape[1] // max(_SAMPLE_ROWS // len(x), 8))]
            far = bool((shift.abs() > _FAR * (some - shift).abs().amax(1, keepdim=True)).any())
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
        return next(self.blocks([rows], dtype, extra))

    def blocks(
        self, slices: list[slice], dtype: torch.dtype, extra: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Blocks that all reuse the first one's memory."""
        if not self.intercept and extra is None:
            yield from (self.x[:, rows].to(dtype) for rows in slices)
            return
        members = len(self.x) if extra is None else max(len(self.x), len(extra))
        width = self.width + (0 if extra is None else extra.shape[2])
        memory = self.x.new_empty(members, self.x[:, slices[0]].shape[1], width, dtype=dtype)
        memory[..., : self.intercept] = 1
        for rows in slices:
            x = self.x[:, rows].expand(members, -1, -1)
            block = memory[:, : x.shape[1]]
            features = block[..., self.intercept : self.width]
            if self.shift is None:
                features.copy_(x)
            elif x.dtype == dtype or (self.far and dtype == torch.float32):
                torch.sub(x, self.shift, out=features)
            else:
                features.copy_(x).sub_(self.shift.to(dtype))
            if extra is not None:
                block[..., self.width :] = extra[:, rows]
            yield block

    def gram(self, weights: Tensor, dtype: torch.dtype, extra: Tensor | None = None) -> Tensor:
        """`Aᵀ diag(weights) A`, multiplied in `dtype` and summed over blocks in float64."""
        uniform = bool((weights == weights[:, :1]).all())
        slices = list(row_blocks(self.rows, self.block_rows(max(len(weights), len(self.x)))))
        total = weights.new_zeros((), dtype=torch.float64)
        for rows, block in zip(slices, self.blocks(slices, dtype, extra), strict=True):
            if uniform:
                total = total + symmetric_product(block, block).double()
            else:
                total = total + weighted_gram(block, weights[:, rows]).double()
        return total * weights[:, :1, None] if uniform else total

    def sparse_gram(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        """`gram`, skipping the rows of weight zero where those are most of them."""
        used = weights.any(0)
        if not 0 < int(used.sum()) < self.rows // 2:
            return self.gram(weights, dtype)
        index = used.nonzero()[:, 0]
        return self.replace(x=self.x.index_select(1, index)).gram(weights[:, index], dtype)

    def features(self, rows: slice) -> "FeatureBlock":
        """These rows in float64. The result is valid until the next call."""
        x, shift = self.x[:, rows], None if self.shift is None else self.shift.double()
        subtract = shift is not None and self.far
        if x.dtype != torch.float64 or subtract:
            x = self.scratch.like(x).copy_(x)
        if shift is not None and subtract:
            return FeatureBlock(x.sub_(shift), True, None)
        return FeatureBlock(x, self.intercept, shift)


@dataclass
class FeatureBlock:
    """Products with some rows of a design, which leave the intercept and shift implicit."""

    x: Tensor
    intercept: bool
    pending_shift: Tensor | None

    def scores(self, coefficients: Tensor) -> Tensor:
        """`(B, k, width)` to `(B, k, rows)`."""
        weight = coefficients[..., self.intercept :]
        lanes = lanes_of(self.x) if weight.shape[:2] == (1, 1) else None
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
        lanes = lanes_of(self.x) if slopes.shape[:2] == (1, 1) else None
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
