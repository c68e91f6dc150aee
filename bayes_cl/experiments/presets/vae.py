"""The deep generative model of Nguyen et al. (2018), as an ordinary Pyro VAE.

This file uses only the public interface, so it can be copied:

    learner = bcl.Learner(continual_vae(), bcl.VCL(start="previous-means", epochs=30))
    for digit, images in enumerate(images_of_each_digit):
        learner.update(images, head=digit)
    pictures = learner.generate(10, head=3)["pixels"]
    log_likelihood, ess = learner.predict(threes, head=3, draws=100).importance(threes)
"""

import math
from itertools import pairwise

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from bayes_cl.models import Model
from bayes_cl.models.programs.pyro.model import from_pyro


def dense(*widths: int) -> nn.Sequential:
    """Linear layers with ReLUs between them, initialised as in He et al. (2015)."""
    parts: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layer = nn.Linear(inputs, outputs)
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
        parts += [layer, nn.ReLU()]
    return nn.Sequential(*parts[:-1])


def spots(pixels: int, count: int) -> Tensor:
    """(pixels, count): light and dark spots, spread evenly over a square image.

    An output layer that starts with these can draw any class, so later tasks need not move it far.
    """
    side = math.isqrt(pixels)
    grid = torch.cartesian_prod(torch.arange(side), torch.arange(side)).float()
    centres = (side - 1) * torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(count)
    signs = 1 - 2 * (torch.randperm(count) % 2)
    return signs * torch.exp(-torch.cdist(grid, centres).square() * count / pixels / 2)


class VAE(nn.Module):
    """z → a task's own head → the shared decoder → pixels. The encoder is a task's own too."""

    def __init__(self, pixels: int, hidden: int, latents: int) -> None:
        super().__init__()
        self.latents = latents
        self.encoder = dense(pixels, hidden, hidden, hidden, 2 * latents)
        self.head = dense(latents, hidden, hidden)
        self.shared = dense(hidden, hidden, pixels)
        with torch.no_grad():
            # Codes start narrow, or the decoder learns to ignore their noise, and them with it.
            self.encoder.get_parameter("6.weight").mul_(0.5)
            self.encoder.get_parameter("6.bias")[latents:] = -3
            self.shared.get_parameter("2.weight").copy_(spots(pixels, hidden))
            self.shared.get_parameter("2.bias").fill_(-2)  # most pixels are dark

    def model(self, x: Tensor) -> None:
        pyro.module("head", self.head)
        pyro.module("shared", self.shared)
        with pyro.plate("images", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(self.latents), 1.0).to_event(1))
            logits = self.shared(self.head(z).relu())
            pyro.deterministic("pixels", logits.sigmoid(), event_dim=1)
            pyro.sample("image", dist.Bernoulli(logits=logits).to_event(1), obs=x)

    def guide(self, x: Tensor) -> None:
        pyro.module("encoder", self.encoder)
        loc, log_scale = self.encoder(x).chunk(2, -1)
        with pyro.plate("images", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


def continual_vae(
    inputs: int = 784, hidden: int = 500, latents: int = 50, device: str = "cpu"
) -> Model:
    """The learner keeps a copy of the encoder and of the head for each task."""
    vae = VAE(inputs, hidden, latents).to(device)
    # Where the processor has bfloat16, it multiplies more than twice as fast.
    narrow = device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return from_pyro(
        vae.model,
        device,
        guide=vae.guide,
        bayesian="shared",
        points="head",
        layer_dtype=torch.bfloat16 if narrow else None,
    )
