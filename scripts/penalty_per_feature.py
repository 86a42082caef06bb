"""One ridge strength for each feature, tuned by gradient descent on the validation risk."""

import torch

import torch_erm as erm
from torch_erm import data, losses, penalties

torch.manual_seed(0)
source = data.LinearGaussian([2.0, -1.0, 1.0] + [0.0] * 37)
train, validation, test = source.sample(60), source.sample(500), source.sample(5000)

for name, start in {"shared": 1.0, "per_feature": torch.ones(40)}.items():
    tuned = erm.tune(
        erm.Affine(40),
        losses.squared,
        train,
        validation=validation,
        test=test,
        penalty=penalties.L2(start),
        steps=30,
        log_dir=f"runs/strengths/{name}",
    )
    print(tuned, "\n")

useful, useless = tuned.strength[:3].median(), tuned.strength[3:].median()
print(f"median strength: {useful:.2g} on the 3 useful features, {useless:.2g} on the others")
