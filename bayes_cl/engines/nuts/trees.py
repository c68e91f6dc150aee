"""One chain of multinomial NUTS (Hoffman and Gelman, 2014; Betancourt, 2017), with a unit mass.

A chain is a generator: it yields each position that it needs, and is sent the log density and its
gradient there. So many chains can share one evaluation, and none waits for another's tree.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bayes_cl.engines.nuts.kernel import DIVERGENCE, JITTER, Pace

Array = np.ndarray[Any, Any]
Result = TypeVar("Result")
Asking = Generator[Array, tuple[float, Array], Result]


class _Point(NamedTuple):
    position: Array
    momentum: Array
    value: float
    gradient: Array


class _Tree(NamedTuple):
    """Consecutive leapfrog steps, of which `near` was made first."""

    near: _Point
    far: _Point
    chosen: _Point
    log_weight: float
    momentum: Array  # summed over its points


class Chain:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        # Of the transition in progress:
        self.energy = 0.0
        self.acceptances: list[float] = []
        self.diverged = False

    def run(self, start: Array, pace: Pace) -> Asking[list[tuple[Any, ...]]]:
        """The entries of a `Path`, for each transition."""
        value, gradient = yield start
        point = _Point(start, start, value, gradient)
        log_step = math.log(pace.step_size)
        entries = []
        for gain in pace.gains.tolist():
            step = math.exp(log_step) * self.random.uniform(1 - JITTER, 1 + JITTER)
            point = yield from self._transition(point, step, pace.depth)
            log_step += gain * (sum(self.acceptances) / len(self.acceptances) - pace.acceptance)
            entries.append((point.position, point.gradient, log_step, self.diverged))
        return entries

    def _transition(self, point: _Point, step: float, deepest: int) -> Asking[_Point]:
        momentum = self.random.standard_normal(len(point.position))
        chosen = _Point(point.position, momentum, point.value, point.gradient)
        self.energy = momentum.dot(momentum) / 2 - point.value
        self.acceptances = []
        self.diverged = False
        ends = {1: chosen, -1: chosen}
        log_weight = 0.0
        for depth in range(deepest):
            direction = 1 if self.random.random() < 0.5 else -1
            tree = yield from self._tree(ends[direction], direction * step, depth)
            if tree is None:
                break
            if self._flip(tree.log_weight - log_weight):  # favours the newer half
                chosen = tree.chosen
            ends[direction] = tree.far
            log_weight = _log_sum(log_weight, tree.log_weight)
            momentum = momentum + tree.momentum
            if _has_turned(ends[1], ends[-1], momentum):
                break
        return chosen

    def _tree(self, last: _Point, step: float, depth: int) -> Asking[_Tree | None]:
        """2^depth leapfrog steps on from `last`, or None if they diverge or make a U-turn."""
        if depth == 0:
            halfway = last.momentum + step / 2 * last.gradient
            position = last.position + step * halfway
            value, gradient = yield position
            return self._leaf(_Point(position, halfway + step / 2 * gradient, value, gradient))
        if (first := (yield from self._tree(last, step, depth - 1))) is None:
            return None
        if (second := (yield from self._tree(first.far, step, depth - 1))) is None:
            return None
        momentum = first.momentum + second.momentum
        if _has_turned(first.near, second.far, momentum):
            return None
        log_weight = _log_sum(first.log_weight, second.log_weight)
        chosen = second.chosen if self._flip(second.log_weight - log_weight) else first.chosen
        return _Tree(first.near, second.far, chosen, log_weight, momentum)

    def _leaf(self, point: _Point) -> _Tree | None:
        log_weight = self.energy + point.value - point.momentum.dot(point.momentum) / 2
        if not -DIVERGENCE < log_weight < math.inf:  # NaN too
            self.acceptances.append(0.0)
            self.diverged = True
            return None
        self.acceptances.append(math.exp(min(log_weight, 0.0)))
        return _Tree(point, point, point, log_weight, point.momentum)

    def _flip(self, log_chance: float) -> bool:
        return log_chance >= 0 or self.random.random() < math.exp(log_chance)


def _has_turned(one: _Point, other: _Point, momentum: Array) -> bool:
    span = momentum - (one.momentum + other.momentum) / 2  # the trapezium rule, between the ends
    return span.dot(one.momentum) <= 0 or span.dot(other.momentum) <= 0


def _log_sum(first: float, second: float) -> float:
    return max(first, second) + math.log1p(math.exp(-abs(first - second)))
