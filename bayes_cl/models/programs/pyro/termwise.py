"""`Termwise` by torch's autograd. Its forward mode is slow and lacks operations, so a derivative
along v is taken backwards twice: ∇f·v = ∂/∂w (∇(w·f)·v)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from bayes_cl.models.programs.termwise import Bends


@dataclass(frozen=True)
class TorchTermwise:
    function: Callable[[Tensor], Tensor]  # a flat point → the terms
    like: Tensor

    @torch.no_grad()
    def terms(self, at: ndarray) -> ndarray:
        return _array(self.function(self._tensor(at)))

    def gradient(self, at: ndarray, weights: ndarray) -> ndarray:
        point, terms = self._run(at)
        return _array(_pulled(terms, point, self._tensor(weights)))

    def slopes(self, at: ndarray, directions: ndarray) -> ndarray:
        point, terms = self._run(at)
        gradient, weights = _linearised(terms, point, torch.ones_like(terms))
        return np.array([_array(_pulled(gradient, weights, v)) for v in self._tensor(directions)])

    def products(self, at: ndarray, weights: ndarray, directions: ndarray) -> ndarray:
        point, terms = self._run(at)
        gradient = _pulled(terms, point, self._tensor(weights), graph=True)
        return np.array([_array(_pulled(gradient, point, v)) for v in self._tensor(directions)])

    @torch.enable_grad()
    def bends(self, at: ndarray, weights: ndarray, directions: ndarray) -> Bends:
        point, terms = self._run(at)
        moves = self._tensor(directions)
        first = _linearised(terms, point, self._tensor(weights))
        each = []
        for place, move in enumerate(moves):
            second = _linearised(_pulled(*first, move, graph=True), point, first[1])
            each += [_pulled(*second, other, graph=True) for other in moves[place:]]
        graph = [torch.stack(each)]  # it is most of an update's memory, so `pull` lets it go

        def pull(shares: ndarray) -> ndarray:
            return _array(_pulled(graph.pop(), point, self._tensor(shares)))

        return Bends(_array(terms), _array(first[0]), _array(graph[0]), pull)

    @torch.enable_grad()
    def _run(self, at: ndarray) -> tuple[Tensor, Tensor]:
        point = self._tensor(at).requires_grad_()
        return point, self.function(point)

    def _tensor(self, values: ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.like)


def _linearised(terms: Tensor, point: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """∇(w·f), as a function of a new w."""
    weights = weights.detach().requires_grad_()
    return _pulled(terms, point, weights, graph=True), weights


@torch.enable_grad()
def _pulled(of: Tensor, by: Tensor, weights: Tensor, graph: bool = False) -> Tensor:
    if not of.requires_grad:
        return torch.zeros_like(by)
    options = {"retain_graph": True, "create_graph": graph, "allow_unused": True}
    [found] = torch.autograd.grad(of, by, weights.to(of), **options)
    return torch.zeros_like(by) if found is None else found


def _array(values: Tensor) -> ndarray:
    return values.detach().double().numpy(force=True)
