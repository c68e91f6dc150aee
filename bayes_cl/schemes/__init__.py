"""How belief is updated: one file for each scheme, and the baselines."""

from bayes_cl.schemes.adf import ADF
from bayes_cl.schemes.auto import Auto
from bayes_cl.schemes.base import Info, Scheme, Traits, traits_of
from bayes_cl.schemes.baselines import EWC, SI, CoresetOnly, FineTune, Joint
from bayes_cl.schemes.laplace import Laplace
from bayes_cl.schemes.nearest_mean import NearestMean
from bayes_cl.schemes.nuts import NUTS
from bayes_cl.schemes.owm import OWM
from bayes_cl.schemes.replay import DERpp, Replay
from bayes_cl.schemes.smc import SMC
from bayes_cl.schemes.vcl import VCL

# The names that the command line and checkpoints use. A released name never changes.
BUILT_IN: dict[str, type] = {
    "auto": Auto,
    "vcl": VCL,
    "laplace": Laplace,
    "adf": ADF,
    "smc": SMC,
    "nuts": NUTS,
    "owm": OWM,
    "finetune": FineTune,
    "joint": Joint,
    "ewc": EWC,
    "si": SI,
    "coreset-only": CoresetOnly,
    "replay": Replay,
    "derpp": DERpp,
    "nearest-mean": NearestMean,
}

__all__ = [
    "ADF",
    "BUILT_IN",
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
    "Scheme",
    "Traits",
    "traits_of",
]
