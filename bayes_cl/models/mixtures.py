"""The ways to average a likelihood over a posterior: by its draws, or by linearising."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.memory import require_memory
from bayes_cl.models.base import Model, Moments, NetworkModel, count_draws, one_draw
from bayes_cl.models.networks.curvature import linearise, linearised_outputs, rows_at_once
from bayes_cl.models.networks.likelihoods import shaped_like
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import Head, Task

_VALUES_AT_ONCE = 2**22
_FLATTENING = (
    0.75  # chosen on validation rows of MNIST and Fashion-MNIST, each the other's outsider
)
_USUAL_ROWS = 128
_MOST_OUTPUTS = 1000  # of a row; the covariance of more is too dear to take at every update


class Sampled:
    """A mixture over draws of the sites. The particles themselves are the draws."""

    def __init__(
        self, model: Model, posterior: Posterior, task: Task, method: str, draws: int
    ) -> None:
        self.model = model
        if method == "mean":
            self.theta = one_draw(posterior.mean)
        elif isinstance(posterior, Gaussian):
            posterior = posterior.split(model.layout([task]))[0]
            half = posterior.sample(math.ceil(draws / 2))  # mirrored, so that their mean is exact
            self.theta = {
                name: torch.cat([value, 2 * posterior.loc[name] - value])
                for name, value in half.items()
            }
        else:
            if posterior.fixed and model.network:  # the fixed layers then run once, not S times
                self.model = model.network.restricted(
                    lambda name: name in posterior.values, posterior.fixed
                )
            self.theta = posterior.take(torch.arange(len(posterior))) | posterior.values
        log_weights = _uniform(count_draws(self.theta))
        if isinstance(posterior, Particles) and method != "mean":
            log_weights = posterior.log_weights.double().log_softmax(0)
        shapes = {name: values.shape[1:] for name, values in self.theta.items()}
        unseen_groups = not self.model.layout([task]).items() <= shapes.items()
        if len(log_weights) == 1 and (unseen_groups or model.schema([task]).local):
            self.theta = {
                name: one.expand(draws, *shapes[name]) for name, one in self.theta.items()
            }
            log_weights = _uniform(draws)
        if unseen_groups:
            self.theta = self.model.sample_prior(self.theta, [task], len(log_weights))
        self.log_weights = log_weights
        self.rows = _rows_for(self.model, task, len(self.log_weights))
        # Moments hold every draw's outputs at once, but a density needs them only in turn.
        self.density_rows = model.chunk_size(len(log_weights)) if model.is_neural else self.rows

    def moments(self, batch: Task) -> Moments:
        return self.model.moments(self.theta, batch)

    def log_likelihood(self, batch: Task) -> Tensor:
        return self.model.log_weights(self.theta, batch)

    def simulate(self, batch: Task, indices: Tensor) -> Tensor:
        """(len(indices), N, …): an observation from each of these components."""
        return self.model.simulate(self._take(indices), batch)

    def jointly(self, batch: Task, indices: Tensor, seed: int, noise: bool) -> Tensor:
        """As `simulate`, with one θ for all the rows of a draw, in any batch that has this seed.

        Without `noise`, the observation's mean under that θ.
        """
        if noise:
            return self.simulate(batch, indices)
        return self.model.moments(self._take(indices), batch).mean

    def _take(self, indices: Tensor) -> Sites:
        return {name: values[indices] for name, values in self.theta.items()}


class Linearised:
    """Outputs are N(f(μ), JΣJᵀ). Under Gaussian noise they are integrated out, and else drawn."""

    def __init__(
        self, model: Model, posterior: Posterior, task: Task, method: str, draws: int
    ) -> None:
        if model.network is None or not isinstance(posterior, Gaussian):
            raise InputError(
                f'{method} predictions need a module and a Gaussian posterior; use "sampled"'
            )
        self.model = network = model.network
        self.posterior = posterior
        self.likelihood = network.likelihood
        self.noise = self.likelihood.gaussian_noise
        count = 1 if self.noise and not self.likelihood.sites else 2 * math.ceil(draws / 2)
        quantiles = torch.special.ndtri((torch.arange(count) + 0.5) / count)
        self.theta: Sites = {}
        for name in self.likelihood.sites:  # a Latin hypercube over their marginals
            loc = posterior.loc[name]
            normals = quantiles[torch.randperm(count)] if self.theta else quantiles
            self.theta[name] = loc + posterior.variance[name].sqrt() * normals.to(loc)
        outputs = network.forward(posterior.loc, task.peek(1).inputs, task.head)
        require_memory(
            f"the covariance of one row's {outputs.numel():,} outputs",
            8 * outputs.numel() ** 2,
            'predict with method="sampled"',
        )
        half = torch.randn(count // 2, outputs.shape[1]).to(outputs)
        self.normals = torch.cat([half, -half])  # shared by all rows, so chunking changes nothing
        self.log_weights = _uniform(count)
        self.rows = rows_at_once(network, task, posterior.structure)
        self.rows = self.density_rows = min(self.rows, _rows_for(network, task, count))

    def moments(self, batch: Task) -> Moments:
        return self.moments_given(*linearise(self.model, self.posterior, batch), batch)

    def moments_given(self, mean: Tensor, covariance: Tensor, batch: Task) -> Moments:
        if self.noise is None:
            outputs = _draw(mean, covariance, self.normals)
            return self.likelihood.over(batch.y).moments(outputs, self.theta, batch.y)
        spread = shaped_like(covariance.diagonal(dim1=-2, dim2=-1), batch.y)
        return self.likelihood.moments(mean[None], self.theta, batch.y)._replace(spread=spread)

    def log_likelihood(self, batch: Task) -> Tensor:
        mean, covariance = linearise(self.model, self.posterior, batch)
        if self.noise is None:
            outputs = _draw(mean, covariance, self.normals)
            return self.likelihood.over(batch.y).log_prob(outputs, self.theta, batch.y)
        values, vectors = torch.linalg.eigh(covariance)
        residuals = torch.einsum("nk,nkj->nj", self.likelihood.observed(batch.y) - mean, vectors)
        variance = values.clamp_min(0)[None] + self.noise.sd(mean, self.theta).square()
        return -(residuals.square() / variance + (2 * math.pi * variance).log()).sum(-1) / 2

    def simulate(self, batch: Task, indices: Tensor) -> Tensor:
        mean, covariance = linearise(self.model, self.posterior, batch)
        outputs = _draw(mean, covariance, torch.randn(len(indices), *mean.shape).to(mean))
        return self._outcomes(outputs, batch, indices, noise=True)

    def jointly(self, batch: Task, indices: Tensor, seed: int, noise: bool) -> Tensor:
        weights = self.posterior.split(self.model.weights(batch.head))[0]
        parts = indices.split(max(_VALUES_AT_ONCE // weights.layout.size, 1))
        with seeded(seed):
            outputs = [
                linearised_outputs(self.model, weights.loc, weights.sample(len(part)), batch)
                for part in parts
            ]
        return self._outcomes(torch.cat(outputs), batch, indices, noise)

    def _outcomes(self, outputs: Tensor, batch: Task, indices: Tensor, noise: bool) -> Tensor:
        theta = {name: values[indices] for name, values in self.theta.items()}
        likelihood = self.likelihood.over(batch.y)
        if not noise:
            return likelihood.moments(outputs, theta, batch.y).mean
        return likelihood.distribution(outputs, theta).sample().reshape(-1, *batch.y.shape)


class PlugIn:
    """A classifier's probabilities p at the mode, with the concentration of its linearisation.

    Where classes are nearly separable the likelihood is one-sided, and a Gaussian at the mode puts
    mass on the side that the data rule out. Averaging over it is then underconfident. Under a
    Dirichlet over the probabilities, those at the logits' mode are exactly the mean (MacKay, 1998).

    An outcome's variance is p(1 − p), and the model's share of it is the one in the linearisation.
    """

    def __init__(
        self, model: Model, posterior: Posterior, task: Task, method: str, draws: int
    ) -> None:
        self.linearised = Linearised(model, posterior, task, method, draws)
        self.mode = Sampled(model, posterior, task, "mean", draws)
        if self.mode.moments(task.peek(1)).probs is None:
            raise InputError(f'{method} predictions are for classifiers; use "linearised"')
        self.log_weights = self.mode.log_weights
        self.rows = self.density_rows = self.linearised.rows

    def moments(self, batch: Task) -> Moments:
        return _shared_out(self.mode.moments(batch), self.linearised.moments(batch))

    def log_likelihood(self, batch: Task) -> Tensor:
        return self.mode.log_likelihood(batch)

    def simulate(self, batch: Task, indices: Tensor) -> Tensor:
        return self.mode.simulate(batch, indices)

    def jointly(self, batch: Task, indices: Tensor, seed: int, noise: bool) -> Tensor:
        """Labels follow the mode's probabilities, but functions need the linearisation's spread."""
        if noise:
            return self.simulate(batch, indices)
        own = torch.arange(len(indices)) % len(self.linearised.log_weights)
        return self.linearised.jointly(batch, own, seed, noise)


class Moderated(PlugIn):
    """As `PlugIn`, but flatter for a row whose logits f have more than their usual variance v₀:

        p = softmax(f / max(1, v / v₀)^¾)

    v₀ is that of the training rows, on which the mode is calibrated. Far from them a ReLU network's
    f grows as √v, so any power above ½ takes p to uniform. The most probable class stays the same.
    """

    def moments(self, batch: Task) -> Moments:
        own = self.linearised
        mean, covariance = linearise(own.model, own.posterior, batch)
        outputs = self._flattened(mean, covariance, batch)
        mode = own.likelihood.over(batch.y).moments(outputs, self.mode.theta, batch.y)
        return _shared_out(mode, own.moments_given(mean, covariance, batch))

    def log_likelihood(self, batch: Task) -> Tensor:
        likelihood = self.linearised.likelihood.over(batch.y)
        return likelihood.log_prob(self._outputs(batch), self.mode.theta, batch.y)

    def simulate(self, batch: Task, indices: Tensor) -> Tensor:
        likelihood = self.linearised.likelihood.over(batch.y)
        draws = likelihood.distribution(self._outputs(batch), self.mode.theta).sample(indices.shape)
        return draws.reshape(-1, *batch.y.shape)

    def _outputs(self, batch: Task) -> Tensor:
        own = self.linearised
        return self._flattened(*linearise(own.model, own.posterior, batch), batch)

    def _flattened(self, mean: Tensor, covariance: Tensor, batch: Task) -> Tensor:
        own = self.linearised
        usual = _usual_variance(own.posterior, batch.head)[0]
        excess = (_log_variance(own.model, covariance) - usual).nan_to_num().clamp_min(0)
        return (mean * (-_FLATTENING * excess).exp()[:, None])[None]


def with_usual_variance(
    network: NetworkModel, posterior: Gaussian, prior: Gaussian, tasks: Sequence[Task]
) -> Gaussian:
    """With each head's v₀ for `Moderated`: the mean, by rows, of each task's median log v."""
    update = prior.state.get("updates", 0) + 1
    state = {"updates": update}
    for task in (task for task in tasks if network.count_outputs(task) <= _MOST_OUTPUTS):
        count = min(_USUAL_ROWS, rows_at_once(network, task, posterior.structure))
        covariance = linearise(network, posterior, next(task.batches(count, shuffle=True)))[1]
        usual = float(_log_variance(network, covariance).median())
        earlier, rows = _usual_variance(prior, task.head)
        if rows:
            usual += (earlier - usual) * rows / (rows + len(task))
        own = {"update": update, "log variance": usual, "rows": rows + len(task)}
        state |= {f"{task.head}/{name}": value for name, value in own.items()}
    return replace(posterior, state={**posterior.state, **state})


def _usual_variance(posterior: Gaussian, head: Head) -> tuple[float, float]:
    """log v₀, and the rows behind it. It is lost once another head's task has moved the body."""
    state = posterior.state
    if state.get(f"{head}/update") != state.get("updates", 0):
        return math.inf, 0
    return state[f"{head}/log variance"], state[f"{head}/rows"]


