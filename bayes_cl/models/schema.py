"""What the data mean to a model: plain values, found once, and kept in a learner's state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from bayes_cl.task import Task

Shape = tuple[int, ...]


@dataclass(frozen=True)
class RowSite:
    """A site with a value for each row, which can therefore be predicted.

    Attributes:
        name: as the engine has it.
        support: in words; None for a deterministic site.
        sources: the rows of data that an observed value is made from.
        column: the one of them that it equals, or None if it is a transform.
        discrete: whether it is known to observe counts or labels.
    """

    name: str
    support: str | None = None
    sources: tuple[str, ...] = ()
    column: str | None = None
    discrete: bool = False

    @property
    def observed(self) -> bool:
        return self.support is not None


@dataclass(frozen=True, eq=False)
class Schema:
    """One head's data, and how the model's sites read them and each other.

    The defaults are a network's, which observes y, and whose weights have independent priors.

    Attributes:
        template: two made-up rows with the data's names, roles, shapes, dtypes and constants.
        row_sites: by the names that the user gave them, in the program's order.
        latent: the unconstrained shape of each continuous site that the rows share.
        local: for each continuous latent site in the rows' plate, that of one row's entries.
        discrete: for each discrete latent site, the shape of one row's entries and their choices.
        observed: the shape of each observed site's terms on the trial rows, factors included.
        derived: the same for the values of each deterministic site.
        row_axes: for each of those that has an entry for each row, the axis along which they lie.
        plates: for each site, the names of those of its axes that lie along plates.
        parents: for each site with a hierarchical prior, the sites on which that depends.
        penalties: observed sites and factors that read no row, and so belong to the prior, each
            with the last latent site that it reads.
        improper: the latent sites whose priors cannot be sampled.
        shared: the deterministic sites that do not depend on the rows.
        windowed: the observed sites that may fit any value: both ends of their support are latent.
        imputed: the sites with an `obs_mask`.
    """

    template: Task | None = None
    row_sites: dict[str, RowSite] = field(
        default_factory=lambda: {"y": RowSite("y", "the likelihood's", ("y",), "y")}
    )
    latent: dict[str, Shape] = field(default_factory=dict)
    local: dict[str, Shape] = field(default_factory=dict)
    discrete: dict[str, tuple[Shape, int]] = field(default_factory=dict)
    observed: dict[str, Shape] = field(default_factory=dict)
    derived: dict[str, Shape] = field(default_factory=dict)
    row_axes: dict[str, int] = field(default_factory=dict)
    plates: dict[str, dict[int, str]] = field(default_factory=dict)
    parents: dict[str, list[str]] = field(default_factory=dict)
    penalties: dict[str, str | None] = field(default_factory=dict)
    improper: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    windowed: tuple[str, ...] = ()
    imputed: tuple[str, ...] = ()

    @property
    def dependence(self) -> str:
        """Why the rows must all be kept in order, and fitted together; or "" if they need not."""
        return "" if self.template is None else self.template.roles.dependence

    @property
    def local_size(self) -> int:
        """How many continuous latent values each row has."""
        return sum(map(math.prod, self.local.values()))

    @classmethod
    def join(cls, schemas: Sequence[Schema]) -> Schema:
        """The sites of several heads together, with the last one's template."""
        if len(schemas) <= 1:
            return schemas[0] if schemas else cls()
        joined: dict[str, Any] = {}
        for name in (one.name for one in fields(cls) if one.name != "template"):
            parts = [getattr(schema, name) for schema in schemas]
            if isinstance(parts[0], dict):
                joined[name] = {site: fact for part in parts for site, fact in part.items()}
            else:
                joined[name] = tuple(dict.fromkeys(site for part in parts for site in part))
        return replace(schemas[-1], **joined)
