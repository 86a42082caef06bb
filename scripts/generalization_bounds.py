"""Against n: the gap of exact ERM, the uniform deviation, the complexity, and the guarantees."""

import torch
from matplotlib.figure import Figure

import torch_erm as erm
from torch_erm import data, losses
from torch_erm.capacity.bounds import expected_vc_gap

SIZES = [25, 100, 400, 1600]

source = data.LabelNoise(data.GaussianClasses([1.0, 0.5]), rate=0.1)
stumps, loss, generator = erm.Stumps(2), losses.zero_one, torch.Generator().manual_seed(0)
test, vc = source.sample(20_000, generator), erm.vc_dimension(stumps).value

results, rows = {}, []
for n in SIZES:
    results[n] = erm.fit(stumps, loss, source.sample(n, generator), test=test)
    certificate, train_risk = erm.certify(results[n], delta=0.05), results[n].train_risk
    study = erm.uniform_deviation(stumps, loss, source, n, repeats=20, reference_size=3000)
    complexity = erm.rademacher(stumps, source, n=n, loss=loss, draws=256, samples=16)
    rows.append(
        {
            "textbook VC bound, in expectation": expected_vc_gap(vc, n),
            "certified by Rademacher complexity": certificate["Rademacher"].value - train_risk,
            "certified by counting (VC)": certificate["VC"].value - train_risk,
            "2 × Rademacher complexity": 2 * complexity.value,
            "uniform deviation": study.value,
            "gap of ERM": float(study.gap.mean()),
        }
    )

ax = Figure(figsize=(8, 4), layout="constrained").subplots()
ax.set(xscale="log", yscale="log", xlabel="training rows, n", ylabel="risk - train risk")
print(f"{'0-1 risk - train risk, at n =':<36}" + "".join(f"{n:>8}" for n in SIZES))
for name in rows[0]:
    values = [row[name] for row in rows]
    print(f"{name:<36}" + "".join(f"{value:>8.3f}" for value in values))
    ax.plot(SIZES, values, "o--" if "bound" in name or "certified" in name else "o-", label=name)
ax.set_xticks(SIZES, SIZES)
ax.set_xticks([], minor=True)
ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

folder = erm.log_sweep("runs/generalization_bounds", results, axis="n")
ax.figure.savefig(folder / "bounds.png", dpi=80)
print(certificate, f"The picture is in {folder}.", sep="\n")
