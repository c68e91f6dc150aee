"""Whatever a user gives as the model, turned into one."""

from __future__ import annotations

import copy
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

from pyro.nn import PyroModule
from torch import nn

from bayes_cl.continual.checkpoints.fingerprint import MISFITS
from bayes_cl.continual.prior_scale import choose_scale, with_scale
from bayes_cl.data import Stream
from bayes_cl.errors import InputError
from bayes_cl.experiments.inputs import own_code
from bayes_cl.experiments.inputs.networks import Network, as_model
from bayes_cl.models import Model
from bayes_cl.models.programs.call import unhandled
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.pyro.model import from_pyro
from bayes_cl.models.tasks import prepare_like
from bayes_cl.randomness import derive_seed, seeded

_FACTORY_ARGUMENTS = {"inputs", "outputs", "stream", "device"}


def build_model(source: Any, stream: Stream, seed: int = 0, device: str = "cpu") -> Model:
    """A model for the stream.

    Args:
        source: None or a `Network`; a model; an `nn.Module`; a Pyro or NumPyro program;
            a factory of a module or a model, which is called under the seed with
            whichever of `inputs`, `outputs`, `stream` and `device` it names; or `file.py:name` for
            any of these.
    """
    model = _built(source, stream, seed, device)
    if not (model.network and model.network.prior.is_open):
        return model
    # The prior is chosen now, so that what is stored names it.
    try:
        with seeded(0):
            first = prepare_like(model, stream[0].data, None)
    except MISFITS:  # the caller says why
        return model
    return with_scale(model, choose_scale(model, [first], seed))


def _built(source: Any, stream: Stream, seed: int, device: str) -> Model:
    name = _name(source)
    source = as_program(source, device) or (
        own_code.load(source) if isinstance(source, str) else source
    )
    source = Network() if source is None else source
    if callable(source) and not isinstance(source, Model | nn.Module):
        parameters = inspect.signature(source).parameters
        outputs = max(task.outputs for task in stream)
        offered = {
            "inputs": math.prod(stream.input_shape),
            "outputs": outputs,
            "stream": stream,
            "device": device,
        }
        try:
            with seeded(derive_seed(seed, "model")):
                source = source(**{key: offered[key] for key in parameters if key in offered})
        except Exception as error:
            raise InputError(f"{name} failed: {own_code.one_line(error)}") from error
    if isinstance(source, Network):
        return source.build(stream, seed, device)
    if isinstance(source, nn.Module):
        return as_model(copy.deepcopy(source), stream, None, device)
    if not isinstance(source, Model):
        raise InputError(
            f"{name} must give a module, a model or a program, not {type(source).__name__}"
        )
    if source.device.type != device.partition(":")[0] != "cpu":
        raise InputError(
            f"{name} is on {source.device}, not on {device}; make it in a "
            "function that takes device"
        )
    return source


def _name(source: Any) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def _optional(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty or parameter.kind in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def as_program(source: Any, device: str = "cpu") -> Program | None:
    """The source as a model, if it is a Pyro or NumPyro program and not a module or a factory."""
    name = _name(source)
    fn = own_code.load(source) if isinstance(source, str) else source
    if isinstance(fn, Program):
        return fn
    if isinstance(fn, PyroModule):
        return from_pyro(fn, device)
    if not callable(fn) or isinstance(fn, Model | nn.Module):
        return None
    parameters = inspect.signature(unhandled(fn)).parameters
    if all(key in _FACTORY_ARGUMENTS or _optional(value) for key, value in parameters.items()):
        return None
    if not _samples_in_numpyro(fn):
        return from_pyro(fn, device)
    if device != "cpu":
        raise InputError(f"{name} is a NumPyro program, whose device JAX chooses; leave device out")
    from bayes_cl.models.programs.numpyro.model import from_numpyro

    return from_numpyro(fn)


def _samples_in_numpyro(fn: Callable[..., Any]) -> bool:
    """By the libraries that the function names, or else by those that its file has imported."""
    function = inspect.unwrap(getattr(unhandled(fn), "func", unhandled(fn)))
    if not inspect.isfunction(function):
        return "numpyro" in _libraries(vars(sys.modules[type(function).__module__]))
    used = inspect.getclosurevars(function)
    named = _libraries({**used.globals, **used.nonlocals}) | set(function.__code__.co_names)
    libraries = named & {"pyro", "numpyro"} or _libraries(function.__globals__) & {
        "pyro",
        "numpyro",
    }
    if len(libraries) > 1:
        raise InputError(
            f"cannot tell whether {function.__name__} is Pyro or NumPyro; give "
            "from_pyro(…) or from_numpyro(…) of it"
        )
    return libraries == {"numpyro"}


def _libraries(names: dict[str, Any]) -> set[str]:
    homes = (
        value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        for value in names.values()
    )
    return {str(home).partition(".")[0] for home in homes}
