"""The reference model and guide, for a module or a Pyro program and its previous posterior."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from bayes_cl.engines.svi import reference
from bayes_cl.engines.svi.sites import Prior, Start, centre
from bayes_cl.errors import InputError
from bayes_cl.models.base import Inputs, Model, NetworkModel
from bayes_cl.models.programs.pyro.validation import impossible_for_invalid
from bayes_cl.posteriors import Gaussian, Posterior, Sites
from bayes_cl.task import Head, Task

Message = dict[str, Any]


def pair_for(
    source: Model, previous: Posterior, start: Gaussian | None = None, task: int = 0
) -> ModulePair | ProgramPair:
    """The model and guide of a task. The guide begins at `start`, or else at `previous`."""
    if not callable(source):
        kind = source.describe()["kind"]
        raise InputError(
            "a Pyro model or guide needs a model from from_pyro or from_module, not "
            + ("one whose sites grow" if kind == "pyro" else f"a {kind} program")
        )
    if source.is_neural:
        raise InputError(
            "a program with guide=, bayesian= or points= has no plain Pyro model and guide, "
            "since the learner holds its weights"
        )
    if not isinstance(previous, Gaussian):
        raise InputError("a Pyro model needs a Gaussian posterior: particles have no density")
    begin = Start(start or previous, f"task{task}")
    if source.network:
        return ModulePair(source.network, previous, begin)
    return ProgramPair(source, previous, begin)


class ModulePair:
    """`reference.model` and `reference.guide`, with a site for each of a module's parameters."""

    def __init__(self, source: NetworkModel, previous: Gaussian, start: Start) -> None:
        self.source = source
        self.previous = previous
        self.start = start
        self._priors: dict[Head, Prior] = {}

    def model(
        self, x: Inputs, y: Tensor | None = None, head: Head = None, size: int | None = None
    ) -> Tensor:
        """`size` is the number of rows in the whole task, if these are a batch of it."""
        prior = self._prior(x, head)

        rows = x if isinstance(x, Tensor) else next(iter(x.values()))

        def likelihood(theta: Sites, rows: Tensor) -> dist.Distribution:
            return self.source.distribution(prior.unconstrain(theta), x, y, head)

        observed = None if y is None else self.source.likelihood.over(y).observed(y)
        return reference.model(prior, likelihood, rows, observed, size or len(rows))

    def guide(
        self, x: Inputs, y: Tensor | None = None, head: Head = None, size: int | None = None
    ) -> Sites:
        return reference.guide(self._prior(x, head), self.start)

    def batch_model(self, batch: Task, size: int) -> None:
        self.model(batch.inputs, batch.y, batch.head, size)

    def batch_guide(self, batch: Task, size: int) -> None:
        self.guide(batch.inputs, batch.y, batch.head, size)

    def _prior(self, x: Inputs, head: Head) -> Prior:
        if head not in self._priors:
            few = x[:2] if isinstance(x, Tensor) else {name: x[name][:2] for name in x}
            trace = _declared(cast(Any, self.source), few, None, head)
            sites = {name: site["fn"] for name, site in trace.items() if name != "y"}
            self.start.point |= {name: centre(fn) for name, fn in sites.items()}
            self.start.point |= self.source.weights(head)
            self._priors[head] = Prior(self.previous, sites)
        return self._priors[head]


class ProgramPair:
    """A program has plates and observations of its own, so only its latent sites are replaced."""

    def __init__(self, source: Any, previous: Gaussian, start: Start) -> None:
        self.source = source
        self.previous = previous
        self.start = start

    def model(self, *args: Any, **kwargs: Any) -> Any:
        with _AsModel(self.previous):
            return self.source.fn(*args, **kwargs)

    def guide(self, *args: Any, **kwargs: Any) -> Sites:
        return self._guide(self.source.fn, *args, **kwargs)

    def batch_model(self, batch: Task, size: int) -> None:
        with Weighted(size / len(batch)), _AsModel(self.previous):
            self.source.run(batch)

    def batch_guide(self, batch: Task, size: int) -> None:
        self._guide(self.source.run, batch)

    def _guide(self, program: Callable[..., Any], *args: Any, **kwargs: Any) -> Sites:
        with _AsGuide(self.previous, self.start) as guide:
            guide.add_new_sites(program, *args, **kwargs)
            program(*args, **kwargs)
        return guide.values