def _log_variance(network: NetworkModel, covariance: Tensor) -> Tensor:
    """(N,): that of a logit, on average. A softmax ignores what they all share."""
    variance = covariance.diagonal(dim1=1, dim2=2).mean(1)
    return (variance - network.likelihood.softmax * covariance.mean((1, 2))).clamp_min(1e-30).log()


def _shared_out(mode: Moments, drawn: Moments) -> Moments:
    """The first's variance, of which the model has the share that it has in the second."""
    spread = drawn.mean.var(0, correction=0)
    share = (spread / (spread + drawn.noise.mean(0))).nan_to_num(0)
    return mode._replace(noise=(1 - share) * mode.noise, spread=share * mode.noise[0])


MIXTURES: dict[str, type[Sampled | Linearised | PlugIn]] = {
    "sampled": Sampled,
    "linearised": Linearised,
    "plug-in": PlugIn,
    "moderated": Moderated,
    "mean": Sampled,
}


def information_share(mixture: Sampled | Linearised | PlugIn, batch: Task) -> Tensor:
    """(N, …): the share of a label's entropy that knowing the sites would remove.

    1 − E[H(p_θ)] / H(E[p_θ])
    """
    mixture = mixture.linearised if isinstance(mixture, PlugIn) else mixture
    probs = mixture.moments(batch).probs
    assert probs is not None
    weights = mixture.log_weights.exp().to(probs)
    total = torch.special.entr(torch.tensordot(weights, probs, 1)).sum(-1)
    noise = torch.tensordot(weights, torch.special.entr(probs).sum(-1), 1)
    return (1 - noise / total).nan_to_num(0).clamp(0, 1)


def _uniform(count: int) -> Tensor:
    return torch.full((count,), -math.log(count), dtype=torch.float64)


def _rows_for(model: Model, task: Task, draws: int) -> int:
    """How many rows to take at once, so that all the draws' outputs stay near 2²³ numbers."""
    outputs = model.network.count_outputs(task) if model.network else 1
    if model.is_neural:
        outputs = max(1, task.peek(1).y.numel())
    return max(1, min(model.chunk_size(draws), 2**23 // (draws * outputs)))


def _draw(mean: Tensor, covariance: Tensor, normals: Tensor) -> Tensor:
    """(S, N, K), from normals (S, N, K), or (S, K) that all the rows share."""
    trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1).double()[:, None, None]
    jitter = (1e-6 * trace + 1e-30) * torch.eye(mean.shape[1]).to(trace)
    root = torch.linalg.cholesky(covariance + jitter).to(mean)
    return mean + torch.einsum(
        "nkj,sj->snk" if normals.dim() == 2 else "nkj,snj->snk", root, normals
    )
