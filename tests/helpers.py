import numpy as np
import torch


def array(values):
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def close(found, expected, rtol=1e-9, atol=1e-12):
    np.testing.assert_allclose(array(found), array(expected), rtol=rtol, atol=atol)


def weights_of(module):
    return torch.cat([p.detach().flatten().cpu() for p in module.parameters()])


def teacher_sample(seed, noise=0.0, rows=512):
    """Points from a random 3→4→1 net with unit-variance outputs, and that net's own risk."""
    generator = torch.Generator().manual_seed(seed)
    inner, outer = torch.randn(4, 3, generator=generator), torch.randn(4, generator=generator)
    x = torch.randn(rows, 3, generator=generator)
    y = (x @ inner.T).relu() @ outer
    errors = noise * torch.randn(rows, generator=generator)
    return x, y / y.std() + errors, float(errors.square().mean())
