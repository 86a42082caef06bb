import torch


class Own:
    """A user's distribution: `y = x₀ + noise`, in whatever types `convert` gives."""

    def __init__(self, convert=lambda x, y: (x, y)):
        self.convert = convert

    def sample(self, n, generator):
        x = torch.randn(n, 3, generator=generator, dtype=torch.float64)
        return self.convert(x, x[:, 0] + torch.randn(n, generator=generator, dtype=x.dtype))


class OwnWithBest(Own):
    def best_predictor(self, x):
        return x[:, 0]


def near_mean(values, expected):
    """Within four standard errors, which must be small enough to tell."""
    error = float(values.std()) / len(values) ** 0.5
    assert abs(float(values.mean()) - expected) < 4 * error < 0.2 * abs(expected)
