"""What a program is like, and the programs and data that neither engine takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.posteriors import Gaussian, Layout, Sites
from bayes_cl.task import Task

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Structure:
    """What a program is like for one head and one shape of data."""

    template: Task
    dtype: torch.dtype
    layout: Layout
    gaussian: Gaussian  # the sites whose prior is an independent Gaussian in unconstrained space
    parents: dict[str, list[str]]


def trial_rows(template: Task) -> tuple[Task, Task]:
    """11 and 13 rows with only the first in common. What changes between them belongs to the rows."""
    return template[torch.arange(11) % 2], template[(torch.arange(13) > 0).long()]


def check_shapes(latent: Sequence[Shapes], terms: Sequence[Shapes]) -> None:
    """Given the shapes of the latent sites, and of the observed sites' log densities, on both `trial_rows`."""
    for name, shape in latent[1].items():
        if latent[0].get(name) != shape:
            raise InputError(
                f"latent site {name!r} has a value for each row (per-datum), which cannot be carried on"
            )
    if not latent[0] or not terms[0]:
        raise InputError("the program needs a latent site, and a site that is given obs=y")
    for name, shape in terms[0].items():
        if shape[:1] != (11,) or terms[1].get(name) != (13, *shape[1:]):
            raise InputError(
                f"site {name!r} must give one term for each row, but 11 rows give shape {tuple(shape)}; "
                "check that y has the shape of its distribution"
            )


def check_rows_apart(few: Tensor, more: Tensor) -> None:
    """Given the log-likelihoods of both `trial_rows` at one point."""
    if not torch.isclose(few[0], more[0], rtol=3e-5, atol=1e-5, equal_nan=True):
        raise InputError(
            "the likelihood of a row depends on the other rows, so it would differ between tasks; "
            "compute such things as x.mean() outside the program"
        )


def check_same_prior(found: Sites, expected: Sites) -> None:
    """Given each site's log prior at one point, on two sets of rows."""
    for name, density in found.items():
        if name not in expected or not torch.allclose(
            density, expected[name], atol=1e-6, equal_nan=True
        ):
            raise InputError(
                f"the prior of site {name!r} depends on the data, so it would differ between tasks"
            )


def check_support(name: str, valid: Tensor, support: object, task: Task) -> None:
    if not valid.all():
        row = int((~valid.reshape(len(task), -1)).nonzero()[0, 0]) if valid.dim() else 0
        raise InputError(
            f"y in row {row} ({task.y[row].tolist()}) is out of range for site {name!r}: {support}"
        )


def discrete_site(name: str) -> InputError:
    return InputError(
        f"latent site {name!r} is discrete; sum it out, for example with MixtureSameFamily"
    )


def subsampled_plate(name: str) -> InputError:
    return InputError(f"plate {name!r} subsamples; remove that, and give the scheme a batch_size")


def bare_parameter(name: str, engine: str) -> InputError:
    return InputError(
        f"{name!r} is a {engine}.param, which has no prior and would forget; sample it or fix it"
    )


def improper_prior(name: str) -> InputError:
    return InputError(f"the prior of site {name!r} cannot be sampled; give it a proper one")
