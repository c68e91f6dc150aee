"""Module paths of earlier releases, which keep importing as the modules that they have become."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "bayes_cl.diagnostics.arviz_seam": "bayes_cl.export.arviz_seam",
    "bayes_cl.diagnostics.export": "bayes_cl.export",
    "bayes_cl.experiments.arms": "bayes_cl.experiments.inputs.arms",
    "bayes_cl.experiments.estimators": "bayes_cl.estimators",
    "bayes_cl.experiments.networks": "bayes_cl.experiments.inputs.networks",
    "bayes_cl.models.features": "bayes_cl.models.networks.features",
    "bayes_cl.models.heads": "bayes_cl.models.networks.heads",
    "bayes_cl.models.likelihoods": "bayes_cl.models.networks.likelihoods",
    "bayes_cl.models.module": "bayes_cl.models.networks.module",
    "bayes_cl.models.numpyro_program": "bayes_cl.models.programs.numpyro.model",
    "bayes_cl.models.pyro_program": "bayes_cl.models.programs.pyro.model",
}


class Forwarder(MetaPathFinder, Loader):
    """Answers the import of an old path with the new module itself, and loads it no sooner."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
