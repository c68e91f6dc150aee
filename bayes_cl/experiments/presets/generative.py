"""The generative experiments of Nguyen et al. (2018), on the model in `vae`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bayes_cl.data import images
from bayes_cl.data.generative import one_class_each
from bayes_cl.data.images import Folder, Pair
from bayes_cl.experiments.presets.preset import Claim, Preset, varied
from bayes_cl.experiments.presets.vae import continual_vae
from bayes_cl.schemes import EWC, SI, VCL, FineTune, Laplace

_BATCH_SIZE = 128


def _vcl(epochs: int) -> VCL:
    """Each task starts with log sds of −6, which on MNIST have time to rise by about 0.7.

    Further up, the weights' noise blurs the images. After the first task the shared means take
    small steps, in sds of their prior: at the ELBO's optimum a mean field forgets more.
    """
    return VCL(
        start="previous-means",
        initial_variance=math.exp(-12),
        epochs=epochs,
        batch_size=_BATCH_SIZE,
        lr=1e-3,
        scale_lr=0.045 / epochs,
        kl_weight=1.0,
    )


_SHORT: dict[str, Any] = {"epochs": 5, "batch_size": _BATCH_SIZE, "lr": 1e-3}
_ROWS = {
    "vcl": _vcl(34),
    "vcl-short": _vcl(_SHORT["epochs"]),
    "finetune": FineTune(**_SHORT),
    "ewc": EWC(**_SHORT, strength=100),
    "ewc-long": EWC(**_SHORT | {"epochs": 34}, strength=300),
    "laplace-diagonal": Laplace(**_SHORT, covariance="diagonal"),
    "si": SI(**_SHORT, strength=10, damping=1e-3),
    "laplace-kronecker": Laplace(
        covariance="kronecker", epochs=25, batch_size=_BATCH_SIZE, lr=1e-3
    ),
}
_RIVALS = {
    "vcl": varied(_ROWS["vcl"], precondition=[False]),
    "ewc": varied(_ROWS["ewc"], strength=[300, 1000]),
    "si": varied(_ROWS["si"], strength=[30, 100]),
}


def _preset(name: str, load: Callable[[Folder], tuple[Pair, Pair]], published: float) -> Preset:
    return Preset(
        f"Ten classes of {name} in turn, with an encoder and a decoder's head for each, and a "
        "shared decoder under N(0, 1). Log-likelihood in nats a row, by 100 importance "
        "samples.",
        lambda folder: one_class_each(*load(folder), name=f"generative-{name.lower()}"),
        continual_vae,
        _ROWS,
        {"vcl": (Claim(published, "a rerun of Nguyen et al."),)},
        evaluate="each",
        figures=("when_learnt", "recognised", "ess"),
        metric="log_likelihood",
    )


PRESETS = {
    "generative-mnist": replace(_preset("MNIST", images.mnist, -97.3), rivals=_RIVALS),
    "generative-notmnist": _preset("notMNIST", images.notmnist, -195.8),
}
