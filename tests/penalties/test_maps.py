import math

import cvxpy as cp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import close
from tests.solvers.test_regularised import CONSTRAINTS, PENALTIES
from torch_erm import Each, penalties

vectors = st.lists(st.floats(-3, 3), min_size=6, max_size=6).map(lambda v: torch.tensor(v).double())
SETS = [own for own, _ in CONSTRAINTS.values() if own]
EVERY = SETS + [own for own, _ in PENALTIES.values() if own]


@pytest.mark.parametrize("name", [*filter(None, PENALTIES), *filter(None, CONSTRAINTS)])
def test_maps_match_cvxpy(name):
    batch, v = (
        torch.randn(4, 6).double() * torch.tensor([[0.05], [0.3], [1], [9]]),
        cp.Variable((1, 6)),
    )
    (penalty, value), (constraint, rules) = (t.get(name, t[None]) for t in (PENALTIES, CONSTRAINTS))
    found = constraint.project(batch) if constraint else penalty.prox(batch, 4.0)
    for w, own in zip(batch, found, strict=True):
        objective = cp.sum_squares(v - w.numpy()[None]) / 2 + 4 * value(v)
        cp.Problem(cp.Minimize(objective), rules(v)).solve(cp.CLARABEL)
        close(own, v.value[0], 0, 5e-4)
        close(constraint.project(w) if constraint else penalty.prox(w, 4.0), own)
        if penalty:
            close(penalty.value(torch.tensor(v.value[0])), value(v).value)


@pytest.mark.parametrize("constraint", SETS, ids=repr)
@given(w=vectors, scale=st.sampled_from([1e-3, 1, 1e3]))
def test_no_vertex_lies_beyond_the_projection(constraint, w, scale):
    projected = constraint.project(scale * w)
    close(constraint.project(projected), projected)
    normal = scale * w - projected
    furthest = constraint.bound_to(6, None).vertex(-normal[None])[0]
    assert abs(normal @ (furthest - projected)) < 1e-9


@pytest.mark.parametrize("part", EVERY, ids=repr)
def test_jacobians_match_finite_differences(part):
    part, step = part.bound_to(6, None), torch.full((1, 1), 5.0).double()
    w = torch.randn(20, 6).double() * torch.logspace(-1.5, 0.5, 20)[:, None]
    columns = [
        part.nearest(w + e, step) - part.nearest(w - e, step) for e in 1e-7 * torch.eye(6).double()
    ]
    found = part.jacobian(w, step)
    close(found.diag_embed() if part.separable else found, torch.stack(columns, 2) / 2e-7, 0, 1e-6)


def test_each_radius_projects_its_own_row():
    found = penalties.L1Ball(Each([0, 1, 9])).project(torch.tensor([[2.0, -1.5]] * 3))
    close(found, [[0, 0], [0.75, -0.25], [2, -1.5]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: penalties.L1(Each([1, -1])), "strength of L1 of fit 1 must not be negative"),
        (lambda: penalties.L2(math.nan), "finite"),
        (lambda: penalties.L2Ball(-1), "radius of L2Ball must not be negative"),
        (lambda: penalties.Simplex(-1), "total"),
        (lambda: penalties.Box(1, 0), "is empty"),
        (lambda: penalties.Box([0, 2], 1), "is empty"),
        (lambda: penalties.ElasticNet(Each([1, 2]), Each([1, 2, 3])), "l1 has 2, l2 has 3"),
        (lambda: penalties.GroupLasso(1, [[0, 1], [1]]), "none twice"),
        (lambda: penalties.GroupLasso(1, [0, 0, 1]).prox(torch.ones(4)), "covers 3 indices"),
        (lambda: penalties.L2(1, on=[]), "names no parameter"),
    ],
)
def test_bad_settings_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()
