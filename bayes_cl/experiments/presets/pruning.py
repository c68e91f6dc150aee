"""The runs in which Swaroop et al. (2019) saw pruning, at the length of their code.

That code passes its last hidden layer to the outputs without a ReLU. The rows `linear` do so too.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn

from bayes_cl import data
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.experiments.presets.preset import Preset
from bayes_cl.experiments.presets.vcl import AS_IN_2019
from bayes_cl.models.networks.heads import MultiHead
from bayes_cl.pasts.coresets import Random
from bayes_cl.schemes import VCL, Laplace

# Their batch shares ten draws. Each of our rows has its own, so one is less noisy, and cheaper.
_PERMUTED = replace(AS_IN_2019, samples=1)
_SPLIT = replace(_PERMUTED, epochs=600, batch_size=256)
_UNITS = 200


def _linear_split(inputs: int) -> nn.Module:
    return MultiHead(nn.Sequential(nn.Linear(inputs, _UNITS)), partial(nn.Linear, _UNITS, 2))


def _linear_permuted(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, _UNITS), nn.ReLU(), nn.Linear(_UNITS, _UNITS), nn.Linear(_UNITS, 10)
    )


def _rows(scheme: VCL, kept: int, linear: Callable[[int], nn.Module]) -> dict[str, VCL | Arm]:
    """With and without the last ReLU, and with and without a coreset of `kept` rows a task."""
    coreset = Random(kept, refine="head", scheme=replace(scheme, start="previous"))
    return {
        "vcl": scheme,
        "vcl-random": Arm(scheme, coreset),
        "linear": Arm(scheme, model=linear),
        "linear-random": Arm(scheme, coreset, linear),
    }


PRESETS = {
    "pruning-split": Preset(
        "Five pairs of digits, a head for each, 200 hidden units, 600 epochs from fresh means. "
        "The claim is that each task recruits one unit.",
        data.split_mnist,
        Network(prior_scale=1.0),
        {
            **_rows(_SPLIT, 40, _linear_split),
            "laplace-diagonal": Laplace(covariance="diagonal", epochs=20, lr=0.003),
        },
        pruning=True,
    ),
    "pruning-permuted": Preset(
        "Four permutations, one head, 2×200 hidden units, 800 epochs from fresh means. The claim "
        "is that each task recruits lower units, and that the same 11 or so upper units serve all.",
        lambda folder: data.permuted_mnist(folder, tasks=4),
        Network((_UNITS, _UNITS), 1.0),
        _rows(_PERMUTED, 200, _linear_permuted),
        pruning=True,
    ),
}
