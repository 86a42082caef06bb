"""Rademacher complexity, the enumeration of behaviours, and exact 0-1 ERM."""

import time

import numpy as np
import torch
from scipy.optimize import linprog
from sklearn.tree import DecisionTreeClassifier

import torch_erm as erm
from scripts.benchmarks.measure import extra_megabytes, report, timed
from torch_erm.capacity.signs import sign_blocks

RADIUS, DRAWS, LOOPED_DRAWS = 2.0, 1000, 25
LOOPS = [
    *((torch.optim.SGD, rate, steps) for steps in (10, 20, 50, 100) for rate in (10, 30, 100)),
    (torch.optim.Adam, 0.05, 200),
]


def looped(net, x, signs, optimizer, rate, steps):
    """One projected fit for each row of signs, which keeps the best value that it meets."""
    suprema, params = [], list(net.parameters())
    for own in signs:
        net.reset_parameters()
        stepper, best = optimizer(params, rate), -np.inf
        for _ in range(steps):
            with torch.no_grad():
                shrink = (RADIUS / torch.cat([p.flatten() for p in params]).norm()).clamp(max=1)
                torch._foreach_mul_(params, shrink)
            stepper.zero_grad()
            loss = -(net(x)[:, 0] * own).mean()
            best = max(best, -loss.item())
            loss.backward()
            stepper.step()
        suprema.append(best)
    return np.mean(suprema)


def relu_net():
    net, x = erm.ReLUNet(3, 4, 1, bias=False), torch.randn(200, 3)
    ball = erm.penalties.L2Ball(RADIUS)
    found, cold, ours = timed(lambda: erm.rademacher(net, x, constraint=ball, draws=DRAWS))
    signs = next(sign_blocks(200, DRAWS, 0, x.device)).float()
    # The best net spends its whole norm on one unit, whose direction a fine grid finds.
    units = (x @ torch.nn.functional.normalize(torch.randn(3, 40_000), dim=0)).relu()
    exact = RADIUS**2 / 2 * (signs @ units).abs().amax(1).mean() / 200
    loops = []
    for optimizer, rate, steps in LOOPS:
        began = time.perf_counter()
        reached = looped(net, x, signs[:LOOPED_DRAWS], optimizer, rate, steps)
        seconds = (time.perf_counter() - began) * DRAWS / LOOPED_DRAWS
        share = reached / float(found.suprema[:LOOPED_DRAWS].mean())
        loops.append(
            (max(0.99 - share, 0), seconds, share, f"{optimizer.__name__}({rate}) × {steps}")
        )
    _, seconds, share, name = min(loops)
    note = (
        f"cold {cold * 1e3:.0f} ms; {found.value / exact:.2%} of the supremum; the loop is the "
        f"fastest within 1% of ours, or else the best, reaches {share:.2%} of ours, and is timed "
        f"on {LOOPED_DRAWS} draws"
    )
    report("1,000 suprema of a 3→4→1 net on 200 points", ours, f"loop of {name}", seconds, 50, note)


def linear(rows, width):
    x, model = torch.randn(rows, width).double(), erm.Affine(width, bias=False)

    def ours():
        return erm.rademacher(model, x, constraint=erm.penalties.L2Ball(1), draws=DRAWS)

    def one_product():
        signs = torch.randint(2, (DRAWS, rows), dtype=x.dtype).mul_(2).sub_(1)
        return (signs @ x).norm(dim=1).mean() / rows

    note = f"{extra_megabytes(ours):.0f} MB against {extra_megabytes(one_product):.0f} MB"
    work = f"1,000 suprema of a linear class on {rows:,} × {width}"
    report(work, timed(ours, 2)[2], "one product", timed(one_product, 2)[2], None, note)


def grown_by_linear_programs(x):
    """Extend each labelling by one point at a time, where a linear program allows."""
    design, found = np.column_stack([x, np.ones(len(x))]), [[1]]
    for size in range(2, len(x) + 1):
        longer = ([*signs, last] for signs in found for last in (-1, 1))
        found = [
            signs
            for signs in longer
            if linprog(
                0 * design[0], -np.c_[signs] * design[:size], -np.ones(size), bounds=(None, None)
            ).success
        ]
    return 2 * len(found)


def half_planes():
    for n in (20, 40, 160):
        x = torch.randn(n, 2).double()
        found, _, ours = timed(lambda x=x: erm.behaviours(erm.Affine(2), x))
        work = f"{len(found):,} of {n * (n - 1) + 2:,} behaviours of half-planes on {n} points"
        if n > 20:
            print(f"  {work}: {ours * 1e3:.4g} ms", flush=True)
            continue
        began = time.perf_counter()
        count = grown_by_linear_programs(x.numpy())
        report(work, ours, "HiGHS", time.perf_counter() - began, None, f"HiGHS finds {count:,}")


def stumps(rows, width):
    x = torch.randn(rows, width)
    y = x[:, 3] + torch.randn(rows) > 0
    result, _, ours = timed(lambda: erm.fit(erm.Stumps(width), erm.losses.zero_one, (x, y)), 2)
    tree, _, peer = timed(lambda: DecisionTreeClassifier(max_depth=1).fit(x.numpy(), y.numpy()), 2)
    errors = round(result.train_risk * rows), (tree.predict(x.numpy()) != y.numpy()).sum()
    note = "{:,} and {:,} errors".format(*errors)
    report(f"the best stump on {rows:,} × {width}", ours, "scikit-learn", peer, 2, note)


def main():
    torch.manual_seed(0)
    relu_net()
    linear(50_000, 50)
    half_planes()
    stumps(200_000, 20)
