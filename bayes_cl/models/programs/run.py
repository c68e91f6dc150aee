"""One run of a program with its latent sites set, in either engine. Arrays are the engine's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import SITE_VALUE, Call, Shape

Array = Any
Arrays = dict[str, Array]


@dataclass
class Site:
    """A sample statement, taken apart so that its log density has a term for each entry.

    Attributes:
        fn: the distribution without `to_event`, `expand` and `mask`, which the others stand for.
        shape: of the terms; the value has `fn`'s event dimensions after these.
        mask: False where a term does not count, or None.
        plates: the names of the value's axes that lie along plates.
        point: a continuous latent site's unconstrained value.
        row_axis: where the rows lie. In what is read off a run they come first.
    """

    fn: Any
    shape: Shape
    mask: Array
    scale: Array
    plates: dict[int, str]
    value: Array = None
    point: Array = None
    transform: Any = field(default=None, repr=False)
    row_axis: int = 0

    @property
    def value_shape(self) -> Shape:
        return (*self.shape, *self.fn.event_shape)

    @property
    def is_plain(self) -> bool:
        """Whether its density is that of `fn`, neither masked nor scaled."""
        return self.mask is None and isinstance(self.scale, int | float) and self.scale == 1


class Run:
    """Sets the latent sites from `point`, or else draws them, and records every site.

    An engine's subclass is an effect handler that hands each sample statement to `visit`.

    Args:
        choice: for each discrete latent site, which of its values each of a row's entries takes.
            Without it they are drawn.
        sketching: take zeros for the latent sites, which needs no prior that can be sampled.
        constrained: the latent sites' own values, so that nothing runs but the program's own code.
    """

    xp: Any  # torch or jax.numpy
    dist: Any  # the engine's distributions, under the names that both use

    def __init__(
        self,
        call: Call,
        point: Arrays,
        rows: Arrays,
        seed: Array = 0,
        choice: Mapping[str, Any] | None = None,
        sketching: bool = False,
        constrained: Arrays | None = None,
    ) -> None:
        self.call = call
        self.point = dict(point)
        self.rows = rows
        self.count = call.count(rows)
        self.seed = seed
        self.choice = choice
        self.sketching = sketching
        self.constrained = constrained or {}
        self.latent: dict[str, Site] = {}
        self.local: dict[str, Site] = {}
        self.discrete: dict[str, Site] = {}
        self.observed: dict[str, Site] = {}
        self.derived: Arrays = {}  # deterministic sites
        self.derived_plates: dict[str, dict[int, str]] = {}
        self.imputed: list[str] = []  # sites with an obs_mask
        self.order: list[str] = []  # of the observed and the deterministic sites
        self.names: set[str] = set()
        self.execute()

    def execute(self) -> None:
        raise NotImplementedError

    def sample(self, fn: Any, shape: Shape, count: Shape = ()) -> Array:
        """(*count, *shape, *event): independent draws, with `fn` broadcast to `shape`."""
        raise NotImplementedError

    def has_sampler(self, fn: Any) -> bool:
        raise NotImplementedError

    def support(self, fn: Any) -> Any:
        """That of a distribution which declares none is all real values."""
        raise NotImplementedError

    def zeros(self, shape: Shape) -> Array:
        """In the dtype of the work."""
        raise NotImplementedError

    def cast(self, value: Array, like: Array) -> Array:
        raise NotImplementedError

    def density(self, site: Site, value: Array) -> Array:
        """`site.fn.log_prob(value)` in any dtype, which is −inf outside the support.

        A latent site's value is inside by construction, and rounding must not put it outside.
        """
        raise NotImplementedError

    def feasible(self, site: Site) -> Array:
        """What may stand for the site's value where that is masked."""
        raise NotImplementedError

    @staticmethod
    def each_row(read: Callable[[Arrays], Array], rows: Arrays) -> Array:
        """(N, …): `read` of each row as a batch of one."""
        raise NotImplementedError

    def visit(self, name: str, site: Site, observed: Array) -> Array:
        """The value that the sample statement returns."""
        self.claim(name)
        if observed is not None:
            return self._observe(name, site, observed)
        outcome = name.removesuffix("_unobserved")
        if outcome != name and f"{outcome}_observed" in self.observed:
            if not self.call.whole.samples_gaps:
                return self._impute(outcome, site)
            site.mask = None  # entries that stand for no gap keep a prior, which integrates to one
        if self.support(site.fn).is_discrete:
            return self._choose(name, site)
        if name in self.constrained:
            return self.constrained[name]
        if name in dict(self.call.local):
            return self._set_local(name, site)
        site.transform = self._bijection(name, site)
        if self.sketching:
            self.point[name] = self.zeros(site.transform.inverse_shape(site.value_shape))
        elif name not in self.point:
            self.point[name] = self.draw_unconstrained(name, site)
        site.point = self.point[name]
        site.value = site.transform(site.point)
        self.latent[name] = site
        return site.value

    def claim(self, name: str) -> None:
        if name in self.names:
            raise InputError(f"the program has two sites named {name!r}; give each its own name")
        self.names.add(name)

    def derive(self, name: str, value: Array, plates: dict[int, str]) -> None:
        if name not in self.imputed:
            self.derived[name] = self.rows_first(value, dict(self.call.row_axes).get(name, 0))
            self.derived_plates[name] = plates
            self.order.append(name)

    def unwrap(
        self, fn: Any, value_shape: Shape, mask: Array, scale: Array, plates: Mapping[int, str]
    ) -> Site:
        """`plates` has each plate's name by its `dim`, which counts back from the event's."""
        events = len(fn.event_shape)
        own = (*fn.batch_shape, *fn.event_shape)
        shape = np.broadcast_shapes(own, value_shape)  # torch's would load SymPy
        axes = {len(shape) - events + dim: name for dim, name in plates.items()}
        while True:
            if isinstance(fn, self.dist.Independent):
                added = (..., *[None] * fn.reinterpreted_batch_ndims)
                mask, scale = (one[added] if hasattr(one, "ndim") else one for one in (mask, scale))
            elif isinstance(fn, self.dist.Masked):
                mask = fn._mask if mask is None or fn._mask is False else mask & fn._mask
            elif not isinstance(fn, self.dist.Expanded):
                break
            fn = fn.base_dist
        terms = shape[: len(shape) - len(fn.event_shape)]
        return Site(fn, terms, None if mask is True else mask, scale, axes)

    def draw(self, site: Site, count: Shape = ()) -> Array:
        try:
            return self.sample(site.fn, site.shape, count)
        except (NotImplementedError, ImportError) as error:
            cause = str(error) or "it has no sampler"
            raise InputError(f"a {type(site.fn).__name__} cannot be drawn: {cause}") from None

    def draw_unconstrained(self, name: str, site: Site, count: Shape = ()) -> Array:
        try:
            return site.transform.inv(self.cast(self.draw(site, count), self.zeros(())))
        except (NotImplementedError, InputError):
            raise improper_prior(name) from None

    def log_prob(self, site: Site) -> Array:
        """The site's terms. What is masked has none, and cannot spoil a gradient."""
        xp = self.xp
        if site.mask is False:
            return self.rows_first(self.zeros(site.shape), site.row_axis)
        terms = self._unmasked(site)
        if not (isinstance(site.scale, int | float) and site.scale == 1):
            terms = site.scale * xp.where(site.scale + self.zeros(()) == 0, 0.0, terms)
        if site.mask is not None:
            terms = xp.where(site.mask, terms, 0.0)
        return self.rows_first(xp.broadcast_to(terms, site.shape), site.row_axis)

    def in_support(self, site: Site) -> Array:
        """For each term, whether its value is possible, or else is masked."""
        if site.mask is False or self.is_factor(site):
            return self.zeros(site.shape) == 0
        if self.takes_grey(site):
            valid = (site.value >= 0) & (site.value <= 1)
        else:
            # The engine may allow more, as it does NaN under `NanMaskedNormal`.
            valid = self._within(site) | self.xp.isfinite(self._unmasked(site))
        valid = valid if site.mask is None else valid | ~site.mask
        return self.xp.broadcast_to(valid, np.broadcast_shapes(valid.shape, site.shape))

    def log_prior(self, site: Site) -> Array:
        """A latent site's log density and Jacobian, shared out over its unconstrained entries."""
        shape = site.point.shape
        jacobian = self.zeros(shape[: len(shape) - site.transform.domain.event_dim])
        jacobian = jacobian + site.transform.log_abs_det_jacobian(site.point, site.value)
        return self.spread(self.log_prob(site), shape) + self.spread(jacobian, shape)

    def log_local(self, site: Site) -> Array:
        """(N,): a local site's log prior, with the Jacobian if its value was unconstrained."""
        terms = self.log_prob(site) if site.transform is None else self.log_prior(site)
        return terms.reshape(self.count, -1).sum(1)

    def rows_first(self, values: Array, axis: int) -> Array:
        return self.xp.moveaxis(values, axis, 0) if axis else values

    def outcome(self, site: Site) -> Array:
        """(N, …): an observed site's value."""
        if not site.row_axis:
            return site.value
        return self.rows_first(self.xp.broadcast_to(site.value, site.value_shape), site.row_axis)

    def spread(self, terms: Array, shape: Shape) -> Array:
        """Terms over the first axes of `shape`, each divided evenly along the others."""
        others = shape[terms.ndim :]
        shares = terms[(..., *[None] * len(others))] / math.prod(others)
        return self.xp.broadcast_to(shares, shape)

    def moments(self, site: Site) -> tuple[Array, ...]:
        """The mean and the variance, and for labels the probabilities of the classes."""
        xp = self.xp
        fn = site.fn
        if isinstance(fn, self.dist.Categorical):
            probs = xp.broadcast_to(fn.probs, (*site.shape, fn.probs.shape[-1]))
            return probs, probs * (1 - probs), probs
        if isinstance(fn, self.dist.Bernoulli):
            logits = xp.broadcast_to(fn.logits, site.shape)
            yes, no = (self.dist.sigmoid(sign * logits) for sign in (1, -1))
            return yes, yes * no, xp.stack([no, yes], -1)
        zeros = self.zeros(site.value_shape)
        try:
            return zeros + fn.mean, zeros + fn.variance
        except NotImplementedError:
            draws = zeros + self.draw(site, (32,))
            return draws.mean(0), ((draws - draws.mean(0)) ** 2).sum(0) / 31

    def row_parameters(self, site: Site) -> Arrays:
        """Those of the site's parameters that have a value for each row."""
        fn = getattr(site.fn, "base_dist", site.fn)
        held = {name: vars(fn).get(name) for name in fn.arg_constraints}
        return {
            name: value
            for name, value in held.items()
            if getattr(value, "shape", ())[:1] == site.shape[:1] == (self.count,)
            and not site.row_axis
        }

    def is_factor(self, site: Site) -> bool:
        return isinstance(site.fn, self.dist.Unit)

    def takes_grey(self, site: Site) -> bool:
        """Whether this is a VAE's Bernoulli, which by custom takes any pixel from 0 to 1."""
        return bool(self.call.local) and isinstance(site.fn, self.dist.Bernoulli)

    def _bijection(self, name: str, site: Site) -> Any:
        support = self.support(site.fn)
        try:
            return self.dist.biject_to(support)
        except NotImplementedError:
            raise InputError(
                f"latent site {name!r} has the support {support}, which its engine cannot map to "
                "unconstrained space; reparameterise it"
            ) from None

    def _unmasked(self, site: Site) -> Array:
        value = site.value
        if site.mask is not None and site.transform is None and not self.is_factor(site):
            value = self.xp.where(self._along_events(site.mask, site), value, self.feasible(site))
        return self.density(site, value)

    def _within(self, site: Site) -> Array:
        """For each term. A support may be stated for single entries of an event, or not at all."""
        value = self.cast(site.value, self.zeros(()))
        try:
            within = self.support(site.fn).check(self.xp.broadcast_to(value, site.value_shape))
        except (NotImplementedError, ValueError):
            return self.zeros(site.shape) != 0
        while within.ndim > len(site.shape):
            within = within.all(-1)
        return within

    def _observe(self, name: str, site: Site, value: Array) -> Array:
        if isinstance(site.fn, self.dist.Delta) and site.mask is False:
            self.derive(name, value, site.plates)  # Pyro's deterministic and reparameterised sites
            return value
        site.row_axis = dict(self.call.row_axes).get(name, 0)
        like = value if self.support(site.fn).is_discrete else self.zeros(())
        if SITE_VALUE + name in self.rows:
            site.value = value
            value = self.cast(self.rows[SITE_VALUE + name], like).reshape(self.outcome(site).shape)
            value = self.xp.moveaxis(value, 0, site.row_axis) if site.row_axis else value
            site.mask = None
            site.scale = 1
        elif name in self.call.drawn:
            value = self.cast(self.draw(site), like)
        site.value = value
        self.observed[name] = site
        self.order.append(name)
        return value

    def _set_local(self, name: str, site: Site) -> Array:
        """From `point` or from the rows. Zeros will do for all that does not depend on it."""
        self.local[name] = site
        if name in self.call.drawn:
            site.value = self.cast(self.draw(site), self.zeros(()))
        elif self.call.guided:
            site.value = self.point[name]
        else:
            site.transform = self._bijection(name, site)
            site.point = self.point.get(name, self.rows.get(SITE_VALUE + name))
            if site.point is None:
                site.point = self.zeros(site.transform.inverse_shape(site.value_shape))
            site.value = site.transform(site.point)
        return site.value

    def _impute(self, outcome: str, site: Site) -> Array:
        """What `obs_mask` leaves out integrates to one. As NaN, it shows if anything reads it."""
        self.imputed.append(outcome)
        if f"{outcome}_observed" in self.call.drawn:
            return self.observed[f"{outcome}_observed"].value
        return self.zeros(site.value_shape) * math.nan

    def _choose(self, name: str, site: Site) -> Array:
        self.discrete[name] = site
        if self.choice is None and not self.sketching:
            site.value = self.draw(site)
        elif not site.fn.has_enumerate_support:
            site.value = self.zeros(site.value_shape)  # the survey refuses it
        else:
            support = site.fn.enumerate_support(expand=False).reshape(-1, *site.fn.event_shape)
            site.value = self.xp.broadcast_to(
                support[(self.choice or {}).get(name, 0)], site.value_shape
            )
        return site.value

    def _along_events(self, mask: Array, site: Site) -> Array:
        return mask[(..., *[None] * len(site.fn.event_shape))]


def improper_prior(name: str) -> InputError:
    return InputError(f"the prior of site {name!r} cannot be sampled; give it a proper one")


def bare_parameter(name: str, engine: str) -> InputError:
    option = ", or name it in from_pyro's bayesian= or points=" if engine == "pyro" else ""
    return InputError(
        f"{name!r} is a {engine}.param, which has no prior and would forget; "
        f"sample it or fix it{option}"
    )
