"""The commonest network, dense layers one after another, with its gradient derived by hand.

It is `noise.independent_noise` in every layer, without the cost of running the module and recording its operations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayes_cl.posteriors import Layout, Sites


class Activation(NamedTuple):
    """A function, and its derivative in terms of its output. Both may overwrite their argument."""

    apply: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


class Link(NamedTuple):
    weight: str
    bias: str
    activation: Activation | None = None


_ACTIVATIONS: dict[Any, Activation] = {
    **dict.fromkeys([F.relu, torch.relu, Tensor.relu], Activation(Tensor.relu_, Tensor.sign_)),
    **dict.fromkeys([torch.tanh, Tensor.tanh], Activation(Tensor.tanh_, lambda h: 1 - h * h)),
}
RESHAPES = (torch.flatten, torch.reshape, Tensor.flatten, Tensor.reshape, Tensor.view)


class Calls(TorchFunctionMode):
    """Records each operation that does more than read a shape or pass through a dropout that is off."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) not in (int, torch.Size) and not (
            func is F.dropout and not kwargs["training"]
        ):
            self.calls.append((func, args, result))
        return result


def find_chain(forward: Callable[[Tensor], Tensor], weights: Sites, x: Tensor) -> list[Link] | None:
    """The layers, if all that `forward` does is pass rows through dense layers that use each of `weights` once."""
    with Calls() as watched:
        outputs = forward(x)
    h = x.reshape(len(x), -1)
    unused = {id(value): name for name, value in weights.items()}
    chain: list[Link] = []
    for func, args, result in watched.calls:
        if not args or args[0] is not x:
            return None
        sites = [unused.pop(id(arg), "") for arg in args[1:]]
        if (
            func is F.linear
            and x.dim() == 2
            and len(sites) == 2
            and all(sites)
            and args[2].shape == result.shape[1:]
        ):
            chain.append(Link(sites[0], sites[1]))
        elif func in _ACTIVATIONS and chain and chain[-1].activation is None:
            chain[-1] = chain[-1]._replace(activation=_ACTIVATIONS[func])
        elif func not in RESHAPES or result.shape[:1] != x.shape[:1]:
            return None
        x = result
    if outputs is not x or 2 * len(chain) != len(weights):
        return None
    for (
        weight,
        bias,
        activation,
    ) in chain:  # compiled code runs unseen, so the outputs are checked as well
        h = F.linear(h, weights[weight], weights[bias])
        h = activation.apply(h) if activation else h
    return chain if h.equal(outputs) else None


class _Dense(NamedTuple):
    weight: Tensor  # (K, D)
    bias: Tensor  # (K, 1)


class NoisyChain:
    """A chain under local reparameterisation:  z = m + √v·ε,  m = Wh + b,  v = var(W)·h² + var(b).

    It reads the weights' means and variances from the two rows of `moments`, and writes their gradients to those of
    `gradients`. Rows of data are held as columns, which makes the products faster.
    """

    def __init__(
        self, chain: Sequence[Link], layout: Layout, moments: Tensor, gradients: Tensor, draws: int
    ) -> None:
        sites = [layout.unflatten(flat) for flat in (*moments, *gradients)]
        self.layers = [
            (
                link.activation,
                [_Dense(part[link.weight], part[link.bias][:, None]) for part in sites],
            )
            for link in chain
        ]
        self.widths, self.draws = [layout[link.bias][0] for link in chain], draws
        self.kept: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        """(draws, N, K) outputs, with noise for each draw and row."""
        h = x.reshape(x.shape[0], -1).T
        noise = half_noise(sum(self.widths), self.draws * x.shape[0], x).split_with_sizes(
            self.widths
        )
        for (activation, (means, variances, _, _)), slope in zip(self.layers, noise, strict=True):
            mean, squares = torch.addmm(means.bias, means.weight, h), h * h
            spread = torch.addmm(variances.bias, variances.weight, squares)
            if self.draws > 1 and not self.kept:  # all the draws share the first layer's products
                mean, spread = mean.repeat(1, self.draws), spread.repeat(1, self.draws)
            z = mean.addcmul_(
                spread, slope.mul_(spread.rsqrt()), value=2
            )  # the slope is now ∂z/∂v = ε / 2√v
            self.kept.append((h, squares, slope, z))
            h = activation.apply(z) if activation else z
        return h.view(h.shape[0], self.draws, -1).permute(1, 2, 0)

    def backward(self, by_outputs: Tensor, add: bool) -> None:
        """Carry a loss's gradient in the last `forward`'s outputs back, and write it or `add` it."""
        by_z = by_outputs.permute(2, 0, 1).flatten(1)
        ones = by_z.new_ones(by_z.shape[1], 1)
        for activation, (means, variances, by_means, by_variances) in reversed(self.layers):
            h, squares, slope, z = self.kept.pop()
            by_mean = activation.slope(z).mul_(by_z) if activation else by_z
            by_spread = slope.mul_(by_mean)
            if self.kept:
                by_z = (means.weight.T @ by_mean).addcmul_(
                    h, variances.weight.T @ by_spread, value=2
                )
            elif self.draws > 1:
                by_mean, by_spread = (
                    part.unflatten(1, (self.draws, -1)).sum(1) for part in (by_mean, by_spread)
                )
                ones = ones[: h.shape[1]]
            for (by_weight, by_bias), by_sum, inputs in (
                (by_variances, by_spread, squares),
                (by_means, by_mean, h),
            ):
                by_weight.addmm_(by_sum, inputs.T, beta=int(add))
                by_bias.addmm_(by_sum, ones, beta=int(add))


def half_noise(units: int, columns: int, like: Tensor) -> Tensor:
    """ε / 2. Columns come in antithetic pairs, which halves the cost and leaves their sums unbiased."""
    noise = like.new_empty(units, (columns + 1) // 2).normal_(0, 0.5)
    return torch.cat([noise, -noise[:, : columns // 2]], 1)
