"""Fit an affine model, a polynomial and a 3→4→1 ReLU net, and log their curves under runs/."""

import torch

import torch_erm as erm
from torch_erm import data, losses, penalties

torch.manual_seed(0)
generator = torch.Generator().manual_seed(0)

classes = data.GaussianClasses(mean=[1.0, 0.5])
curve = data.NoisyCurve(noise=0.3)
teacher = erm.ReLUNet(3, 4, 1, bias=False)
for weight in teacher.parameters():
    torch.nn.init.normal_(weight)
network = data.Teacher(teacher, in_features=3, noise=0.1)

results = {
    "affine": erm.fit(
        erm.Affine(2),
        losses.logistic,
        classes.sample(100, generator),
        test=classes.sample(2000, generator),
        penalty=penalties.L2(1e-3),
        metrics=[losses.zero_one],
        log_dir="runs/affine",
    ),
    "polynomial": erm.fit(
        erm.Polynomial(1, degree=5),
        losses.squared,
        (curve_train := curve.sample(20, generator)),
        test=(curve_test := curve.sample(2000, generator)),
        log_dir="runs/polynomial",
    ),
    "relu_net": erm.fit(
        erm.ReLUNet(3, 4, 1, bias=False),
        losses.squared,
        network.sample(200, generator),
        test=network.sample(2000, generator),
        log_dir="runs/relu_net",
    ),
}

by_degree = {
    degree: erm.fit(erm.Polynomial(1, degree), losses.squared, curve_train, test=curve_test)
    for degree in range(11)
}
erm.log_sweep("runs/by_degree", by_degree, axis="degree")

print(
    f"{'model':<12}{'loss':<10}{'train risk':>11}{'test risk':>11}{'gap':>10}  {'status':<12}solver"
)
for name, result in results.items():
    print(
        f"{name:<12}{result.loss:<10}{result.train_risk:>11.5f}{result.test_risk:>11.5f}"
        f"{result.gap:>10.5f}  {result.status!s:<12}{result.solver}"
    )
print("\nTo see the curves:\n  source .venv/bin/activate\n  tensorboard --logdir runs")
print("Then open http://localhost:6006/?smoothing=0")
