"""Context-dependent processing (Zeng et al., 2019): ten questions about a digit, and one output."""

from functools import partial

import torch
from torch import Tensor, nn

from bayes_cl.data.questions import QUESTIONS, digit_questions
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.presets.preset import Preset
from bayes_cl.models import Model
from bayes_cl.models.networks.features import RandomContext
from bayes_cl.models.networks.heads import MultiHead
from bayes_cl.models.networks.likelihoods import Bernoulli
from bayes_cl.models.networks.module import from_module
from bayes_cl.schemes import OWM

_PIXELS = 64
_UNITS = 4000


class _Features(nn.Module):
    """Splits a row into its image and its question. Unless `told`, all questions look alike."""

    def __init__(self, told: bool) -> None:
        super().__init__()
        self.gate = RandomContext(_PIXELS, len(QUESTIONS), _UNITS)
        self.told = told

    def forward(self, rows: Tensor) -> Tensor:
        x, c = rows[:, :_PIXELS], rows[:, _PIXELS:]
        return self.gate(x, c if self.told else torch.ones_like(c))


def _one_output(device: str, told: bool = True) -> Model:
    network = nn.Sequential(_Features(told), nn.Linear(_UNITS, 1))
    return from_module(network.to(device), Bernoulli(), 1.0)


def _heads(device: str) -> Model:
    network = MultiHead(_Features(told=False).to(device), lambda: nn.Linear(_UNITS, 1).to(device))
    return from_module(network, Bernoulli(), 1.0)


_WITH_HEADS = Preset(
    "Beside it, the same units without context, and a head for each question.",
    lambda folder: digit_questions(heads=True),
    _heads,
    {"heads": OWM()},
)

PRESETS = {
    "owm-context": Preset(
        "Ten yes-or-no questions about scikit-learn's digits, one after another, through one "
        "output. The question is only a vector, which gates 4,000 fixed random units.",
        lambda folder: digit_questions(),
        _one_output,
        {"context": OWM(), "no-context": Arm(OWM(), model=partial(_one_output, told=False))},
        beside=(_WITH_HEADS,),
    )
}
