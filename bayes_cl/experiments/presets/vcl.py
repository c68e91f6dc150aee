"""The split and permuted benchmarks of the VCL papers, with their baselines."""

import math
from dataclasses import replace

from bayes_cl import data
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.experiments.presets.preset import Claim, Preset, also, varied
from bayes_cl.pasts.coresets import KCenter, Random
from bayes_cl.schemes import ADF, EWC, SI, VCL, CoresetOnly, FineTune, Laplace, Scheme


def _published(in_2018: float, in_2019: float | None = None) -> tuple[Claim, ...]:
    return Claim(in_2018, "Nguyen et al."), *([Claim(in_2019, "Swaroop et al.")] if in_2019 else [])


def _priors(scheme: Scheme, *scales: float) -> dict[str, Arm]:
    return {f"prior_scale={sd}": Arm(scheme, model=Network(prior_scale=sd)) for sd in scales}


_WIDE = Network(prior_scale=1.0)
_NARROW = Network(prior_scale=0.1)
_PAPERS = VCL(kl_weight=1.0)
_REFINE = replace(_PAPERS, start="previous", epochs=20, lr=0.01, scale_lr=0.003)
_SLOW_VARIANCES = replace(_PAPERS, start="previous-means", epochs=20, lr=0.01, scale_lr=0.001)
_FRESH = replace(_PAPERS, start="fresh", epochs=60, batch_size=1024, lr=0.01, scale_lr=0.0015)
_FASHION = Laplace(curvature_weight=3, epochs=20)
_PLAIN_ADAM = replace(
    _PAPERS,
    anneal=False,
    beta2=0.999,
    precondition=False,
    samples=10,
    initial_variance=math.exp(-6),
)
_AS_IN_2018 = replace(
    _PLAIN_ADAM, start="maximum-likelihood", epochs=100, lr=1e-3, scale_lr=1e-3, local=False
)
AS_IN_2019 = replace(
    _PLAIN_ADAM, start="fresh", epochs=800, batch_size=1024, lr=5e-3, scale_lr=5e-3
)

PRESETS = {
    "split-mnist": Preset(
        "Five pairs of digits, a head for each, 200 hidden units, prior "
        "N(0, 1); for ADF, N(0, 0.03²).",
        data.split_mnist,
        _WIDE,
        {
            "vcl": VCL(),
            "vcl-random": Arm(_PAPERS, Random(40, scheme=_REFINE)),
            "vcl-k-center": Arm(_PAPERS, KCenter(40, scheme=_REFINE)),
            "adf": Arm(ADF(), model=Network(prior_scale=0.03)),
        },
        {
            "vcl": _published(97.0, 98.5),
            "vcl-random": _published(98.4),
            "vcl-k-center": _published(98.4),
        },
        rivals={"adf": _priors(ADF(), 0.1, 0.3)},
    ),
    "permuted-mnist": Preset(
        "Ten permutations, one head, 2×100 hidden units. Mean-field VCL has the prior "
        "N(0, 1), the rest N(0, 0.1²).",
        data.permuted_mnist,
        _NARROW,
        {
            "vcl": Arm(_SLOW_VARIANCES, model=_WIDE),
            "vcl-fresh": Arm(_FRESH, model=_WIDE),
            "vcl-random": Arm(_SLOW_VARIANCES, Random(200, scheme=_REFINE), _WIDE),
            "vcl-k-center": Arm(_SLOW_VARIANCES, KCenter(200, scheme=_REFINE), _WIDE),
            "vcl-kronecker": VCL(covariance="kronecker", epochs=3),
            "laplace-kronecker": Laplace(epochs=4, curvature_weight=3),
            "laplace-diagonal": Laplace(covariance="diagonal", epochs=4),
            "ewc": EWC(epochs=4, strength=3),
            "si": SI(epochs=4, strength=1),
        },
        {
            "vcl": _published(90, 93),
            "vcl-fresh": _published(90, 93),
            "vcl-random": _published(93, 94.6),
            "vcl-k-center": _published(93, 94.6),
            "vcl-kronecker": (Claim(95.76, "S-FSVI, with stored rows", checked=True),),
            "laplace-diagonal": _published(82),
            "ewc": _published(84),
            "si": _published(86),
        },
        # benchmarks/searches/permuted-mnist.toml searches the strengths and the curvature weight.
        rivals={
            "vcl": varied(_SLOW_VARIANCES, _WIDE, scale_lr=[0.0003, 0.003]),
            "vcl-random": {"refined as it is trained": Arm(_SLOW_VARIANCES, Random(200), _WIDE)},
        },
    ),
    "permuted-mnist-long": Preset(
        "Mean-field VCL with the settings of the 2018 and 2019 code. Hours for each seed.",
        data.permuted_mnist,
        _WIDE,
        {
            "vcl-2018": _AS_IN_2018,
            "vcl-2019": AS_IN_2019,
            "vcl-2019-random": Arm(
                AS_IN_2019, Random(200, scheme=replace(AS_IN_2019, start="previous"))
            ),
        },
        {
            "vcl-2018": _published(90),
            "vcl-2019": (Claim(93, "Swaroop et al."),),
            "vcl-2019-random": (Claim(94.6, "Swaroop et al."),),
        },
    ),
    "coreset-sizes": Preset(
        "Permuted MNIST with random coresets of five sizes a task, under VCL and alone.",
        data.permuted_mnist,
        _WIDE,
        {
            f"{name}-{size}": Arm(scheme, Random(size, scheme=refine))
            for size in (200, 400, 1000, 2500, 5000)
            for name, scheme, refine in [
                ("vcl", _SLOW_VARIANCES, _REFINE),
                ("coreset-only", CoresetOnly(FineTune()), None),
            ]
        },
        {"vcl-5000": _published(95.5)},
    ),
    "split-fashion": Preset(
        "Five pairs of Fashion-MNIST classes, a head for each, 200 hidden units, prior N(0, 1).",
        data.split_fashion,
        _WIDE,
        {"laplace": _FASHION},
        {"laplace": (Claim(99.17, "S-FSVI", checked=True),)},
        rivals={
            "laplace": _priors(_FASHION, 0.1, 0.3)
            | also(
                "prior_scale=0.3",
                varied(_FASHION, Network(prior_scale=0.3), curvature_weight=[1, 10]),
            )
        },
    ),
}
