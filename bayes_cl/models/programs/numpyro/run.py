"""Running a NumPyro program. All of this is JAX, to be traced under `jit`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger
from torch import Tensor

from bayes_cl.models.programs.call import Call, Shape
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.numpyro.control_flow import setter
from bayes_cl.models.programs.numpyro.drawing import draw
from bayes_cl.models.programs.reading.failures import Unstructured
from bayes_cl.models.programs.run import Arrays, Run, Site, bare_parameter
from bayes_cl.randomness import exclusive

Message = dict[str, Any]

_WEIGHTS = "$params"  # how `numpyro.contrib.module` ends the name of a module's `param`


class NumPyroRun(Run, Messenger):
    xp = jnp
    dist = SimpleNamespace(
        Independent=dist.Independent,
        Masked=dist.MaskedDistribution,
        Expanded=dist.ExpandedDistribution,
        Categorical=(dist.CategoricalProbs, dist.CategoricalLogits),
        Bernoulli=(dist.BernoulliProbs, dist.BernoulliLogits),
        Normal=dist.Normal,
        LogNormal=dist.LogNormal,
        choice=dist.CategoricalLogits,
        JointNormal=(dist.MultivariateNormal, dist.LowRankMultivariateNormal),
        Delta=dist.Delta,
        Unit=dist.Unit,
        biject_to=biject_to,
        sigmoid=jax.nn.sigmoid,
        logsumexp=jax.nn.logsumexp,
        solve_lower=partial(solve_triangular, lower=True),
    )

    def execute(self) -> None:
        self.keys = 0
        self.in_flow: set[str] = set()  # the sites inside `scan` and `cond`
        self.rescaling: dict[str, float] = {}  # undoes the scale of each plate that subsamples
        self.modules: dict[str, Any] = {}  # the weights of each Flax or Equinox module
        with self:
            self.call(self.rows, self._as_array)
        self._require_priors()

    def sample(self, fn: Any, shape: Shape, count: Shape = ()) -> Array:
        if not count:
            return draw(fn, self._key(), shape)
        # Not by `sample_shape`, which some samplers put after their batch's.
        keys = jax.random.split(self._key(), math.prod(count))
        draws = jax.vmap(lambda key: draw(fn, key, shape))(keys)
        return draws.reshape(*count, *draws.shape[1:])

    def has_sampler(self, fn: Any) -> bool:
        return type(fn).sample is not dist.Distribution.sample

    def support(self, fn: Any) -> Any:
        return fn.support or dist.constraints.independent(dist.constraints.real, fn.event_dim)

    def zeros(self, shape: Shape) -> Array:
        return jnp.zeros(shape)

    def cast(self, value: Array, like: Array) -> Array:
        return jnp.asarray(value).astype(like.dtype)

    def density(self, site: Site, value: Array) -> Array:
        fn = site.fn
        if site.transform is not None or self.takes_grey(site):
            fn = copy.copy(fn)
            fn._validate_args = False
        if value.dtype == bool:
            value = value.astype(int)
        try:
            return fn.log_prob(value)
        except (TypeError, ValueError):
            if not self.support(fn).is_discrete:
                raise
        labels = value.astype(int)  # they may arrive as floats, but index the probabilities
        return jnp.where(labels == value, fn.log_prob(labels), -jnp.inf)

    def feasible(self, site: Site) -> Array:
        return self.support(site.fn).feasible_like(site.value).astype(site.value.dtype)

    @staticmethod
    def each_row(read: Callable[[Arrays], Array], rows: Arrays) -> Array:
        return jax.vmap(read)({name: values[:, None] for name, values in rows.items()})

    def process_message(self, msg: Message) -> None:
        msg["stop"] = True  # handlers that the caller has open must not see this run
        kind = msg["type"]
        name = msg.get("name", "")
        frames = msg.get("cond_indep_stack") or []
        if kind == "param" and msg["value"] is None and not name.endswith(_WEIGHTS):
            raise bare_parameter(name, "numpyro")
        if kind == "control_flow":
            self._enter_flow(msg)
        if kind == "plate" and msg["args"][1] is not None:
            size, subsample_size = msg["args"]
            whole = self.count if subsample_size == self.count else size
            self.rescaling[name] = whole / size
            msg["args"] = (whole, None)
            msg["value"] = jnp.arange(whole)
        elif kind == "deterministic":
            value = jnp.asarray(msg["value"])
            self.claim(name)
            self.derive(name, value, {value.ndim + frame.dim: frame.name for frame in frames})
        elif kind == "sample":
            self._sample(msg, frames)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "param" and msg["name"].endswith(_WEIGHTS):
            self.modules[msg["name"].removesuffix(_WEIGHTS)] = msg["value"]

    def _require_priors(self) -> None:
        """`random_flax_module` and its kin declare weights as a `param`, and then sample them.

        Flax's are taken out of the `param` as they are sampled. Equinox's stay, under their paths.
        """
        for module, weights in self.modules.items():
            own = [name for name in self.names if name.startswith(module)]
            for path, _ in jax.tree.leaves_with_path(weights):
                if not any(name.endswith(jax.tree_util.keystr(path)[1:]) for name in own):
                    weight = jax.tree_util.keystr(path, simple=True, separator=".")
                    raise bare_parameter(f"{module}/{weight}", "numpyro")

    def _sample(self, msg: Message, frames: list[Any]) -> None:
        fn = msg["fn"]
        if leading := tuple(msg["kwargs"].get("sample_shape", ())):
            fn = fn.expand(leading + fn.batch_shape)
        scale = 1 if msg["scale"] is None else msg["scale"]
        scale = scale * math.prod(self.rescaling.get(frame.name, 1) for frame in frames)
        observed = jnp.asarray(msg["value"]) if msg["is_observed"] else None
        plates = {frame.dim: frame.name for frame in frames}
        site = self.unwrap(fn, () if observed is None else observed.shape, None, scale, plates)
        drawn = msg["name"] in self.in_flow and not (self.sketching or self.constrained)
        if drawn and observed is None and msg["name"] not in self.point:
            self.point[msg["name"]] = biject_to(self.support(site.fn)).inv(msg["value"])
        msg["value"] = self.visit(msg["name"], site, observed)

    def _enter_flow(self, msg: Message) -> None:
        """Its sites come here afterwards, each with all its steps stacked."""
        if not self.call.whole.rows:
            raise Unstructured(
                "the program uses NumPyro's scan or cond",
                "If a row depends on earlier ones, pass the lags or the time as data; else use "
                "jnp.where",
            )
        msg["kwargs"]["rng_key"] = self._key()
        msg["kwargs"]["substitute_stack"].append(("substitute", setter(self, msg, self.in_flow)))

    def _as_array(self, constant: Any) -> Any:
        """On all the rows at once it is concrete, so that NumPy can take it."""
        if not isinstance(constant, Tensor):
            return constant
        if not self.call.whole.rows:
            return jnp.asarray(constant.numpy())
        with jax.ensure_compile_time_eval():
            return constant.numpy().copy() if self.call.whole.numpy else jnp.array(constant.numpy())

    def _key(self) -> Array:
        self.keys += 1
        return jax.random.fold_in(jax.random.key(self.seed), self.keys)


@exclusive
def evaluate(
    read: Callable[[Evaluation], Any], call: Call, point: Arrays, rows: Arrays, seed: Any = 0
) -> Any:
    with validating():
        return read(Evaluation(NumPyroRun, call, point, rows, seed))


@contextmanager
def validating(on: bool = True) -> Iterator[None]:
    """NumPyro's validation is what makes a density −inf outside its support.

    Its own `validation_enabled` would not restore a default that was set on `Distribution`.
    """
    default = dist.Distribution._validate_args
    try:
        dist.Distribution.set_default_validate_args(on)
        yield
    finally:
        dist.Distribution.set_default_validate_args(default)


def unflatten(shapes: Iterable[tuple[str, Shape]], flat: Array) -> Arrays:
    point = {}
    start = 0
    for name, shape in shapes:
        point[name] = flat[..., start : start + math.prod(shape)].reshape(
            (*flat.shape[:-1], *shape)
        )
        start += math.prod(shape)
    return point
