"""One net fits true and random labels alike, so its train risk says nothing of its test risk."""

import torch
from matplotlib.figure import Figure

import torch_erm as erm
from torch_erm import data, losses, solvers

torch.manual_seed(0)
clean = data.GaussianClasses([0.5] * 20)
sources = {percent: data.LabelNoise(clean, percent / 100) for percent in (0, 10, 20, 30, 40, 50)}
results = {
    percent: erm.fit(
        erm.ReLUNet(20, 64, 1),
        losses.logistic,
        source.sample(200),
        test=source.sample(2000),
        solver=solvers.FirstOrder(torch.optim.Adam, lr=3e-3, epochs=300),
        metrics=[losses.zero_one],
    )
    for percent, source in sources.items()
}
train = [result.train_metrics["zero_one"] for result in results.values()]
test = [result.test_metrics["zero_one"] for result in results.values()]

left, right = Figure(figsize=(10, 3.8), layout="constrained").subplots(1, 2, sharey=True)
history = results[50].history
left.plot(history["step"], history["train_zero_one"], label="train")
left.plot(history["step"], history["test_zero_one"], label="test")
left.set(title="Labels that are pure noise", xlabel="Adam steps", ylabel="0-1 risk")
right.plot(list(sources), train, "o-", label="train")
right.plot(list(sources), test, "o-", label="test")
right.plot(list(sources), [s.bayes_risk() for s in sources.values()], ":", c="0.4", label="Bayes")
right.set(title="After training", xlabel="labels flipped, %")
right.legend()

folder = erm.log_sweep("runs/random_labels", results, axis="percent_flipped")
right.figure.savefig(folder / "random_labels.png", dpi=80)
for percent, *risks in zip(sources, train, test, strict=True):
    print("{:>2}% flipped: 0-1 train risk {:.3f}, test risk {:.3f}".format(percent, *risks))
print(f"The picture is in {folder}.")
