"""Sites that gain entries, as when groups or classes arrive. The new entries have their prior.

A program's prior of them may hang on other sites, so `Growth` gives them to the scheme as a new
site. A layer needs its weight whole, so `with_new_rows` joins them to the belief beforehand.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.posteriors.gaussian import Block, Gaussian
from bayes_cl.posteriors.layout import Layout, Sites
from bayes_cl.posteriors.particles import Particles
from bayes_cl.posteriors.precision import Diagonal, Full, Kronecker


class Growth:
    """A grown site as two: its old entries under its own name, and its new ones, flattened.

    The new entries are then a site that appears later, as a head's are, so no scheme knows of it.

    Attributes:
        added: for each site that grows, the name of its new entries.
    """

    def __init__(self, before: Layout, after: Layout) -> None:
        self.before = before
        self.after = after
        grown = [name for name in after if before.get(name, after[name]) != after[name]]
        self.added = {name: f"{name} (new entries)" for name in grown}
        self._orders = {name: _old_entries_first(name, before[name], after[name]) for name in grown}

    def __bool__(self) -> bool:
        return bool(self.added)

    def parts(self, name: str) -> tuple[str, ...]:
        return (name, self.added[name]) if name in self.added else (name,)

    def split_layout(self, whole: Layout) -> Layout:
        shapes = {}
        for name, shape in whole.items():
            shapes[name] = self.before[name] if name in self.added else shape
            if name in self.added:
                shapes[self.added[name]] = (math.prod(shape) - math.prod(self.before[name]),)
        return Layout(shapes)

    def split(self, whole: Sites) -> Sites:
        """{site: (…, *shape)} → the same, with each grown site in its two parts."""
        parts: Sites = {}
        for name, value in whole.items():
            if name in self.added:
                layout = self.after.only([name])
                flat = layout.flatten(whole)[..., self._orders[name]]
                parts |= self.split_layout(layout).unflatten(flat)
            else:
                parts[name] = value
        return parts

    def join(self, parts: Sites) -> Sites:
        """The inverse of `split`. A site that lacks either part is left out."""
        whole = {name: value for name, value in parts.items() if name not in self.added.values()}
        for name, added in self.added.items():
            if name in parts and added in parts:
                layout = self.after.only([name])
                flat = self.split_layout(layout).flatten(parts)
                whole |= layout.unflatten(flat[..., self._orders[name].argsort()])
            else:
                whole.pop(name, None)
        return whole

    def order(self, split: Layout) -> tuple[Layout, Tensor]:
        """The joined layout, and where each of its entries lies in a flat vector of `split`."""
        places = self.join(split.unflatten(torch.arange(split.size)))
        whole = Layout({name: value.shape for name, value in places.items()})
        return whole, whole.flatten(places)

    def split_block(self, block: Block, split: Layout) -> Block:
        """A precision over whole sites as one over their parts, in the order of `split`."""
        parts = {part for name in block.sites for part in self.parts(name)}
        if len(parts) == len(block.sites):
            return block
        layout = split.only(name for name in split if name in parts)
        joined = self.join(layout.unflatten(torch.arange(layout.size)))
        places = torch.cat([joined[name].flatten() for name in block.sites]).argsort()
        if isinstance(block.precision, Diagonal):
            return Block(tuple(layout), Diagonal(block.precision.values[places]))
        return Block(tuple(layout), Full(block.precision.dense()[places][:, places]))

    def join_belief(self, belief: Gaussian | Particles) -> Gaussian | Particles:
        """A posterior over the parts as one over whole sites, unless it is that already."""
        if belief.layout.keys().isdisjoint(self.added.values()):
            return belief
        if isinstance(belief, Particles):
            return replace(belief, values=self.join(belief.values))
        grown, rest = belief.split([part for name in self.added for part in self.parts(name)])
        whole, order = self.order(grown.layout)
        loc = self.join(grown.loc)
        if grown.structure == "diagonal":
            values = self.join(grown.precision_diagonal())
            blocks = tuple(Block((name,), Diagonal(values[name].flatten())) for name in whole)
        else:
            blocks = (Block(tuple(whole), Full(grown.dense_precision()[order][:, order])),)
        return replace(belief, loc=rest.loc | loc, blocks=rest.blocks + blocks)


def with_new_rows(belief: Any, declared: Gaussian) -> Any:
    """A Gaussian or particles, with sites lengthened along their first axes to match `declared`.

    `declared` is the diagonal prior of one layer. A lone particle is a point, and takes its mean.
    """
    old = {name: belief.layout[name][0] for name in declared.loc}
    if isinstance(belief, Particles):
        count = len(belief)
        draws = declared.sample(count) if count > 1 else Particles.point(declared.loc).values
        grown = {
            name: torch.cat([belief.values[name], draws[name][:, rows:]], 1)
            for name, rows in old.items()
        }
        return replace(belief, values=belief.values | grown)
    loc = belief.loc | {
        name: torch.cat([belief.loc[name], declared.loc[name][rows:]]) for name, rows in old.items()
    }
    precisions = declared.precision_diagonal()
    added = {name: precisions[name][rows:].flatten() for name, rows in old.items()}
    blocks = tuple(_with_new_rows(block, belief.layout, added) for block in belief.blocks)
    return replace(belief, loc=loc, blocks=blocks)


def _with_new_rows(block: Block, before: Layout, added: Sites) -> Block:
    """`added` holds the prior precision of each site's new entries."""
    sites, precision = block
    if added.keys().isdisjoint(sites):
        return block
    if isinstance(precision, Kronecker):
        # The damping is the prior, and new rows need no more. Where it has been merged into the
        # factors, they get the multiple of the inputs' factor that is nearest to the prior.
        lacking = max(0.0, float(added[sites[0]][0]) - precision.damping)
        rows = len(added[sites[0]]) // math.prod(before[sites[0]][1:])
        corner = torch.eye(rows).to(precision.outputs)
        corner *= lacking and lacking / float(precision.inputs.diagonal().mean())
        return Block(sites, replace(precision, outputs=torch.block_diag(precision.outputs, corner)))
    like = precision.diagonal()
    old = like.split(before.only(sites).sizes)
    new = [added.get(site, like[:0]).to(like) for site in sites]
    pairs = list(zip(old, new, strict=True))
    diagonal = torch.cat([part for pair in pairs for part in pair])
    if isinstance(precision, Diagonal):
        return Block(sites, Diagonal(diagonal))
    is_old = torch.cat([torch.arange(len(one) + len(two)) < len(one) for one, two in pairs])
    places = is_old.nonzero()[:, 0]
    matrix = torch.diag(diagonal)
    matrix[places[:, None], places] = precision.dense()
    return Block(sites, Full(matrix))


def _old_entries_first(name: str, before: tuple[int, ...], after: tuple[int, ...]) -> Tensor:
    """The flat indices of a grown site: those of its old corner, and then the others."""
    if len(before) != len(after) or any(old > new for old, new in zip(before, after, strict=True)):
        raise InputError(
            f"site {name!r} had shape {before}, and would now have {after}; a site may grow, "
            "but not shrink, so keep its plate at least as large as it has been"
        )
    new = torch.ones(after, dtype=torch.int8)
    new[tuple(map(slice, before))] = 0
    return new.flatten().argsort(stable=True)
