"""Recognising the model that a checkpoint belongs to, without storing its code."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded
from bayes_cl.task import Task


@torch.no_grad()
def take(model: Model, templates: Sequence[Task]) -> dict[str, Any]:
    """The sites' shapes, and the log densities of made-up rows at made-up values."""
    shapes: dict[str, list[int]] = {}
    densities = []
    for template in templates:
        layout = model.layout([template])
        shapes |= {name: list(shape) for name, shape in layout.items()}
        with seeded(0):
            shapes |= {name: [*one.shape] for name, one in model.initial_points(template).items()}
            like = next(iter(model.initial(Gaussian(), [template]).values()))
        theta = layout.unflatten(
            (0.3 * torch.arange(1, layout.size + 1, dtype=torch.float64).square().sin()).to(like)[
                None
            ]
        )
        densities.append(
            [
                float(model.log_prior(theta, [template], layout)),
                *model.probe(theta, template)[0].tolist(),
            ]
        )
    return {"kind": model.describe()["kind"], "shapes": shapes, "log_densities": densities}


def difference(saved: dict[str, Any], model: Model, templates: Sequence[Task]) -> str | None:
    """In words, how the model differs from the saved fingerprint, if it does."""
    if saved["kind"] != model.describe()["kind"]:
        return f"that was a {saved['kind']} model, and this is a {model.describe()['kind']} one"
    try:
        found = take(model, templates)
    except (InputError, RuntimeError, IndexError, TypeError) as error:
        return f"this one does not take the same data ({error})"
    for site in saved["shapes"] | found["shapes"]:
        was, now = (fingerprint["shapes"].get(site, "absent") for fingerprint in (saved, found))
        if was != now:
            return f"site {site!r} was {was}, and is {now}"
    for before, now in zip(saved["log_densities"], found["log_densities"], strict=True):
        for index, pair in enumerate(zip(before, now, strict=True)):
            if not (math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-4) or all(map(math.isnan, pair))):
                return (
                    "the likelihood, or a frozen weight, differs" if index else "the prior differs"
                )
    return None
