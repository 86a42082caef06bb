"""Any nn.Module is a hypothesis class: here, a damped oscillation with three parameters."""

import torch
from torch import nn

import torch_erm as erm
from torch_erm import data, losses


class DampedWave(nn.Module):
    def __init__(self):
        super().__init__()
        self.amplitude = nn.Parameter(torch.tensor(1.0))
        self.decay = nn.Parameter(torch.tensor(1.0))
        self.frequency = nn.Parameter(torch.tensor(2.5))

    def forward(self, t):
        return self.amplitude * torch.exp(-self.decay * t) * torch.cos(self.frequency * t)


generator = torch.Generator().manual_seed(0)
source = data.NoisyCurve(lambda t: 2 * torch.exp(-0.4 * t) * torch.cos(3 * t), noise=0.1, high=6)

model = DampedWave()
result = erm.fit(
    model,
    losses.huber(0.2),
    source.sample(80, generator),
    test=source.sample(1000, generator),
    metrics=[losses.squared],
    log_dir="runs/damped_wave",
)
print(result)
print({name: round(value.item(), 3) for name, value in model.named_parameters()})
