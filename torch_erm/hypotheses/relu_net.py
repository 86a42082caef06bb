"""Fully connected ReLU networks."""

import itertools

from torch import Tensor, nn

from torch_erm.checks import fits_in_memory, whole_number
from torch_erm.hypotheses.inputs import with_feature_axis


class ReLUNet(nn.Module):
    """Linear layers of the given widths, input first, with a ReLU between each two.

    `ReLUNet(3, 4, 1, bias=False)` is `Σⱼ bⱼ ReLU(aⱼ · x)` with four units on three inputs.
    """

    def __init__(self, *widths: int, bias: bool = True) -> None:
        super().__init__()
        if len(widths) < 2:
            raise ValueError("ReLUNet needs at least two widths, as in ReLUNet(3, 4, 1)")
        self.widths = tuple(whole_number("each width", width) for width in widths)
        shapes = list(itertools.pairwise(self.widths))
        for shape in shapes:
            fits_in_memory("a layer of this ReLUNet", *shape)
        self.layers = nn.ModuleList(nn.Linear(*shape, bias=bias) for shape in shapes)

    def reset_parameters(self) -> None:
        for layer in self.layers:
            layer.reset_parameters()  # type: ignore[operator]

    def forward(self, x: Tensor) -> Tensor:
        first, *later = self.layers
        dtype = next(first.parameters()).dtype
        hidden = first(with_feature_axis(self, x, self.widths[0]).to(dtype))
        for layer in later:
            hidden = layer(hidden.relu())
        return hidden

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.widths))
