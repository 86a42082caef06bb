"""Matrix products over blocks of rows, in the form that each processor computes fastest."""

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_PANELS = 4
_WORTH_PANELS = 96


def _is_large(block: Tensor) -> bool:
    return len(block) == 1 and block.is_cpu and block.numel() >= 2**16


def _suits_convolution(block: Tensor) -> bool:
    """oneDNN uses AVX-512 on any maker's processor, while MKL is half as fast on AMD's.

    Without AVX-512, the convolution is three times slower than MKL.
    """
    return _HAS_AVX512 and block.dtype == torch.float32 and _is_large(block)


def lanes_of(block: Tensor) -> Tensor | None:
    """A large shared block, split by rows into one part per thread.

    MKL runs a matrix-vector product on one thread, but spreads a batch of them over all.
    """
    threads = torch.get_num_threads()
    if not _is_large(block) or threads == 1 or block.shape[1] % threads:
        return None
    return block[0].unflatten(0, (threads, -1))


def weighted_gram(block: Tensor, weights: Tensor) -> Tensor:
    """`blockᵀ diag(weights) block`, for `(B or 1, rows, width)` and `(B or 1, rows)`."""
    weights, width = weights.to(block.dtype), block.shape[2]
    if len(block) == 1 and len(weights) > width:
        # Many weightings of shared rows are one product with the rows' outer products.
        outer = block[0, :, :, None] * block[0, :, None]
        return (weights @ outer.flatten(1)).view(-1, width, width)
    return symmetric_product(block * weights[..., None], block)


def symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """A `gram_product` that is known to be symmetric, so that one triangle of panels will do."""
    width = left.shape[2]
    if width < _WORTH_PANELS or not _is_large(left) or _suits_convolution(left):
        return gram_product(left, right)
    product, size = left.new_empty(1, width, width), -(-width // (8 * _PANELS)) * 8
    for start in range(0, width, size):
        stop = start + size
        panel = gram_product(left[..., start:stop], right[..., :stop])
        product[:, start:stop, :stop] = panel
        product[:, :start, start:stop] = panel[..., :start].mT
    return product


def gram_product(left: Tensor, right: Tensor) -> Tensor:
    """`leftᵀ right` over the rows of `(B, rows, columns)` blocks."""
    if _suits_convolution(left):
        # The product is the weight gradient of a 1 × 1 convolution.
        image, slopes = (block[:, :, None].permute(0, 3, 1, 2) for block in (right, left))
        shape = (left.shape[2], right.shape[2], 1, 1)
        return conv2d_weight(image, shape, slopes).view(1, *shape[:2])
    left_lanes, right_lanes = lanes_of(left), lanes_of(right)
    if left_lanes is None or right_lanes is None or left.shape[2] > 512:
        return left.mT @ right
    return (left_lanes.mT @ right_lanes).sum(0, keepdim=True)


def accurate_product(block: Tensor, basis: Tensor) -> Tensor:
    """`block @ basis`, with far less rounding where its terms cancel.

    Both factors are split into a head of 20 bits and a tail. The heads multiply exactly.
    """

    def power_of_two(values: Tensor, axis: int) -> Tensor:
        return values.abs().amax(axis, keepdim=True).clamp(min=1e-300).log2().ceil().exp2()

    def head(values: Tensor, axis: int) -> Tensor:
        unit = power_of_two(values, axis) * 2.0**-20
        return (values / unit).round() * unit

    scale = power_of_two(block, 1)
    block, basis = block / scale, basis * scale.mT
    block_head, basis_head = head(block, 2), head(basis, 1)
    return block_head @ basis_head + (
        block_head @ (basis - basis_head) + (block - block_head) @ basis
    )
