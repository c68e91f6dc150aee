"""The terms of a program's log-likelihood on all its rows, with discrete latents summed out.

    log p(rows | θ) = Σᵢ log Σ_z p(zᵢ = z, the terms of item i | θ) + the other terms

There is one run for each value z, which every item takes at once. If the discrete latents do not
fall into independent items, then all of them together are one item. Those with an entry for each
of an item's terms, as for each annotator, are summed out entry by entry within that sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Shape
from bayes_cl.models.programs.run import Array, Arrays, Run, Site


def likelihood_terms(runs: Sequence[Run]) -> Array:
    """A vector whose sum is the log-likelihood."""
    first = runs[0]
    parts = [
        terms.reshape(-1) for terms in _counted(first).values() if not _is_summed(first, terms)
    ]
    if first.discrete:
        parts.append(first.dist.logsumexp(item_terms(runs), 0))
    return first.xp.concatenate([first.zeros((0,)), *parts])


def item_terms(runs: Sequence[Run]) -> Array:
    """(values, items): the density of each item's terms and latents, its entries' summed out."""
    first = runs[0]
    whole = first.call.whole

    def total(group: list[list[Array]]) -> Array:
        parts = group[0]
        if not whole.items:
            return sum((part.sum() for part in parts), first.zeros((1,)))
        if whole.entries:
            each = [sum(part for part in own if part.shape == whole.entries) for own in group]
            parts = [part for part in parts if part.shape != whole.entries]
            parts.append(first.dist.logsumexp(first.xp.stack(each), 0))
        by_item = (first.rows_first(part, part.shape.index(whole.items)) for part in parts)
        return sum(part.reshape(whole.items, -1).sum(1) for part in by_item)

    each = [_summed_terms(run, first) for run in runs]
    return first.xp.stack(
        [total(each[at : at + whole.inner]) for at in range(0, len(each), whole.inner)]
    )


def entry_terms(run: Run, site: Site) -> Array:
    """`log_prob`; but for a multivariate normal, that of each entry given the earlier ones."""
    if not is_joint_normal(run, site):
        return run.log_prob(site)
    root, normals = whitened(run, site)
    return -(normals**2 + math.log(2 * math.pi)) / 2 - run.xp.log(run.xp.diagonal(root, 0, -2, -1))


def is_joint_normal(run: Run, site: Site) -> bool:
    return isinstance(site.fn, run.dist.JointNormal) and site.is_plain


def whitened(run: Run, site: Site) -> tuple[Array, Array]:
    """L (…, N, N) and z (…, N) of a multivariate normal, such that its value is loc + L·z."""
    gaps = site.value - site.fn.loc + run.zeros(site.value_shape)
    root = run.xp.broadcast_to(run.cast(site.fn.scale_tril, gaps), (*gaps.shape, gaps.shape[-1]))
    return root, run.dist.solve_lower(root, gaps[..., None])[..., 0]


def _counted(run: Run) -> Arrays:
    """The terms of each observed site, with zeros for the outcomes that are yet to come."""
    known = dict(run.call.whole.known)
    return {
        name: _corner(run, entry_terms(run, site), known[name])
        if name in known
        else run.log_prob(site)
        for name, site in run.observed.items()
        if name not in run.call.whole.unknown
    }


def _corner(run: Run, terms: Array, shape: Shape) -> Array:
    for axis, size in enumerate(shape):
        inside = (run.zeros((terms.shape[axis],)) + 1).cumsum(0) <= size
        terms = run.xp.where(inside[(..., *[None] * (terms.ndim - axis - 1))], terms, 0.0)
    return terms


def _is_summed(run: Run, terms: Array) -> bool:
    items = run.call.whole.items
    return bool(run.discrete) and (not items or items in terms.shape)


def _summed_terms(run: Run, first: Run) -> list[Array]:
    for name, site in run.discrete.items():
        if not (isinstance(site.scale, int | float) and site.scale == 1):
            raise InputError(f"latent site {name!r} is discrete and scaled; leave out the scale")
    parts = [*map(run.log_prob, run.discrete.values())]
    parts += [terms for terms in _counted(run).values() if _is_summed(run, terms)]
    for name in run.call.whole.mixed:  # the prior has counted the first run's
        parts.append(run.log_prob(run.latent[name]) - first.log_prob(first.latent[name]))
    return parts
