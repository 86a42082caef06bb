"""Exact minimisation over a class that can list its behaviours."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.functional import FunctionalModel
from torch_erm.problem.problem import Problem
from torch_erm.solvers.base import Solver, State


@dataclass(frozen=True)
class Exhaustive(Solver[State]):
    """One step, to the minimiser that the class finds for itself."""

    own_coordinates: ClassVar[bool] = True
    descends: ClassVar[bool] = False
    exact: ClassVar[bool] = True

    def objection(self, problem: Problem) -> str | None:
        model = problem.model
        if not (isinstance(model, FunctionalModel) and isinstance(model.module, Enumerable)):
            return "a class that can list its behaviours"
        return "no penalty and no constraint" if problem.ridge or problem.terms else None

    def start(self, problem: Problem, point: Tensor, tol: float) -> State:
        return State(at=problem.evaluate(point), residual=torch.ones_like(point[:, 0]))

    def step(self, problem: Problem, state: State) -> State:
        points = []
        for member in torch.arange(len(state.residual)).split(1):
            own = problem.select(member)
            model = own.model
            assert isinstance(model, FunctionalModel)
            assert isinstance(model.module, Enumerable)
            best = model.module.minimiser(own.loss, model.x[0], own.targets[0], own.weights[0])
            points.append(model.encode({name: value[None] for name, value in best.items()}))
        return State(at=problem.evaluate(torch.cat(points)), residual=0 * state.residual)
