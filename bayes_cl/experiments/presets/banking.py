"""Banking77 with a pretrained sentence encoder: 7 tasks of 11 new intents, and no stored rows."""

from functools import lru_cache, partial

import torch
from torch import nn

from bayes_cl import data
from bayes_cl.data.banking import banking77
from bayes_cl.data.images import Folder
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.presets import encoder
from bayes_cl.experiments.presets.preset import Preset, also, varied
from bayes_cl.models import Model
from bayes_cl.models.networks.features import RandomFourier
from bayes_cl.models.networks.heads import GrowingLinear, MultiHead
from bayes_cl.models.networks.likelihoods import Categorical
from bayes_cl.models.networks.module import from_module
from bayes_cl.schemes import OWM, VCL, FineTune, Laplace

_INTENTS = 11
_READOUT = OWM(alpha=0.01)


@lru_cache(1)
def _encoded(folder: str) -> list[tuple[encoder.Encoded, torch.Tensor]]:
    """The training and the test rows. Both streams need them, and the encoder runs once."""
    return [(encoder.encode(texts), labels) for texts, labels in banking77(folder)]


def _embeddings(folder: Folder) -> data.Stream:
    train, test = ((encoded.embeddings, labels) for encoded, labels in _encoded(str(folder or ".")))
    return data.split(train, test, _INTENTS, "class", "banking77")


def _states(folder: Folder) -> data.Stream:
    train, test = ((encoded.states, labels) for encoded, labels in _encoded(str(folder or ".")))
    return data.split(train, test, _INTENTS, "task", "banking77")


def _fourier(inputs: int, length_scale: float) -> nn.Module:
    features = RandomFourier(inputs, 4000, length_scale=length_scale)
    return nn.Sequential(features, GrowingLinear(features.out_features))


def _plain(inputs: int) -> nn.Module:
    return nn.Sequential(GrowingLinear(inputs))


def _adapted(device: str) -> Model:
    body = encoder.AdaptedLayer()
    network = MultiHead(body, partial(nn.Linear, body.width, _INTENTS)).to(device)
    return from_module(network, Categorical(), prior_scale=0.1, prior_mean="weights")


_BY_LENGTH = {scale: partial(_fourier, length_scale=scale) for scale in (1.0, 1.4, 2.0)}
_OTHER_LENGTHS = {
    f"length_scale={scale}": Arm(_READOUT, model=_BY_LENGTH[scale]) for scale in (1.0, 1.4)
}
_OTHER_ALPHAS = also("length_scale=1.4", varied(_READOUT, _BY_LENGTH[1.4], alpha=[0.001, 0.1]))
_LORA = Preset(
    "With a head for each task: LoRA of rank 8 on the queries and values of the encoder's last "
    "layer, for two epochs a task.",
    _states,
    _adapted,
    {
        "lora-finetune": FineTune(epochs=2, batch_size=32, lr=0.01),
        "lora-laplace": Laplace(
            covariance="kronecker", epochs=2, batch_size=32, lr=0.01, prediction="mean"
        ),
        "lora-vcl": Arm(VCL(epochs=2, batch_size=32, lr=0.1, initial_variance=1e-5), draws=4),
    },
    evaluate="each",
    figures=("forgetting", "nll"),
)

PRESETS = {
    "banking77": Preset(
        "Banking77 in 7 tasks of 11 new intents, from all-MiniLM-L6-v2, with no stored rows. With "
        "no task label: an exact readout of 4,000 Fourier features of the frozen embeddings.",
        _embeddings,
        _BY_LENGTH[2.0],
        {"owm": _READOUT, "owm-plain": Arm(_READOUT, model=_plain)},
        figures=("nll", "ece"),
        beside=(_LORA,),
        rivals={
            "owm": _OTHER_LENGTHS | _OTHER_ALPHAS,
            "owm-plain": varied(_READOUT, _plain, alpha=[0.1, 1.0]),
        },
    )
}
