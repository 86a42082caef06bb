"""Studies against scikit-learn, mlxtend and a PyTorch loop. Peers may use every core."""

import warnings
from pathlib import Path

import numpy as np
import torch
from mlxtend.evaluate import bias_variance_decomp
from sklearn import model_selection
from sklearn.linear_model import LinearRegression, LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from torch import nn

import torch_erm as erm
from scripts.benchmarks.measure import correlated, extra_megabytes, labels_for, report, timed
from torch_erm import losses, penalties

SPAMBASE = Path(__file__).resolve().parents[3] / "shared/data/tables/spambase.data"
STRENGTH = 1e-3
SOLVERS = [("newton-cholesky", 1e-6), ("lbfgs", 1e-7)]
"""With these tolerances, scikit-learn's test risks agree with exact ones to about 1e-4."""


class MeanLogistic(LogisticRegression):
    """Its penalty goes with the mean loss, as ours does, whatever the number of rows."""

    def fit(self, x, y):
        self.C = 1 / (STRENGTH * len(x))
        return super().fit(x, y)


def fastest(settings):
    """The name, answer and seconds of the quickest of `settings`."""
    found = {name: timed(function, 1) for name, function in settings.items()}
    name = min(found, key=lambda name: found[name][2])
    return name, found[name][0], found[name][2]


def spambase():
    if SPAMBASE.exists():
        table = np.loadtxt(SPAMBASE, delimiter=",")
        return "spambase", np.ascontiguousarray(table[:, :-1]), table[:, -1].astype(int)
    torch.manual_seed(0)
    x = correlated(4601, 57)
    return "a synthetic stand-in for spambase", x.numpy(), labels_for(x).numpy()


def learning_curve(standardise):
    name, x, y = spambase()
    sizes = np.geomspace(100, 3680, 10).round().astype(int)
    model = nn.Sequential(erm.Standardize(57), erm.Affine(57)) if standardise else erm.Affine(57)

    def ours(repeats=20):
        ridge = penalties.L2(STRENGTH)
        return erm.learning_curve(model, losses.logistic, (x, y), sizes, repeats, penalty=ridge)

    def peer(jobs):
        last = MeanLogistic(solver="newton-cholesky", tol=1e-6)
        return -model_selection.learning_curve(
            make_pipeline(StandardScaler(), last) if standardise else last,
            x,
            y,
            train_sizes=sizes,
            cv=model_selection.StratifiedShuffleSplit(20, test_size=0.2, random_state=0),
            scoring="neg_log_loss",
            n_jobs=jobs,
        )[2]

    curve, _, seconds = timed(ours, 3)
    label, risks, theirs = fastest({f"n_jobs={jobs}": lambda j=jobs: peer(j) for jobs in (1, -1)})
    note = f"last test risk {curve.test_risk[-1].mean():.3f} and {risks[-1].mean():.3f}"
    note += f", {extra_megabytes(ours):.0f} MB, {extra_megabytes(lambda: ours(200)):.0f} MB"
    note += " at ten times the repeats (budget 512)"
    work = f"learning curve on {name}{', standardised' * standardise}, 10 × 20"
    report(work, seconds, f"scikit-learn ({label})", theirs, 5, note)


def penalty_grid():
    name, x, y = spambase()
    x, y = StandardScaler().fit_transform(x[:4600]), y[:4600]
    folds = list(model_selection.KFold(10, shuffle=True, random_state=0).split(x))
    strengths = np.logspace(0, -5, 20)

    def ours():
        ridge = penalties.L2(erm.Each(strengths))
        return erm.cross_validate(erm.Affine(57), losses.logistic, (x, y), folds, penalty=ridge)

    def peer(solver, tol, jobs):
        search = LogisticRegressionCV(
            Cs=1 / (4140 * strengths), cv=folds, scoring="neg_log_loss", max_iter=10_000
        )
        search.set_params(solver=solver, tol=tol, n_jobs=jobs, refit=False).fit(x, y)
        scores = search.scores_
        return -np.reshape(scores[1] if isinstance(scores, dict) else scores, (10, 20)).T

    grid, _, seconds = timed(ours, 3)
    label, risks, theirs = fastest(
        {
            f"{solver}, n_jobs={jobs}": lambda s=solver, t=tol, j=jobs: peer(s, t, j)
            for solver, tol in SOLVERS
            for jobs in (1, -1)
        }
    )
    note = f"risks differ by {np.median(np.abs(grid.test_risk.numpy() - risks)):.0e} (median)"
    work = f"10 folds × 20 penalties on {name}"
    report(work, seconds, f"LogisticRegressionCV ({label})", theirs, 3, note)


