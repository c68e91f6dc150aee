"""The experiments of `bayes-cl reproduce`. No setting was chosen on test rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from bayes_cl import data
from bayes_cl.continual.coresets import KCenter, Random
from bayes_cl.data.images import Folder
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.models.networks.features import RandomConvolutions
from bayes_cl.schemes import ADF, EWC, OWM, SI, SMC, VCL, CoresetOnly, FineTune, Laplace


@dataclass(frozen=True)
class Claim:
    """A published accuracy, in percent, and whether we have seen it in its authors' own words."""

    accuracy: float
    source: str
    checked: bool = False

    def __str__(self) -> str:
        return f"{self.accuracy:g}{'' if self.checked else '*'} ({self.source})"


@dataclass(frozen=True)
class Preset:
    protocol: str
    stream: Callable[[Folder], data.Stream]
    model: Any
    arms: Mapping[str, Any]
    published: Mapping[str, tuple[Claim, ...]] = field(default_factory=dict)


def _vcl(in_2018: float, in_2019: float | None = None) -> tuple[Claim, ...]:
    return Claim(in_2018, "Nguyen et al."), *([Claim(in_2019, "Swaroop et al.")] if in_2019 else [])


def _random_features() -> nn.Module:
    features = RandomConvolutions((1, 28, 28), filters=256, size=7, grid=4)
    return nn.Sequential(features, nn.Linear(features.out_features, 10))


def _glorot_network() -> nn.Module:
    """The start of OWM's authors. Its weights are about twice as large as torch's own."""
    layers = nn.Linear(784, 800), nn.Linear(800, 10)
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1])


_NARROW = Network(prior_scale=0.1)
_REFINE = VCL(start="previous", epochs=20, lr=0.01, scale_lr=0.003)
_SLOW_VARIANCES = VCL(start="previous-means", epochs=20, lr=0.01, scale_lr=0.001)
_FRESH = VCL(start="fresh", epochs=60, batch_size=1024, lr=0.01, scale_lr=0.0015)
_PLAIN_ADAM = VCL(
    anneal=False, beta2=0.999, precondition=False, samples=10, initial_variance=math.exp(-6)
)
_AS_IN_2018 = replace(
    _PLAIN_ADAM, start="maximum-likelihood", epochs=100, lr=1e-3, scale_lr=1e-3, local=False
)
_AS_IN_2019 = replace(
    _PLAIN_ADAM, start="fresh", epochs=800, batch_size=1024, lr=5e-3, scale_lr=5e-3
)
_STEPWISE = OWM(
    alpha=(0.9, 0.6), alpha_decay=(0.001, 1.0), when="step", inputs="batch-means", exact_readout=False,
    epochs=20, batch_size=40, lr=0.2, anneal=False,
)  # fmt: skip
_PERMUTED_OWM = replace(
    _STEPWISE, alpha=(1.0, 0.3), alpha_decay=1.0, epochs=12, batch_size=100, lr=3.0, momentum=0.0, anneal=True,
    weight_decay=5e-5,
)  # fmt: skip
_FIVE = {
    "vcl": VCL(),
    "laplace": Laplace(),
    "adf": ADF(),
    "smc": SMC(particles=50, moves=2),
    "owm": OWM(),
}

