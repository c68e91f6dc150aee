"""Time to equal accuracy on a logistic regression: SMC beside BlackJAX's adaptive tempered SMC.

The times include compilation.

Both use Hamiltonian moves and aim at half the ESS. BlackJAX does not tune its moves, so it is given
the true posterior variances as its metric and tried with several numbers of moves.
"""

import time

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pyro
import pyro.distributions as dist
import torch

import bayes_cl as bcl

ROWS = 500
WIDTH = 10
PARTICLES = 1000
torch.manual_seed(0)
X = torch.randn(ROWS, WIDTH) + 0.5 * torch.randn(ROWS, 1)
Y = torch.bernoulli((X @ torch.randn(WIDTH) / 2).sigmoid())


def program(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([WIDTH]).to_event(1))
    pyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def truth():
    """By importance sampling from a widened Laplace approximation."""
    learner = bcl.Learner(bcl.from_pyro(program), bcl.Laplace())
    learner.update(X, Y)
    proposal = dist.MultivariateNormal(
        learner.posterior.loc["weights"], 1.3 * learner.posterior.covariance().float()
    )
    draws = proposal.sample((100_000,))
    log_joint = dist.Bernoulli(logits=draws @ X.T).log_prob(Y).sum(1) - draws.square().sum(1) / 2
    weights = (log_joint - proposal.log_prob(draws)).softmax(0)
    return (weights @ draws).numpy(), (weights @ (draws - weights @ draws).square()).sqrt().numpy()


def ours(seed):
    learner = bcl.Learner(bcl.from_pyro(program), bcl.SMC(particles=PARTICLES), seed=seed)
    learner.update(X, Y)
    return learner.posterior.mean["weights"].numpy()


def peer(seed, moves):
    x = jnp.asarray(X.numpy())
    y = jnp.asarray(Y.numpy())
    settings = {
        "step_size": 0.4,
        "inverse_mass_matrix": jnp.asarray(SD**2),
        "num_integration_steps": 5,
    }
    smc = blackjax.adaptive_tempered_smc(
        lambda weights: -weights @ weights / 2,
        lambda weights: jax.nn.log_sigmoid((2 * y - 1) * (x @ weights)).sum(),
        blackjax.hmc.build_kernel(),
        blackjax.hmc.init,
        blackjax.smc.extend_params(settings),
        blackjax.smc.resampling.systematic,
        target_ess=0.5,
        num_mcmc_steps=moves,
    )
    first, *keys = jax.random.split(jax.random.key(seed), 100)
    state = smc.init(jax.random.normal(first, (PARTICLES, WIDTH)))
    step = jax.jit(smc.step)
    while state.tempering_param < 1:
        state, _ = step(keys.pop(), state)
    return np.asarray(state.weights @ state.particles)


MEAN, SD = truth()
runs = {"ours": ours} | {
    f"BlackJAX, {moves} moves": lambda seed, m=moves: peer(seed, m) for moves in (1, 2, 4)
}
for name, run in runs.items():
    began = time.perf_counter()
    errors = np.array([(run(seed) - MEAN) / SD for seed in range(4)])
    print(
        f"{name:18} {(time.perf_counter() - began) / 4:5.2f} s, means off by "
        f"{np.sqrt((errors**2).mean()):.3f} sd"
    )
