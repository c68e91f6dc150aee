"""The forward algorithm, for a discrete state. With k the values of a step's latent sites,

    αₜ(k) ∝ Σᵢ αₜ₋₁(i) · p(k, yₜ | the carry that i left)

The belief has log α, and the carry that each k leaves.
"""

from __future__ import annotations

import math
from functools import cached_property
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayes_cl.models.programs.run import Site
from bayes_cl.models.programs.series.filters.base import Belief, Filter
from bayes_cl.models.programs.series.steps import Step

_NEVER = -1e30  # for log 0, of which sums have no gradient


class Forward(Filter):
    name = "the forward algorithm"

    @cached_property
    def table(self) -> dict[str, Array]:
        """For each site, (K, its values in one entry): their places in its support, for each k."""
        sizes = {name: math.prod(one) // self.entries for name, one in self.form.latents.items()}
        ranges = [range(self.form.choices[name]) for name in sizes for _ in range(sizes[name])]
        parts = np.split(np.array([*product(*ranges)]), np.cumsum([*sizes.values()])[:-1], 1)
        return dict(zip(sizes, parts, strict=True))

    @property
    def count(self) -> int:
        return len(next(iter(self.table.values())))

    def start(self) -> Belief:
        steps, first = self.steps, self.form.first
        known, random = self.parted(steps.init)
        if first is None:
            carries = [jnp.broadcast_to(one, (self.count, *one.shape)) for one in random]
            return Belief(
                known, (jnp.full((self.count, self.entries), -np.log(self.count)), carries)
            )
        site = steps.run.latent[first]
        support = site.fn.enumerate_support(expand=False).reshape(-1)

        def begin(place: Array) -> tuple[Array, list[Array]]:
            value = jnp.broadcast_to(support[place % len(support)], site.value_shape)
            own = steps.on({}, **{first: value})
            terms = own.terms({first: own.run.latent[first]}, self.entries)
            return jnp.where(place < len(support), terms, _NEVER), self.parted(own.init)[1]

        return Belief(known, jax.vmap(begin)(jnp.arange(self.count)))

    def update(self, belief: Belief, number: Array) -> tuple[Belief, Array]:
        joint, known, carries = self._joint(belief, number)
        ends = jax.nn.logsumexp(joint, 0)
        total = jax.nn.logsumexp(ends, 0)
        term = jnp.where(total < _NEVER / 2, -jnp.inf, total).sum()
        return Belief(known, (ends - total, carries)), term

    def draw(self, belief: Belief, key: Array) -> Array:
        return jax.random.categorical(key, belief.state[0], 0)

    def carry(self, belief: Belief, point: Array) -> list[Array]:
        def pick(each: Array) -> Array:
            by_entry = each.reshape(self.count, self.entries, -1)
            return by_entry[point, jnp.arange(self.entries)].reshape(each.shape[1:])

        return self.joined(belief.known, [*map(pick, belief.state[1])])

    def back(self, belief: Belief, number: Array, after: Array, key: Array) -> tuple[Array, Step]:
        joint = self._joint(belief, number)[0]
        before = jax.random.categorical(key, joint[:, after, jnp.arange(self.entries)], 0)
        return before, self._step(self.carry(belief, before), number, after)

    def moved(self, belief: Belief, change: Belief) -> Belief:
        known, (log_probs, carries) = super().moved(belief, change)
        return Belief(known, (jax.nn.log_softmax(log_probs, 0), carries))

    def _step(self, carry: list[Array], number: Array, point: Array) -> Step:
        def choose(name: str, site: Site) -> Array:
            if site.value is not None:
                return site.value
            support = site.fn.enumerate_support(expand=False).reshape(-1)
            return support[jnp.asarray(self.table[name])[point]].reshape(site.value_shape)

        return self.steps(carry, number, choose)

    def _joint(self, belief: Belief, number: Array) -> tuple[Array, list[Array], list[Array]]:
        """(i, k, entries): the log of each term of the sum; and the carries that the k leave."""
        log_probs, carries = belief.state

        def pair(random: list[Array], place: Array) -> Any:
            point = jnp.full(self.entries, place)
            step = self._step(self.joined(belief.known, random), number, point)
            terms = self.steps.terms(step.latent | step.observed, self.entries)
            return terms, *self.parted(step.carry)

        def onward(random: list[Array], _: Array) -> Any:
            return jax.vmap(pair, (None, 0))(random, jnp.arange(self.count))

        terms, known, random = jax.vmap(onward)(carries, log_probs)
        joint = jnp.maximum(log_probs[:, None] + terms, _NEVER)
        return joint, [one[0, 0] for one in known], [one[0] for one in random]