PRESETS = {
    "split-mnist": Preset(
        "Five pairs of digits, a head for each, 200 hidden units, prior N(0, 1); for ADF, N(0, 0.1²).",
        data.split_mnist,
        Network(),
        {
            "vcl": VCL(),
            "vcl-random": Arm(VCL(), Random(40, scheme=_REFINE)),
            "vcl-k-center": Arm(VCL(), KCenter(40, scheme=_REFINE)),
            "adf": Arm(ADF(), model=_NARROW),
        },
        {"vcl": _vcl(97.0, 98.5), "vcl-random": _vcl(98.4), "vcl-k-center": _vcl(98.4)},
    ),
    "permuted-mnist": Preset(
        "Ten permutations, one head, 2×100 hidden units. Mean-field VCL has the prior N(0, 1), the rest N(0, 0.1²).",
        data.permuted_mnist,
        _NARROW,
        {
            "vcl": Arm(_SLOW_VARIANCES, model=Network()),
            "vcl-fresh": Arm(_FRESH, model=Network()),
            "vcl-random": Arm(_SLOW_VARIANCES, Random(200, scheme=_REFINE), Network()),
            "vcl-k-center": Arm(_SLOW_VARIANCES, KCenter(200, scheme=_REFINE), Network()),
            "vcl-kronecker": VCL(covariance="kronecker", epochs=3),
            "laplace-kronecker": Laplace(epochs=4, curvature_weight=3),
            "laplace-diagonal": Laplace(covariance="diagonal", epochs=4),
            "ewc": EWC(epochs=4, strength=3),
            "si": SI(epochs=4, strength=1),
        },
        {
            "vcl": _vcl(90, 93),
            "vcl-fresh": _vcl(90, 93),
            "vcl-random": _vcl(93, 94.6),
            "vcl-k-center": _vcl(93, 94.6),
            "vcl-kronecker": (Claim(95.76, "S-FSVI, with stored rows", checked=True),),
            "laplace-diagonal": _vcl(82),
            "ewc": _vcl(84),
            "si": _vcl(86),
        },
    ),
    "permuted-mnist-long": Preset(
        "Mean-field VCL with the settings of the 2018 and 2019 code. Hours for each seed.",
        data.permuted_mnist,
        Network(),
        {
            "vcl-2018": _AS_IN_2018,
            "vcl-2019": _AS_IN_2019,
            "vcl-2019-random": Arm(
                _AS_IN_2019, Random(200, scheme=replace(_AS_IN_2019, start="previous"))
            ),
        },
        {
            "vcl-2018": _vcl(90),
            "vcl-2019": (Claim(93, "Swaroop et al."),),
            "vcl-2019-random": (Claim(94.6, "Swaroop et al."),),
        },
    ),
    "coreset-sizes": Preset(
        "Permuted MNIST with random coresets of five sizes a task, under VCL and alone.",
        data.permuted_mnist,
        Network(),
        {
            f"{name}-{size}": Arm(scheme, Random(size, scheme=refine))
            for size in (200, 400, 1000, 2500, 5000)
            for name, scheme, refine in [
                ("vcl", _SLOW_VARIANCES, _REFINE),
                ("coreset-only", CoresetOnly(FineTune()), None),
            ]
        },
        {"vcl-5000": _vcl(95.5)},
    ),
    "split-fashion": Preset(
        "Five pairs of Fashion-MNIST classes, a head for each, 200 hidden units, prior N(0, 0.3²).",
        data.split_fashion,
        Network(prior_scale=0.3),
        {"laplace": Laplace(curvature_weight=3, epochs=20)},
        {"laplace": (Claim(99.17, "S-FSVI", checked=True),)},
    ),
    **{
        f"scenario-{scenario}": Preset(
            f"The five schemes, untuned, on {scenario}-incremental split MNIST: 50 hidden units, prior N(0, 0.3²).",
            partial(data.split_mnist, scenario=scenario),
            Network([50], 0.3),
            _FIVE,
        )
        for scenario in ("task", "domain", "class")
    },
    "owm-two-tasks": Preset(
        "MNIST digits 0–4 and then 5–9, class-incremental, 800 hidden units.",
        partial(data.split_mnist, scenario="class", classes=5),
        _glorot_network,
        {"owm": _STEPWISE},
        {"owm": (Claim(96.35, "OWM", checked=True),)},
    ),
    "owm-ten-tasks": Preset(
        "MNIST one digit at a time, class-incremental, 800 hidden units.",
        partial(data.split_mnist, scenario="class", classes=1),
        _glorot_network,
        {"owm": replace(_STEPWISE, alpha=(0.3, 0.6)), "owm-as-published": _STEPWISE},
        dict.fromkeys(["owm", "owm-as-published"], (Claim(94.36, "OWM", checked=True),)),
    ),
    "owm-permuted": Preset(
        "Ten permutations of MNIST, one head, 100 hidden units.",
        data.permuted_mnist,
        Network([100]),
        {"owm": _PERMUTED_OWM},
        {"owm": (Claim(95.21, "OWM", checked=True),)},
    ),
    "owm-random-features": Preset(
        "Class-incremental split MNIST in one pass: an exact readout of 4,096 fixed random convolutional features.",
        partial(data.split_mnist, scenario="class"),
        _random_features,
        {"owm": OWM(alpha=0.01)},
        {"owm": (Claim(98.3, "RanDumb"),)},
    ),
}
