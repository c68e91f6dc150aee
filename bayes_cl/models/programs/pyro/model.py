"""`from_pyro`: a plain program, or one with a guide and modules."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from bayes_cl.errors import InputError
from bayes_cl.models.programs.neural.parameters import Parameters, Patterns
from bayes_cl.models.programs.neural.program import NeuralProgram
from bayes_cl.models.programs.pyro.program import PyroProgram as PyroProgram


def from_pyro(
    fn: Callable[..., Any],
    device: str | torch.device = "cpu",
    *,
    rows: Collection[str] = (),
    constants: Collection[str] = (),
    labels: Collection[str] = (),
    guide: Callable[..., Any] | None = None,
    bayesian: Patterns = (),
    points: Patterns = (),
    prior_scale: float = 1.0,
    layer_dtype: torch.dtype | None = None,
) -> PyroProgram:
    """A model from a Pyro function or `PyroModule` with any signature.

    Its observed sites and factors are the likelihood. If it has an argument `head`, that receives
    the task's head, for which it may declare new sites. The work is done in the wider of the data's
    dtype and the priors', where the program allows. Latent sites in the rows' plate are local: they
    are inferred with their task and then dropped.

    Parameters are named as in "decoder.0.weight", for `pyro.module("decoder", net)`. They are
    chosen by a name, a prefix or a glob, or a list of these. Your modules are never changed.

    Args:
        device: where the data go. The program must make its own tensors there.
        rows: the arguments that have one entry for each row, where their lengths do not tell.
        constants: or else, arrays that are not rows.
        labels: the arguments whose whole numbers are codes, such as 27001, and not indices.
        guide: an amortised guide for the local sites, with the model's arguments. Its parameters
            are point estimates, of which each head has its own.
        bayesian: the model's parameters that become sites, with the prior N(0, prior_scale²).
        points: those that are each head's own point estimates, even if `bayesian` matches them.
            A new head's start at your modules' values.
        prior_scale: the prior sd of the Bayesian parameters.
        layer_dtype: a narrower dtype for the products in dense and convolutional layers, such as
            `torch.bfloat16` where the processor has it. Everything else keeps its precision.
    """
    parameters = Parameters.of(bayesian, points, prior_scale)
    if prior_scale != 1 and not bayesian:
        raise InputError("prior_scale is the prior sd of the parameters in bayesian=; name some")
    if guide is not None or bayesian or points:
        return NeuralProgram(fn, device, rows, constants, labels, guide, parameters, layer_dtype)
    if layer_dtype:
        raise InputError("layer_dtype is for the layers of guide=, bayesian= or points=")
    return PyroProgram(fn, device, rows, constants, labels)
