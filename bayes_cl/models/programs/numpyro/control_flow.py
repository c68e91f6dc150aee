"""Setting the latent sites inside `scan` and `cond`, which handlers see only afterwards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions.transforms import biject_to

from bayes_cl.errors import InputError
from bayes_cl.models.programs.run import Run

Message = dict[str, Any]


def setter(run: Run, flow: Message, names: set[str]) -> Callable[[Message], Array | None]:
    """The value of a site at one step, or None to have it drawn. `names` gets its name."""
    backwards = flow["fn"] is scan_wrapper and flow["args"][4]

    def value(site: Message) -> Array | None:
        if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
            return None
        name, fn = site["name"], site["fn"]
        names.add(name)
        support = run.support(fn)
        shape = fn.shape(site["kwargs"].get("sample_shape", ()))
        if support.is_discrete and run.sketching:  # a filter may yet sum it out
            return jnp.zeros(shape, int)
        if support.is_discrete:
            raise InputError(
                f"latent site {name!r} is discrete, and inside scan or cond only a filter can sum "
                "it out; sum it out in the program, with a factor"
            )
        transform = biject_to(support)
        if run.sketching:
            return transform(jnp.zeros(transform.inverse_shape(shape)))
        if (steps := run.constrained.get(name, run.point.get(name))) is None:
            return None
        steps = steps[::-1] if backwards else steps  # it counts its steps, but stacks by place
        own = steps[site["infer"].get("_scan_current_index", ...)]
        return own if name in run.constrained else transform(own)

    return value