def leave_one_out():
    torch.manual_seed(0)
    x = correlated(1000, 20)
    x, y = x.numpy(), labels_for(x).numpy()

    def ours():
        ridge = penalties.L2(STRENGTH)
        return erm.cross_validate(erm.Affine(20), losses.logistic, (x, y), "loo", penalty=ridge)

    def peer(jobs):
        estimator = MeanLogistic(solver="newton-cholesky", tol=1e-6)
        scores = model_selection.cross_val_predict(
            estimator,
            x,
            y,
            cv=model_selection.LeaveOneOut(),
            n_jobs=jobs,
            method="decision_function",
        )
        return np.logaddexp(0, (1 - 2 * y) * scores)

    study, _, seconds = timed(ours, 3)
    label, risks, theirs = fastest({f"n_jobs={jobs}": lambda j=jobs: peer(j) for jobs in (1, -1)})
    note = f"losses differ by at most {np.abs(study.test_risk.numpy() - risks).max():.0e}"
    report("leave-one-out, 1,000 × 20", seconds, f"scikit-learn ({label})", theirs, 20, note)


def bias_variance():
    generator = torch.Generator().manual_seed(0)
    train, test = (erm.data.NoisyCurve().sample(n, generator) for n in (100, 200))
    arrays = [part.numpy() for part in (*train, *test)]

    def ours():
        model = erm.Polynomial(1, 5)
        return erm.bias_variance(model, losses.squared, train, repeats=1000, test=test)

    def peer():
        estimator = make_pipeline(PolynomialFeatures(5), LinearRegression())
        return bias_variance_decomp(estimator, *arrays, loss="mse", num_rounds=1000, random_seed=0)

    (study, _, seconds), (parts, _, theirs) = timed(ours), timed(peer, 1)
    note = f"variance {study.variance:.4f} and {parts[2]:.4f}"
    report("bias and variance of a quintic, 1,000 rounds", seconds, "mlxtend", theirs, 50, note)


def network_curve():
    """The loop's fits are independent, so it runs a tenth of them, and its time is scaled up."""
    torch.manual_seed(0)
    source = erm.data.Teacher(erm.ReLUNet(3, 4, 1, bias=False), 3, noise=0.05)
    sizes = np.geomspace(20, 1000, 10).round().astype(int).tolist()
    model = erm.ReLUNet(3, 4, 1, bias=False)

    def ours(repeats=20, **keywords):
        return erm.learning_curve(model, losses.squared, source, sizes, repeats, **keywords)

    def one_fit(x, y):
        net = nn.Sequential(nn.Linear(3, 4, bias=False), nn.ReLU(), nn.Linear(4, 1, bias=False))
        optimizer, x, y = torch.optim.Adam(net.parameters(), 1e-2, fused=True), x.float(), y.float()
        for _ in range(1000):
            optimizer.zero_grad()
            risk = nn.functional.mse_loss(net(x)[:, 0], y)
            risk.backward()
            optimizer.step()
        return risk.item()

    threads, samples = torch.get_num_threads(), [source.sample(n) for n in sizes * 2]
    torch.set_num_threads(1)
    risks, _, loop = timed(lambda: [one_fit(*sample) for sample in samples], 1)
    torch.set_num_threads(threads)
    settings = {
        "one start of 20 steps": {"restarts": 1, "max_steps": 20},
        "one start, to a stationary point": {"restarts": 1},
        "default restarts": {},
    }
    for label, keywords in settings.items():
        curve, _, seconds = timed(lambda k=keywords: ours(**k), 1)
        note = f"train risk {curve.train_risk.mean():.5f} and {np.mean(risks):.5f}"
        work, peer = f"learning curve of 3→4→1, 200 fits, {label}", "a PyTorch loop on each core"
        report(work, seconds, peer, 10 * loop / threads, 20, note)


def main():
    with warnings.catch_warnings(action="ignore"):
        learning_curve(standardise=False)
        learning_curve(standardise=True)
        penalty_grid()
        leave_one_out()
        bias_variance()
        network_curve()
