"""The modules that a file may name, and the arguments that rebuild each.

Files depend on these names and arguments, so entries may be added but never changed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_erm import hypotheses
from torch_erm.checks import whole_number
from torch_erm.hypotheses.monomials import MAX_DEGREE


class Layer(NamedTuple):
    cls: type[nn.Module]
    arguments: str = ""
    """Their names, which are also those of the module's attributes unless `_READERS` differs."""
    build: Callable[..., nn.Module] | None = None
    """By default the class itself, on the meta device, where tensors take no memory."""
    cost: Callable[..., int] = lambda **_: 0
    """How many numbers `build` really allocates."""

    def arguments_of(self, module: nn.Module) -> dict[str, Any]:
        return {
            name: _READERS[name](module) if name in _READERS else getattr(module, name)
            for name in self.arguments.split()
        }


_READERS: dict[str, Callable[[Any], Any]] = {
    "bias": lambda module: any(n.endswith("bias") for n, _ in module.named_parameters()),
    "width": lambda module: module.weight.shape[1],
    "centre_count": lambda module: len(module.centres),
}
TEXT_ARGUMENTS = frozenset({"approximate", "mode", "padding", "padding_mode"})


def _relu_net(widths: tuple[int, ...], bias: bool) -> nn.Module:
    with torch.device("meta"):
        return hypotheses.ReLUNet(*widths, bias=bias)


def _polynomial_cost(in_features: int, degree: int, out_features: int = 1, **_: Any) -> int:
    degree = min(whole_number("degree", degree, minimum=0), MAX_DEGREE)
    terms = math.comb(whole_number("in_features", in_features) + degree, degree)
    return terms * whole_number("out_features", out_features) + in_features


def _enlarged(
    small: hypotheses.LinearInFeatures, sizes: tuple[int, int, int], **buffers: tuple[int, ...]
) -> nn.Module:
    """Kernel classes compute their buffers when made, so a tiny one is given the real shapes."""
    small.in_features, width, small.out_features = sizes
    with torch.device("meta"):
        small.weight = nn.Parameter(torch.empty(small.out_features, width))
        if small.bias is not None:
            small.bias = nn.Parameter(torch.empty(small.out_features))
        for name, shape in buffers.items():
            small.register_buffer(name, torch.empty(shape))
    return small


def _kernel_machine(cls: type[hypotheses.LinearInFeatures], settings: str) -> Layer:
    def build(
        in_features: int, centre_count: int, width: int, out_features: int, **others: Any
    ) -> nn.Module:
        small = cls(torch.ones(1, 1), **others)  # type: ignore[arg-type]
        shapes = {"centres": (centre_count, in_features), "mixing": (centre_count, width)}
        return _enlarged(small, (in_features, width, out_features), **shapes)

    return Layer(cls, f"in_features centre_count width out_features bias {settings}", build)


def _random_fourier(in_features: int, width: int, out_features: int, **others: Any) -> nn.Module:
    small = hypotheses.RandomFourierMachine(1, 1, **others)
    shapes = {"frequencies": (in_features, width), "phases": (width,)}
    return _enlarged(small, (in_features, width, out_features), **shapes)


def _embedding(cls: type[nn.Module], arguments: str) -> Layer:
    def build(num_embeddings: int, embedding_dim: int, **others: Any) -> nn.Module:
        # Drawing normal weights on the meta device would import torch's compiler, which is slow.
        weight = torch.empty(num_embeddings, embedding_dim, device="meta")
        return cls(num_embeddings, embedding_dim, _weight=weight, **others)

    return Layer(cls, arguments, build)


_OWN = [
    Layer(hypotheses.Affine, "in_features out_features bias"),
    Layer(hypotheses.Standardize, "in_features"),
    Layer(hypotheses.ReLUNet, "widths bias", _relu_net),
    Layer(
        hypotheses.Polynomial,
        "in_features degree out_features bias",
        hypotheses.Polynomial,
        _polynomial_cost,
    ),
    Layer(
        hypotheses.PolynomialFeatures,
        "in_features degree",
        hypotheses.PolynomialFeatures,
        _polynomial_cost,
    ),
    Layer(hypotheses.Thresholds, "signed"),
    Layer(hypotheses.Intervals, "signed"),
    Layer(hypotheses.Stumps, "in_features signed"),
    Layer(hypotheses.Rectangles, "in_features signed"),
    _kernel_machine(hypotheses.RBFMachine, "gamma"),
    _kernel_machine(hypotheses.PolynomialKernelMachine, "degree gamma offset"),
    Layer(
        hypotheses.RandomFourierMachine,
        "in_features width gamma out_features bias",
        _random_fourier,
    ),
]

_CONVOLUTION = "in_channels out_channels kernel_size stride padding dilation groups bias"
_EMBEDDING = "num_embeddings embedding_dim padding_idx max_norm norm_type scale_grad_by_freq sparse"
_BY_ARGUMENTS: dict[str, tuple[type[nn.Module], ...]] = {
    "": (nn.Identity, nn.LogSigmoid, nn.Sigmoid, nn.Softsign, nn.Tanh, nn.Tanhshrink),
    "inplace": (nn.Hardsigmoid, nn.Hardswish, nn.Mish, nn.ReLU, nn.ReLU6, nn.SELU, nn.SiLU),
    "alpha inplace": (nn.CELU, nn.ELU),
    "negative_slope inplace": (nn.LeakyReLU,),
    "min_val max_val inplace": (nn.Hardtanh,),
    "beta threshold": (nn.Softplus,),
    "approximate": (nn.GELU,),
    "num_parameters": (nn.PReLU,),
    "dim": (nn.GLU, nn.LogSoftmax, nn.Softmax),
    "p inplace": (nn.AlphaDropout, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    "start_dim end_dim": (nn.Flatten,),
    "dim unflattened_size": (nn.Unflatten,),
    "in_features out_features bias": (nn.Linear,),
    f"{_CONVOLUTION} padding_mode": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    f"{_CONVOLUTION} output_padding": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "kernel_size stride padding dilation ceil_mode": (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
    "kernel_size stride padding ceil_mode count_include_pad": (nn.AvgPool1d,),
    "kernel_size stride padding ceil_mode count_include_pad divisor_override": (
        nn.AvgPool2d,
        nn.AvgPool3d,
    ),
    "output_size": (
        *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
        *(nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d),
    ),
    "num_features eps momentum affine track_running_stats": (
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
        *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    ),
    "normalized_shape eps elementwise_affine bias": (nn.LayerNorm,),
    "normalized_shape eps elementwise_affine": (nn.RMSNorm,),
    "num_groups num_channels eps affine": (nn.GroupNorm,),
}

_OF_TORCH = [
    _embedding(nn.Embedding, _EMBEDDING),
    _embedding(nn.EmbeddingBag, f"{_EMBEDDING} mode include_last_offset"),
    *(Layer(cls, arguments) for arguments, classes in _BY_ARGUMENTS.items() for cls in classes),
]

LAYERS = {
    f"{package}.{layer.cls.__name__}": layer
    for package, layers in (("erm", _OWN), ("nn", _OF_TORCH))
    for layer in layers
}
