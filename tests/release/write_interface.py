"""Write interface.json. To be run at commit 826bd69 (release 0.1.0), and at no other.

A callable's parameters are listed in order: "name" is required, "name=" is optional, and those
after "*" or "*args" are given by keyword. A flag that takes a value ends in "=".
"""

import inspect
import json
from importlib import import_module
from pathlib import Path

import typer
from bayes_cl.models.likelihoods import Likelihood, shaped_like

import bayes_cl as bcl
from bayes_cl.cli import COMMANDS
from bayes_cl.diagnostics.auditing import Audit
from bayes_cl.diagnostics.pruning import Pruning
from bayes_cl.experiments.reproduction import Reproduction
from bayes_cl.models import Model, ModuleModel
from bayes_cl.models.base import Moments
from bayes_cl.models.prediction import Prediction

# Users are handed these, and never construct them.
RETURNED = {
    "audit()": Audit,
    "pruning()": Pruning,
    "reproduce()": Reproduction,
    "Learner.predict()": Prediction,
}


def parameters(function):
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and not any("*" in word for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        words.append(stars + parameter.name + "=" * (parameter.default is not parameter.empty))
    return " ".join(words)


def methods(path, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("bayes_cl")]
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    found = {f"{path}.{name}": getattr(kind, name) for name in names}
    return {
        name: value
        for name, value in found.items()
        if inspect.isfunction(value) or inspect.ismethod(value)
    }


def public_callables():
    found = {
        "models.base.Moments": Moments,
        "models.likelihoods.Likelihood": Likelihood,
        "models.likelihoods.shaped_like": shaped_like,
    }
    for name in bcl.__all__:
        value = getattr(bcl, name)
        if not inspect.ismodule(value):
            found[name] = value
            continue
        own = [key for key, item in vars(value).items() if inspect.getmodule(item) is value]
        for member in getattr(value, "__all__", own):
            if not member.startswith("_"):
                found[f"{name}.{member}"] = getattr(value, member)
    found = {
        path: value
        for path, value in found.items()
        if getattr(value, "__module__", "").startswith("bayes_cl")
    }
    for path, value in (found | RETURNED).items():
        if inspect.isclass(value):
            found |= methods(path, value)
    found |= methods("from_module()", Model)
    found["from_module().inventory"] = ModuleModel.inventory
    del found["InputError"], found["InferenceWarning"]  # built-in constructors have no signature
    return found


def exports():
    modules = {"": bcl} | {name: getattr(bcl, name) for name in bcl.__all__}
    return {
        path: " ".join(module.__all__)
        for path, module in modules.items()
        if hasattr(module, "__all__")
    }


def flags(command):
    app = typer.Typer(add_completion=False)
    app.command()(getattr(import_module(f"bayes_cl.cli.{command}"), command))
    return " ".join(
        flag + "=" * (not option.is_flag)
        for option in typer.main.get_command(app).params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("-")
    )


if __name__ == "__main__":
    interface = {
        "exports": exports(),
        "parameters": {path: parameters(value) for path, value in public_callables().items()},
        "flags": {command: flags(command) for command in COMMANDS},
    }
    Path(__file__).with_name("interface.json").write_text(json.dumps(interface, indent=1) + "\n")
