"""Pyro and NumPyro under one set of names, so that a test writes its program once."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpyro
import pyro
import pytest
import torch

import bayes_cl as bcl


def _numpyro_predictive(program, draws, data):
    with jax.enable_x64():
        arrays = {name: values.numpy() for name, values in draws.items()}
        return numpyro.infer.Predictive(program, arrays)(jax.random.key(0), **data)


def _pyro_predictive(program, draws, data):
    tensors = {
        name: torch.as_tensor(values) if hasattr(values, "ndim") else values
        for name, values in data.items()
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return pyro.infer.Predictive(program, draws)(**tensors)


def _names(library, xp, **others):
    shared = {
        name: getattr(library, name) for name in ("sample", "plate", "factor", "deterministic")
    }
    return SimpleNamespace(dist=library.distributions, xp=xp, **shared, **others)


PYRO = _names(pyro, torch, model=bcl.from_pyro, mask=pyro.poutine.mask, predictive=_pyro_predictive)
NUMPYRO = _names(
    numpyro, jnp, model=bcl.from_numpyro, mask=numpyro.handlers.mask, predictive=_numpyro_predictive
)
both_engines = pytest.mark.parametrize("ppl", [PYRO, NUMPYRO], ids=["pyro", "numpyro"])


def fitted(model, *batches, scheme=None, **options):
    learner = bcl.Learner(model, scheme or bcl.Laplace(), **options)
    for batch in batches:
        learner.update(batch)
    return learner
