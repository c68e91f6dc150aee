"""Every row counts once, in each kind of past and from one kind to another."""

import dataclasses

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import conjugate, learn, linear_module, linear_tasks, moments
from torch import nn

import bayes_cl as bcl
from bayes_cl.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

TASKS = linear_tasks(4)
MODEL = linear_module()


@dataclasses.dataclass(frozen=True)
class Refit:
    """An exact scheme that keeps rows."""

    forgetting: float = 1.0

    @property
    def traits(self):
        return bcl.Traits(keeps_rows=True, forgetting=self.forgetting)

    def update(self, model, prior, tasks, seed, earlier=None):
        return bcl.Laplace().update(model, prior, tasks, seed)


SETTINGS = {
    "carried": (bcl.Laplace(), None),
    "held": (bcl.Laplace(), bcl.coresets.Random(5)),
    "kept": (Refit(), None),
    "kept and held": (Refit(), bcl.coresets.Random(budget=8)),
    "weighted": (bcl.Laplace(), bcl.coresets.Weighted()),
}


@pytest.mark.parametrize("second", SETTINGS)
@pytest.mark.parametrize("first", SETTINGS)
def test_a_stream_may_change_its_kind_of_past(first, second, tmp_path):
    scheme, coreset = SETTINGS[first]
    learn(MODEL, scheme, TASKS[:2], coreset=coreset).save(tmp_path / "learner")
    learner = bcl.Learner.load(tmp_path / "learner", MODEL, scheme)
    learner.scheme, learner.coreset = SETTINGS[second]
    for task in TASKS[2:]:
        learner.update(*task)
    torch.testing.assert_close(moments(learner.posterior), conjugate(TASKS)[:2])


def test_kept_rows_fade_exactly_and_then_go():
    learner = learn(MODEL, Refit(forgetting=0.05), TASKS)
    assert learner.stored == 60
    found = moments(learner.posterior)
    torch.testing.assert_close(found, conjugate(TASKS, [0.05**3, 0.05**2, 0.05, 1.0])[:2])
    learner.update(Task(*TASKS[0], weights=torch.zeros(20)))
    torch.testing.assert_close(
        moments(learner.posterior), conjugate(TASKS[1:], [0.05**3, 0.05**2, 0.05])[:2]
    )


def assert_near(values, mean, sd, ess=250):
    """Within four standard errors."""
    assert ((values.mean(0) - mean).abs() / sd).max() < 4 / ess**0.5
    assert (values.std(0) / sd - 1).abs().max() < 4 / (2 * ess) ** 0.5


def test_smc_fades_the_rows_of_a_head_that_it_samples_apart():
    net = bcl.MultiHead(nn.Identity(), lambda: nn.Linear(3, 1).double())
    model = bcl.from_module(net, bcl.likelihoods.Gaussian(0.5), 2.0)
    tasks = [(*TASKS[0], "old"), (*TASKS[1], "new")]
    values = learn(model, bcl.SMC(forgetting=0.25), tasks).posterior.values
    mean, covariance, _ = conjugate(TASKS[:1], [0.25])
    [weight] = [values[name] for name in values if "old" in name and "weight" in name]
    assert_near(weight[:, 0], mean[:3], covariance.diagonal().sqrt()[:3])


def test_a_sampler_goes_on_from_a_gaussian_while_groups_keep_arriving():
    def groups(group, size, y=None):
        with pyro.plate("groups", size):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    draws = {"effect": np.tile([[1.0, 3], [3, 3], [1, 5], [3, 5]], (5, 1))}  # N([2, 4], I)
    learner = bcl.Learner.from_draws(bcl.from_pyro(groups), draws, bcl.SMC())
    learner.update(group=np.array([0, 2]), size=3, y=np.array([0.0, 6]))
    learner.update(group=np.array([1, 3]), size=4, y=np.array([2.0, -2]))
    assert_near(learner.posterior.values["effect"], torch.tensor([1, 3, 3, -1]), 0.5**0.5)


def test_a_wrapper_that_hides_a_samplers_traits_is_told():
    class Wrapper:
        def update(self, *arguments):
            return bcl.SMC(particles=50).update(*arguments)

    first, second = learn(MODEL, Wrapper(), TASKS[:2]).history
    assert not first.warnings and [doubt.kind for doubt in second.warnings] == ["rows not kept"]
