"""What a filter does, and the one for a step with no latent site: the carry itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bayes_cl.models.programs.series.steps import Step, Steps, resting


class Belief(NamedTuple):
    known: list[Array]  # the leaves of the carry that no latent site has touched
    state: Any  # the filter's own, about the others


class Filter:
    """At one value of the parameters. A `point` is a draw of the state, in the filter's terms.

    Arrays about the state have a first axis for the form's `entries`, which are independent.
    """

    name = "the carry itself"

    def __init__(self, steps: Steps, nodes: int) -> None:
        self.steps = steps
        self.form = steps.form
        self.nodes = nodes
        self.entries = steps.form.entries

    def start(self) -> Belief:
        return Belief(self.steps.init, jnp.zeros(1))  # so that it is flat in floats

    def update(self, belief: Belief, number: Array) -> tuple[Belief, Array]:
        """The belief after this step, and log p(its outcomes | the earlier ones)."""
        step = self.steps(belief.known, number, resting)
        return Belief(step.carry, belief.state), self.steps.terms(step.observed).sum()

    def draw(self, belief: Belief, key: Array) -> Any:
        return ()

    def carry(self, belief: Belief, point: Any) -> list[Array]:
        return belief.known

    def back(self, belief: Belief, number: Array, after: Any, key: Array) -> tuple[Any, Step]:
        """A draw of the point before a step, and of the step, given `belief` and the one after."""
        return (), self.steps(belief.known, number, resting)

    def moved(self, belief: Belief, change: Belief) -> Belief:
        """A valid belief that agrees with their sum to first order."""
        return jax.tree.map(jnp.add, belief, change)

    def parted(self, carry: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The known leaves, and the random ones."""
        pairs = list(zip(carry, self.form.random, strict=True))
        return [one for one, varies in pairs if not varies], [one for one, v in pairs if v]

    def joined(self, known: Sequence[Array], random: Sequence[Array]) -> list[Array]:
        parts = iter(known), iter(random)
        return [next(parts[varies]) for varies in self.form.random]


def growth(values: Array, change: Array) -> Array:
    """The factor by which values that must stay positive change, to first order."""
    usable = values > 1e-200
    return jnp.exp(jnp.clip(jnp.where(usable, change, 0) / jnp.where(usable, values, 1), -30, 30))
