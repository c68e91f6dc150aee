"""Running a NumPyro program at given unconstrained values. All of this is JAX, to be traced under `jit`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from bayes_cl.errors import InputError
from bayes_cl.models.programs import structure as rules
from bayes_cl.task import Head

Arrays = dict[str, Array]
Message = dict[str, Any]
Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Bound(NamedTuple):
    """A program at one head, with the order of the sites in its flat vectors. Hashable, to key compilations."""

    program: Callable[..., Any]
    head: Head
    shapes: Shapes = ()

    def at(self, flat: Array, x: Array, y: Array, seed: Array | int = 0) -> Run:
        return Run(unflatten(self.shapes, flat), seed).of(self, x, y)


def unflatten(shapes: Shapes, flat: Array) -> Arrays:
    point, start = {}, 0
    for name, shape in shapes:
        point[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
    return point


def flatten(shapes: Shapes, point: Arrays) -> Array:
    return jnp.concatenate([point[name].ravel() for name, _ in shapes])


def unwrapped(fn: dist.Distribution, *also: type) -> dist.Distribution:
    wrappers: Any = (dist.Independent, dist.ExpandedDistribution, *also)
    while isinstance(fn, wrappers):
        fn = fn.base_dist
    return fn


class Run(Messenger):
    """One execution, with the latent sites set from `point`, or else drawn from their priors."""

    def __init__(self, point: Arrays, seed: Array | int = 0) -> None:
        super().__init__()
        self.point, self.seed, self.keys = dict(point), seed, 0
        self.latent: dict[str, Message] = {}
        self.observed: dict[str, Message] = {}

    def of(self, bound: Bound, x: Array, y: Array) -> Run:
        self.y = y
        with numpyro.validation_enabled(False), self:
            bound.program(x, y, bound.head)
        return self

    def key(self) -> Array:
        self.keys += 1
        return jax.random.fold_in(jax.random.key(self.seed), self.keys)

    def values(self) -> Arrays:
        return {name: site["value"] for name, site in self.latent.items()}

    def log_priors(self) -> Array:
        """(sites,), in the order in which the program declares them."""
        return jnp.stack(
            [
                log_prob(site).sum()
                + jnp.sum(site["transform"].log_abs_det_jacobian(self.point[name], site["value"]))
                for name, site in self.latent.items()
            ]
        )

    def log_likelihood(self) -> Array:
        """(N,)."""
        return sum(
            log_prob(site).reshape(len(self.y), -1).sum(1) for site in self.observed.values()
        )

    def observation(self) -> dist.Distribution:
        """The distribution of y, expanded to its rows."""
        sites = [
            site for site in self.observed.values() if not isinstance(_bare(site["fn"]), dist.Unit)
        ]
        if not sites:
            raise InputError(
                "the likelihood is a numpyro.factor, which cannot predict; use a site that is given obs=y"
            )
        site = next((site for site in sites if site["given"] is self.y), sites[-1])
        fn = site["fn"]
        return fn.expand(jnp.shape(site["value"])[: jnp.ndim(site["value"]) - fn.event_dim])

    def simulate(self) -> Array:
        return self.observation().sample(self.key())

    def moments(self) -> tuple[Array, ...]:
        observation = self.observation()
        base, shape = _bare(observation), observation.shape()
        if isinstance(base, dist.CategoricalProbs | dist.CategoricalLogits):
            probs = jnp.broadcast_to(base.probs, shape + base.probs.shape[-1:])
            return probs, probs * (1 - probs), probs
        if isinstance(base, dist.BernoulliProbs | dist.BernoulliLogits):
            yes, no = (
                jnp.broadcast_to(jax.nn.sigmoid(sign * base.logits), shape) for sign in (1, -1)
            )
            return yes, yes * no, jnp.stack([no, yes], -1)
        try:
            moments = observation.mean, observation.variance
        except NotImplementedError:
            draws = observation.sample(self.key(), (32,))
            moments = draws.mean(0), draws.var(0, ddof=1)
        return tuple(jnp.broadcast_to(moment, shape).astype(float) for moment in moments)

    def draw(self, msg: Message) -> Array:
        try:
            return msg["transform"].inv(msg["fn"].sample(self.key(), msg["kwargs"]["sample_shape"]))
        except NotImplementedError:
            raise rules.improper_prior(msg["name"]) from None

    def process_message(self, msg: Message) -> None:
        msg["stop"] = True  # handlers that the caller has open must not see this run
        kind, name = msg["type"], msg.get("name", "")
        if kind == "param":
            raise rules.bare_parameter(name, "numpyro")
        if kind == "plate" and msg["args"][1] is not None:
            raise rules.subsampled_plate(name)
        if kind == "control_flow":
            raise InputError(
                "the program uses NumPyro's scan or cond, which hide their sites; use JAX's own"
            )
        if kind != "sample":
            return
        discrete = msg["fn"].support.is_discrete
        if msg["is_observed"]:
            msg["given"] = msg["value"]
            if discrete:  # labels arrive as floats, but index the probabilities
                msg["value"] = jnp.asarray(msg["value"]).astype(int)
            self.observed[name] = msg
        elif discrete:
            raise rules.discrete_site(name)
        else:
            msg["transform"] = biject_to(msg["fn"].support)
            if name not in self.point:
                self.point[name] = self.draw(msg)
            msg["value"] = msg["transform"](self.point[name])
            self.latent[name] = msg


class Prototype(Run):
    """A run at zero, to learn shapes from. It needs no prior that can be sampled."""

    def draw(self, msg: Message) -> Array:
        return jnp.zeros(
            msg["transform"].inverse_shape(msg["fn"].shape(msg["kwargs"]["sample_shape"]))
        )


def _bare(fn: dist.Distribution) -> dist.Distribution:
    return unwrapped(fn, dist.MaskedDistribution)


def log_prob(site: Message) -> Array:
    """Term by term: `to_event` over the rows is undone, so that a program without a plate works too."""
    fn, scale = site["fn"], 1.0 if site["scale"] is None else site["scale"]
    while isinstance(fn, dist.Independent) and jnp.ndim(scale) == 0:
        fn = fn.base_dist
    with numpyro.validation_enabled(False):
        return scale * fn.log_prob(site["value"])
