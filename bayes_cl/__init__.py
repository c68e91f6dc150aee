"""Bayesian continual learning: each task's posterior is the next one's prior.

Names load on first use, so that `bayes-cl --help` does not wait for torch.
"""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayes_cl import data as data
    from bayes_cl import posteriors as posteriors
    from bayes_cl.continual import Learner as Learner
    from bayes_cl.continual import merge as merge
    from bayes_cl.diagnostics import metrics as metrics
    from bayes_cl.diagnostics import plots as plots
    from bayes_cl.diagnostics.pruning import pruning as pruning
    from bayes_cl.diagnostics.subspaces import subspaces as subspaces
    from bayes_cl.engines.target import Target as Target
    from bayes_cl.errors import InferenceWarning as InferenceWarning
    from bayes_cl.errors import InputError as InputError
    from bayes_cl.estimators import ContinualClassifier as ContinualClassifier
    from bayes_cl.estimators import ContinualRegressor as ContinualRegressor
    from bayes_cl.experiments import problems as problems
    from bayes_cl.experiments.audits import audit as audit
    from bayes_cl.experiments.comparison import compare as compare
    from bayes_cl.experiments.inputs.arms import Arm as Arm
    from bayes_cl.experiments.inputs.networks import Network as Network
    from bayes_cl.experiments.reproduction import reproduce as reproduce
    from bayes_cl.experiments.results import Results as Results
    from bayes_cl.experiments.sweeps import sweep as sweep
    from bayes_cl.export import to_arviz as to_arviz
    from bayes_cl.models.networks import features as features
    from bayes_cl.models.networks import likelihoods as likelihoods
    from bayes_cl.models.networks.heads import GrowingLinear as GrowingLinear
    from bayes_cl.models.networks.heads import MultiHead as MultiHead
    from bayes_cl.models.networks.module import from_module as from_module
    from bayes_cl.models.programs.numpyro.model import from_numpyro as from_numpyro
    from bayes_cl.models.programs.pyro.model import from_pyro as from_pyro
    from bayes_cl.pasts import coresets as coresets
    from bayes_cl.progress import reporting as reporting
    from bayes_cl.schemes import ADF as ADF
    from bayes_cl.schemes import EWC as EWC
    from bayes_cl.schemes import NUTS as NUTS
    from bayes_cl.schemes import OWM as OWM
    from bayes_cl.schemes import SI as SI
    from bayes_cl.schemes import SMC as SMC
    from bayes_cl.schemes import VCL as VCL
    from bayes_cl.schemes import Auto as Auto
    from bayes_cl.schemes import CoresetOnly as CoresetOnly
    from bayes_cl.schemes import DERpp as DERpp
    from bayes_cl.schemes import FineTune as FineTune
    from bayes_cl.schemes import Info as Info
    from bayes_cl.schemes import Joint as Joint
    from bayes_cl.schemes import Laplace as Laplace
    from bayes_cl.schemes import NearestMean as NearestMean
    from bayes_cl.schemes import Replay as Replay
    from bayes_cl.schemes import Traits as Traits

_MODULES = {
    "coresets": "pasts.coresets",
    "data": "data",
    "features": "models.networks.features",
    "likelihoods": "models.networks.likelihoods",
    "metrics": "diagnostics.metrics",
    "plots": "diagnostics.plots",
    "posteriors": "posteriors",
    "problems": "experiments.problems",
}
_HOMES = {
    "continual": ["Learner", "merge"],
    "experiments.audits": ["audit"],
    "export": ["to_arviz"],
    "diagnostics.pruning": ["pruning"],
    "diagnostics.subspaces": ["subspaces"],
    "errors": ["InferenceWarning", "InputError"],
    "experiments.inputs.arms": ["Arm"],
    "experiments.inputs.networks": ["Network"],
    "experiments.comparison": ["compare"],
    "estimators": ["ContinualClassifier", "ContinualRegressor"],
    "experiments.reproduction": ["reproduce"],
    "experiments.results": ["Results"],
    "experiments.sweeps": ["sweep"],
    "engines.target": ["Target"],
    "models.networks.heads": ["GrowingLinear", "MultiHead"],
    "models.networks.module": ["from_module"],
    "models.programs.pyro.model": ["from_pyro"],
    "models.programs.numpyro.model": ["from_numpyro"],
    "progress": ["reporting"],
    "schemes": [
        "ADF",
        "EWC",
        "NUTS",
        "OWM",
        "SI",
        "SMC",
        "VCL",
        "Auto",
        "CoresetOnly",
        "DERpp",
        "FineTune",
        "Info",
        "Joint",
        "Laplace",
        "NearestMean",
        "Replay",
        "Traits",
    ],
}
_NAMES = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted([*_MODULES, *_NAMES])


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("bayes-cl")
    if name in _MODULES:
        return _load(_MODULES[name])
    if name in _NAMES:
        return getattr(_load(_NAMES[name]), name)
    raise AttributeError(f"module 'bayes_cl' has no attribute {name!r}")


def _load(module: str) -> Any:
    """Importing torch makes no garbage, yet a fifth of its time would go on looking for some."""
    name = f"bayes_cl.{module}"
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not gc.get_freeze_count():  # all that it made goes to the oldest generation, unscanned
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def __dir__() -> list[str]:
    return __all__