class Weighted(Messenger):
    """Raises the likelihood to a power."""

    def __init__(self, power: float) -> None:
        self.power = power

    def _pyro_sample(self, msg: Message) -> None:
        if msg["is_observed"]:
            msg["scale"] = msg["scale"] * self.power


class _AsModel(Messenger):
    """Gives each site that the previous posterior covers that posterior as its prior."""

    def __init__(self, previous: Gaussian) -> None:
        self.prior = Prior(previous, {})
        self.values: Sites = {}

    def _pyro_sample(self, msg: Message) -> None:
        if msg["is_observed"] or site_is_subsample(msg):
            return
        self.prior.sites[msg["name"]] = msg["fn"]
        if msg["name"] in self.prior.gaussian.loc:
            self.replace(msg, self.prior.conditional(msg["name"], given=self.values))

    def _pyro_post_sample(self, msg: Message) -> None:
        name = msg["name"]
        if name not in self.prior.sites:
            return
        if self.prior.is_correlated(name) and msg["cond_indep_stack"]:
            raise InputError(f"site {name!r} has a correlated prior, so draw its particles in turn")
        if msg["value"].numel() == msg["fn"].shape().numel():  # Predictive pads a guide's draws
            msg["value"] = msg["value"].reshape(msg["fn"].shape())
        self.values[name] = msg["value"]

    def replace(self, msg: Message, fn: dist.Distribution) -> None:
        msg["fn"] = fn
        if msg["name"] in self.prior.gaussian.loc:  # the posterior has absorbed any scale or mask
            msg.update(scale=1.0, mask=None)
        if self.prior.is_correlated(msg["name"]):
            msg["cond_indep_stack"] = ()


class _AsGuide(_AsModel):
    """Draws each latent site from `reference.mean_field`, and hides the others."""

    def __init__(self, previous: Gaussian, start: Start) -> None:
        super().__init__(previous)
        self.start = start

    def add_new_sites(self, program: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Without data an outcome looks like a latent site, so new sites then keep their priors."""
        sites = _declared(program, *args, **kwargs)
        if not any(map(_is_data, sites.values())):
            return
        for name, site in sites.items():
            if not site["is_observed"] and name not in self.start.point | self.start.gaussian.loc:
                loc = centre(site["fn"])  # the jitter tells a network's units apart
                self.start.point[name] = loc + 0.1 * torch.randn_like(loc)

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if name in self.start.gaussian.loc or name in self.start.point:
            self.prior.sites[name] = msg["fn"]
            normal = reference.mean_field(name, self.start)
            fn = self.prior.constrain(name, normal)
            if name not in self.prior.gaussian.loc and (
                msg["scale"] != 1 or msg["mask"] is not None
            ):
                fn = fn.mask(True)  # hides the analytic KL, which would miss the prior's weight
            self.replace(msg, fn)
            msg.update(scale=1.0, mask=None)
        elif not site_is_subsample(msg):
            msg["stop"] = True


class _Survey(Messenger):
    """Keeps each site's declared distribution. It needs no prior that can be sampled."""

    def __init__(self) -> None:
        self.sites: dict[str, Message] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        self.sites[msg["name"]] = msg
        if msg["value"] is None and not msg["fn"].support.is_discrete:
            msg["value"] = torch.distributions.biject_to(msg["fn"].support)(centre(msg["fn"]))


def _declared(program: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Message]:
    with poutine.block(), impossible_for_invalid(), _Survey() as survey:
        program(*args, **kwargs)
    return survey.sites


def _is_data(site: Message) -> bool:
    """Pyro also marks as observed its factors, and the masked Deltas of deterministic values."""
    derived = isinstance(getattr(site["fn"], "base_dist", None), dist.Delta)
    return site["is_observed"] and not derived and not site["infer"].get("is_auxiliary")
