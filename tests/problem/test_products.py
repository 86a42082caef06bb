import numpy as np
import pytest
import torch

from torch_erm.problem import products


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "shape", [(1, 2000, 40), (1, 768, 96), (1, 701, 101), (1, 200, 530), (3, 700, 100)]
)
def test_every_form_of_the_gram_matrix_agrees_with_numpy(shape, dtype, avx512, monkeypatch):
    monkeypatch.setattr(products, "_HAS_AVX512", avx512)
    generator = torch.Generator().manual_seed(0)
    block = torch.randn(shape, generator=generator, dtype=dtype)
    weights = torch.rand(shape[:2], generator=generator, dtype=dtype) / shape[1]
    rows = block.double().numpy()
    expected = (rows * weights.numpy()[..., None]).swapaxes(1, 2) @ rows
    found = products.weighted_gram(block, weights)
    np.testing.assert_allclose(found, expected, rtol=0, atol=50 * torch.finfo(dtype).eps)
