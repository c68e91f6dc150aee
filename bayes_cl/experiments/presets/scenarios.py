"""The five schemes in the task, domain and class scenarios."""

from functools import partial

from bayes_cl import data
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.experiments.presets.preset import Preset
from bayes_cl.schemes import ADF, OWM, SMC, VCL, Laplace

_FIVE = {
    "vcl": VCL(),
    "laplace": Laplace(),
    "adf": ADF(),
    "smc": SMC(particles=50, moves=2),
    "owm": OWM(),
}

PRESETS = {
    f"scenario-{scenario}": Preset(
        f"The five schemes, untuned, on {scenario}-incremental split MNIST: 50 "
        "hidden units, prior N(0, 0.3²).",
        partial(data.split_mnist, scenario=scenario),
        Network([50], 0.3),
        _FIVE,
    )
    for scenario in ("task", "domain", "class")
}
