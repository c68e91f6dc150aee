"""The class-incremental and permuted benchmarks of OWM."""

from dataclasses import replace
from functools import partial

from torch import nn

from bayes_cl import data
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.experiments.presets.preset import Claim, Preset, varied
from bayes_cl.models.networks.features import RandomConvolutions
from bayes_cl.schemes import OWM


def _random_features() -> nn.Module:
    features = RandomConvolutions((1, 28, 28), filters=256, size=7, grid=4)
    return nn.Sequential(features, nn.Linear(features.out_features, 10))


def _glorot_network() -> nn.Module:
    """The start of OWM's authors. Its weights are about twice as large as torch's own."""
    layers = nn.Linear(784, 800), nn.Linear(800, 10)
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1])


_STEPWISE = OWM(
    alpha=(0.9, 0.6),
    alpha_decay=(0.001, 1.0),
    when="step",
    inputs="batch-means",
    exact_readout=False,
    epochs=20,
    batch_size=40,
    lr=0.2,
    anneal=False,
)
_TEN_TASKS = replace(_STEPWISE, alpha=(0.3, 0.6))
_READOUT = OWM(alpha=0.01)
_PERMUTED_OWM = replace(
    _STEPWISE,
    alpha=(1.0, 1.0),
    alpha_decay=1.0,
    epochs=12,
    batch_size=100,
    lr=3.0,
    momentum=0.0,
    anneal=True,
    weight_decay=5e-5,
)

PRESETS = {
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
        {"owm": _TEN_TASKS, "owm-as-published": _STEPWISE},
        dict.fromkeys(["owm", "owm-as-published"], (Claim(94.36, "OWM", checked=True),)),
        rivals={"owm": varied(_TEN_TASKS, alpha=[_STEPWISE.alpha])},
    ),
    "owm-permuted": Preset(
        "Ten permutations of MNIST, one head, 100 hidden units.",
        data.permuted_mnist,
        Network([100], 1.0),
        {"owm": _PERMUTED_OWM},
        {"owm": (Claim(95.21, "OWM", checked=True),)},
        rivals={"owm": varied(_PERMUTED_OWM, alpha=[(1.0, 0.3)])},
    ),
    "owm-random-features": Preset(
        "Class-incremental split MNIST in one pass: an exact readout of 4,096 fixed "
        "random convolutional features.",
        partial(data.split_mnist, scenario="class"),
        _random_features,
        {"owm": _READOUT},
        {"owm": (Claim(98.3, "RanDumb"),)},
        rivals={"owm": varied(_READOUT, alpha=[0.001, 0.1])},
    ),
}
