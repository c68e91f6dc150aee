"""The Gaussian that VCL, Laplace, ADF and OWM share."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from scipy.sparse import diags_array
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.posteriors.layout import Layout, Sites, settled
from bayes_cl.posteriors.precision import Diagonal, Full, Kronecker, Precision, Sparse
from bayes_cl.posteriors.storable import Storable
from bayes_cl.randomness import normals


class Block(NamedTuple):
    """The precision of these sites, flattened and joined in this order."""

    sites: tuple[str, ...]
    precision: Precision


@dataclass(frozen=True, eq=False)
class Gaussian(Storable):
    """N(loc, Λ⁻¹), where Λ is block diagonal. `Gaussian()` covers no site yet.

    `state` holds the few numbers, if any, that a scheme carries beside the distribution.
    `new` names the sites that have met no data yet, and so have their declared priors.
    """

    loc: Sites = field(default_factory=dict)
    blocks: tuple[Block, ...] = ()
    state: Mapping[str, float] = field(default_factory=dict)
    new: frozenset[str] = field(default=frozenset(), kw_only=True, metadata={"stored": False})

    def __post_init__(self) -> None:
        if sorted(self.loc) != sorted(site for block in self.blocks for site in block.sites):
            raise InputError("each site of a Gaussian must be in exactly one block")
        object.__setattr__(self, "loc", settled(self.loc))

    def __repr__(self) -> str:
        return f"Gaussian({self.structure}, {self.layout.size} values in {list(self.loc)})"

    @classmethod
    def from_diagonal(cls, loc: Sites, precision: Sites) -> Gaussian:
        """Independent elements; `precision` broadcasts to the shapes of `loc`."""
        diagonals = {
            name: precision[name].detach().to(loc[name]).expand_as(loc[name]) for name in loc
        }
        return cls(loc, tuple(Block((name,), Diagonal(diagonals[name].flatten())) for name in loc))

    @classmethod
    def from_flat(cls, layout: Layout, loc: Tensor, precision: Precision) -> Gaussian:
        if isinstance(precision, Diagonal):
            return cls.from_diagonal(layout.unflatten(loc), layout.unflatten(precision.values))
        return cls(layout.unflatten(loc), (Block(tuple(layout), precision),))

    @cached_property
    def layout(self) -> Layout:
        return Layout({name: value.shape for name, value in self.loc.items()})

    @cached_property
    def structure(self) -> str:
        """The richest structure among the blocks."""
        precisions = [block.precision for block in self.blocks]
        if all(isinstance(precision, Diagonal) for precision in precisions):
            return "diagonal"
        if all(isinstance(precision, Diagonal | Kronecker) for precision in precisions):
            return "kronecker"
        return "sparse" if any(isinstance(one, Sparse) for one in precisions) else "full"

    @property
    def mean(self) -> Sites:
        return self.loc

    @property
    def variance(self) -> Sites:
        """Marginal variances, in the shapes of `loc`."""
        variances: Sites = {}
        for layout, loc, precision in self.parts():
            variances |= layout.unflatten(precision.variance().to(loc))
        return {name: variances[name] for name in self.loc}

    def parts(self) -> Iterator[tuple[Layout, Tensor, Precision]]:
        """Each block's layout, flat mean and precision."""
        for sites, precision in self.blocks:
            layout = self.layout.only(sites)
            yield layout, layout.flatten(self.loc), precision

    def sample(self, count: int) -> Sites:
        """{name: (count, *shape)}, drawn from torch's global generator."""
        draws: Sites = {}
        for layout, loc, precision in self.parts():
            noise = normals((count, layout.size), loc)
            draws |= layout.unflatten(loc + precision.colour(noise))
        return {name: draws[name] for name in self.loc}

    def log_prob(self, theta: Sites) -> Tensor:
        """{name: (S, *shape)} → (S,). Sites that this Gaussian does not cover are ignored."""
        total = torch.zeros(())
        for layout, loc, precision in self.parts():
            gap = layout.flatten(theta) - loc
            total = total - (gap * precision.matvec(gap)).sum(-1) / 2
        return total + self.log_normaliser

    @cached_property
    def log_normaliser(self) -> float:
        logdet = sum(float(block.precision.logdet()) for block in self.blocks)
        return (logdet - self.layout.size * math.log(2 * math.pi)) / 2

    def dense_precision(self, layout: Layout | None = None) -> Tensor:
        """Λ as a float64 matrix in the order of `layout`. Sites that it lacks get zeros."""
        layout = layout or self.layout
        if own := self._one_matrix(layout):
            return own.matrix.clone()
        device = next((value.device for value in self.loc.values()), None)
        matrix = torch.zeros(layout.size, layout.size, dtype=torch.float64, device=device)
        for sites, precision in self.blocks:
            positions = layout.positions(sites)
            matrix[positions[:, None], positions] = precision.dense().to(matrix)
        return matrix

    def full_precision(self, layout: Layout | None = None) -> Full:
        """`dense_precision`, with any factors that have been found of it."""
        return self._one_matrix(layout or self.layout) or Full(self.dense_precision(layout))

    def _one_matrix(self, layout: Layout) -> Full | None:
        if len(self.blocks) != 1 or self.blocks[0].sites != tuple(layout):
            return None
        precision = self.blocks[0].precision
        return precision if type(precision) is Full else None

    def covariance(self) -> Tensor:
        """Λ⁻¹ as a float64 matrix, in the order of `layout`."""
        root = self.full_precision().root
        return root @ root.T

    def precision_diagonal(self) -> Sites:
        diagonals: Sites = {}
        for layout, loc, precision in self.parts():
            diagonals |= layout.unflatten(precision.diagonal().to(loc))
        return diagonals

    def layer_precision(self, sites: Sequence[str]) -> Kronecker:
        """Of a layer's (weight,) or (weight, bias): Kronecker, or a prior alike in each row."""
        blocks = self.split(sites)[0].blocks
        if isinstance(blocks[0].precision, Kronecker):
            return blocks[0].precision
        values = torch.cat([block.precision.diagonal() for block in blocks])
        rows, bias = len(self.loc[sites[0]]), len(sites) == 2
        if self.structure != "full" and (values == values[0]).all():
            outputs, inputs = (values.new_zeros(one, one) for one in (rows, len(values) // rows))
            return Kronecker(outputs, inputs, float(values[0]), bias)
        diagonal = self.precision_diagonal()
        matrix = torch.cat([diagonal[site].reshape(rows, -1) for site in sites], 1)
        if sites[0] not in self.new or (matrix != matrix[0]).any():
            raise InputError(f"the prior of {sites[0]} is neither Kronecker-factored nor isotropic")
        return Kronecker(torch.eye(rows).to(matrix), matrix[0].diag(), bias=bias)

    def split(self, sites: Collection[str]) -> tuple[Gaussian, Gaussian]:
        """The blocks that touch `sites`, and the independent rest."""
        wanted = set(sites)
        if type(self) is Gaussian and wanted >= self.loc.keys():  # it keeps what it has cached
            return self, self._regrouped(loc={}, blocks=(), new=frozenset())
        touched = tuple(block for block in self.blocks if not wanted.isdisjoint(block.sites))
        others = tuple(block for block in self.blocks if wanted.isdisjoint(block.sites))
        names = {site for block in touched for site in block.sites}
        own = {name: value for name, value in self.loc.items() if name in names}
        rest = {name: value for name, value in self.loc.items() if name not in names}
        return (
            self._regrouped(loc=own, blocks=touched, new=self.new & names),
            self._regrouped(loc=rest, blocks=others, new=self.new - names),
        )

    def __or__(self, other: Gaussian) -> Gaussian:
        """The product of two Gaussians over different sites. A user's subclass is kept."""
        if type(self) is Gaussian and not (self.loc or self.state):
            return other
        if shared := self.loc.keys() & other.loc.keys():
            raise InputError(f"each site must be in exactly one block, but {min(shared)} is in two")
        return (self if type(other) is Gaussian else other)._regrouped(
            loc=self.loc | other.loc,
            blocks=self.blocks + other.blocks,
            state={**self.state, **other.state},
            new=self.new | other.new,
        )

    def _regrouped(self, **changes: Any) -> Gaussian:
        """`replace` for blocks that were checked before: with many heads, checks would dominate."""
        if type(self) is not Gaussian:
            return replace(self, **changes)
        result = object.__new__(Gaussian)
        vars(result).update({"state": self.state, **changes})
        return result

    def forget(self, factor: float, origin: Gaussian) -> Gaussian:
        """q^γ · origin^(1−γ), where `origin` is diagonal. Sites that it lacks only widen."""
        if factor == 1:
            return self
        zeros = {name: torch.zeros_like(value) for name, value in self.loc.items()}
        origin_loc = zeros | origin.loc
        origin_precision = zeros | origin.precision_diagonal()
        result = Gaussian()
        for layout, loc, precision in self.parts():
            added = (1 - factor) * layout.flatten(origin_precision)
            precision = precision.scaled(factor)
            if isinstance(precision, Diagonal):
                precision = Diagonal(precision.values + added)
            elif isinstance(precision, Kronecker):
                precision = replace(precision, damping=precision.damping + float(added[0]))
            elif isinstance(precision, Sparse):
                precision = Sparse.of(precision.matrix + diags_array(added.numpy(force=True)))
            else:
                precision = Full(precision.dense() + torch.diag(added))
            loc = loc + precision.solve(added * (layout.flatten(origin_loc) - loc))
            result |= Gaussian.from_flat(layout, loc, precision)
        return replace(
            self, loc={name: result.loc[name] for name in self.loc}, blocks=result.blocks
        )
