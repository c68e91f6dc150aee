"""The update of a hierarchy with many groups, by `engines.hierarchy`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from bayes_cl.engines.hierarchy import precision_of, read, remembered_in, search
from bayes_cl.engines.hierarchy.effects import NotSparse, Reading
from bayes_cl.engines.hierarchy.memory import remember
from bayes_cl.engines.hierarchy.quadrature import Conditionals, Quadrature
from bayes_cl.engines.hierarchy.skews import with_skews
from bayes_cl.errors import Doubt, InputError
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.posteriors.hierarchy import Hierarchical, Remembered
from bayes_cl.schemes.base import NOT_CONVERGED, Info, Traits
from bayes_cl.schemes.laplace.sparse_check import as_check
from bayes_cl.task import Task


@dataclass(frozen=True, kw_only=True)
class SparseLaplace:
    """What `Auto` takes for a large program: all the rows again, with `quadrature`'s correction."""

    forgetting: float = 1.0

    @property
    def traits(self) -> Traits:
        return Traits(forgetting=self.forgetting, keeps_rows=True, resumes=True)

    def update(
        self,
        model: Model,
        prior: Posterior,
        tasks: Sequence[Task],
        seed: int,
        last: Posterior | None = None,
    ) -> tuple[Gaussian, Info]:
        assert isinstance(prior, Gaussian)
        try:
            return update(read(model, tasks), prior, last=last or Gaussian())
        except NotSparse as reason:
            raise InputError(
                f"the model has {model.layout(tasks).size:,} values, and a refit's posterior can "
                f"be had for at most {SMALL:,}, unless they are the effects of groups; but "
                f"{reason}. Name a scheme that approximates it, such as VCL()"
            ) from None


def update(
    reading: Reading,
    prior: Gaussian,
    integrate: Sequence[str] | None = None,
    forgetting: float = 1.0,
    last: Posterior | None = None,
) -> tuple[Gaussian, Info]:
    """The declared priors, times what `prior` remembers, times the rows.

    Args:
        last: the last posterior, if the rows are all there have been. Nothing is then remembered.
    """
    previous = prior.split(prior.new)[1] if last is None else last
    before = precision_of(previous)
    remembered = [own.faded(forgetting) for own in remembered_in(prior)]
    mode, runs, memories, sites = found = search(reading, remembered, previous, integrate)
    doubts = []
    if cause := "" if integrate else found.unsuited(reading):
        if last is not None:
            raise NotSparse(cause)
        text = f"{cause}, so Laplace's integral may be far off, and no check shows how far"
        doubts.append(
            Doubt(f"{text}. Compare it with bcl.NUTS() on some of the groups", "unsuited")
        )

    zeros = np.zeros(reading.size)
    others = mode.look.marginal.others
    missing, own = zeros[others], Conditionals(0.0, zeros, zeros + 1)
    if not mode.look.is_gaussian:
        quadrature = Quadrature(runs, memories)
        if last is None:
            own = quadrature.at(mode.look.moved(missing))
            missing = (1 + quadrature.unseen) * quadrature.slope(mode.look, own)
        else:
            mode, own, missing = quadrature.corrected(mode)
    look = mode.look
    evidence = look.value + (mode.change @ look.gradient - np.linalg.slogdet(mode.curvature)[1]) / 2
    evidence += reading.size * math.log(2 * math.pi) / 2 + (0 if last is None else own.log_ratio)
    debts = forgetting * reading.embedded(before.debts if before and remembered else {}, zeros)
    check = as_check(reading, mode, missing, debts, own.means * (last is None), own.sds)

    if not mode.converged:
        text = f"the search for a mode has not converged, with {', '.join(sites)} integrated out"
        doubts.append(Doubt(f"{text}; there may be none", NOT_CONVERGED))
    memory: tuple[Remembered, ...] = ()
    if last is None:
        debts[others] += missing
        memory, linked = remember(reading, look, runs, memories)
        if not linked:
            site = next(iter(reading.spreads))
            text = (
                f"the scale of {site!r} differs between its groups, so Laplace() forgets how these "
                "rows depend on it; centre the site, or use bcl.Learner(model)"
            )
            doubts.append(Doubt(text, "scale forgotten", site))

    mode, skews = with_skews(mode) if mode.converged else (mode, {})
    precision = Hierarchical.of(
        look.precision(mode.curvature),
        remembered=memory,
        evidence=float(evidence),
        volume=tuple(mode.volume),
        debts=reading.by_site(debts) if debts.any() else {},
        skews={entry: torch.from_numpy(own) for entry, own in skews.items()},
    )
    mean = look.moved(mode.change) + (0 if last is None else look.skew)
    posterior = Gaussian.from_flat(reading.layout, torch.tensor(mean).to(reading.like), precision)
    # Another scheme's Gaussian is normalised, but the evidence of its rows is not known here.
    total = before.evidence if before and (last is not None or before.remembered) else 0
    known = forgetting == 1 and bool(before or not (last and last.layout))
    return posterior, Info(
        f"Gaussian at the mode, with {', '.join(sites)} integrated out, with a sparse Hessian",
        evidence=float(evidence - total) if known else None,
        evidence_kind="Laplace" if known else None,
        details={
            "covariance": "sparse",
            "forgetting": forgetting,
            "integrated": sites,
            "skewed": list(dict.fromkeys(reading.named(entry)[0] for entry in skews)),
        },
        warnings=tuple(doubts),
        check=check,
    )
