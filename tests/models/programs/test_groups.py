"""Groups that arrive. With known scales the hierarchy is Gaussian, and has a closed form."""

import numpy as np
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted
from torch.testing import assert_close

import bayes_cl as bcl

GROUP = np.array([0, 1, 1, 0, 2, 3, 1, 3, 4, 0, 4, 2])
Y = np.random.default_rng(0).normal(size=12) + GROUP
BATCHES = [
    {"group": GROUP[rows], "y": Y[rows], "groups": size}
    for rows, size in [(slice(0, 4), 2), (slice(4, 8), 4), (slice(8, 12), 5)]
]

# mu ~ N(0, 2²), each effect ~ N(mu, 1), and y ~ N(effect, 0.5²): the law of (mu, effects) given y.
PRIOR = 4 + torch.diag(torch.tensor([0.0, 1, 1, 1, 1, 1], dtype=torch.float64))
PICK = torch.eye(6, dtype=torch.float64)[GROUP + 1]
COVARIANCE = (PRIOR.inverse() + PICK.T @ PICK / 0.25).inverse()
MEAN = COVARIANCE @ PICK.T @ torch.tensor(Y) / 0.25


def hierarchy(ppl, centred, adjust=lambda effect: effect):
    def program(group, groups, y=None):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 2.0))
        with ppl.plate("groups", groups):
            if centred:
                effect = ppl.sample("effect", ppl.dist.Normal(mu, 1.0))
            else:
                effect = ppl.deterministic(
                    "effect", mu + ppl.sample("z", ppl.dist.Normal(0.0, 1.0))
                )
        with ppl.plate("rows", len(group)):
            ppl.sample("obs", ppl.dist.Normal(adjust(effect)[group], 0.5), obs=y)

    return ppl.model(program)


MODELS = {
    (id(ppl), centred): hierarchy(ppl, centred) for ppl in (PYRO, NUMPYRO) for centred in (0, 1)
}


@both_engines
@pytest.mark.parametrize("centred", [True, False])
def test_growing_a_site_equals_having_declared_it_whole(ppl, centred, tmp_path):
    model = MODELS[id(ppl), centred]
    fitted(model, *BATCHES[:2], coreset=bcl.coresets.Random(budget=3)).save(tmp_path / "learner")
    learner = bcl.Learner.load(tmp_path / "learner", model)
    learner.update(BATCHES[2])
    posterior = learner.posterior
    to_effects = torch.eye(6, dtype=torch.float64)
    to_effects[:, 0] += 0 if centred else torch.arange(6) > 0
    assert list(posterior.layout.values()) == [(), (5,)]
    assert_close(to_effects @ posterior.layout.flatten(posterior.loc), MEAN)
    assert_close(to_effects @ posterior.covariance() @ to_effects.T, COVARIANCE)

    unseen = learner.predict(group=[5, 0], groups=6, draws=20_000)
    variance = torch.stack([COVARIANCE[0, 0] + 1, COVARIANCE[1, 1]])
    assert_close(unseen.mean, MEAN[:2], atol=4 * (1.3 / 20_000) ** 0.5, rtol=0)
    assert_close(unseen.model_variance, variance, atol=0, rtol=4 * (4 / 20_000) ** 0.5)


@pytest.mark.parametrize(
    "ppl, scheme, tolerance",
    [
        (PYRO, bcl.ADF(), 0.03),  # four standard errors of the 20,000 draws that are judged
        (PYRO, bcl.VCL(covariance="full"), 0.1),
        (NUMPYRO, bcl.VCL(covariance="full"), 0.1),
        (PYRO, bcl.SMC(), 0.15),
        (PYRO, bcl.SMC(keep_data=False, particles=4000), 0.15),
        (NUMPYRO, bcl.SMC(), 0.15),
    ],
)
def test_every_scheme_grows_a_centred_site(ppl, scheme, tolerance):
    draws = fitted(MODELS[id(ppl), True], *BATCHES, scheme=scheme).sample(20_000)
    draws = torch.cat([draws["mu"][:, None], draws["effect"]], 1)
    sd = COVARIANCE.diagonal().sqrt()
    assert ((draws.mean(0) - MEAN) / sd).abs().max() < tolerance
    assert (draws.std(0) / sd - 1).abs().max() < tolerance


def test_a_point_estimate_grows_too_and_integrates_over_an_unseen_group():
    learner = fitted(MODELS[id(PYRO), True], *BATCHES, scheme=bcl.Joint())
    assert_close(learner.posterior.mean["effect"], MEAN[1:])
    unseen = learner.predict(group=[5], groups=6)
    assert float(unseen.model_variance) == pytest.approx(1, abs=4 * (2 / 1000) ** 0.5)


def test_a_site_grows_along_two_plates_with_data_about_its_groups():
    def program(row, column, level, columns, y=None):
        with PYRO.plate("columns", columns), PYRO.plate("levels", len(level)):
            cell = PYRO.sample("cell", PYRO.dist.Normal(level[:, None], 1.0))
        PYRO.sample("obs", PYRO.dist.Normal(cell[row, column], 1.0), obs=y)

    first = {
        "row": [0, 1, 1],
        "column": [0, 0, 0],
        "level": [1.0, 2.0],
        "columns": 1,
        "y": [3.0] * 3,
    }
    second = {"row": [2], "column": [1], "level": [1.0, 2.0, 5.0], "columns": 2, "y": [7.0]}
    learner = fitted(bcl.from_pyro(program), first, second, coreset=bcl.coresets.Random(1))
    assert_close(
        learner.posterior.mean["cell"], torch.tensor([[2, 1], [8 / 3, 2], [5, 6]]).double()
    )
    with pytest.raises(bcl.InputError, match="level may gain entries, but its earlier ones"):
        learner.update(second | {"level": [0.0, 2.0, 5.0, 1.0]})


@both_engines
def test_a_site_that_shrinks_and_an_index_past_its_plate_are_refused(ppl):
    learner = fitted(MODELS[id(ppl), False], *BATCHES[:2])
    for act in learner.update, learner.predict:
        with pytest.raises(bcl.InputError, match=r"'z' had shape \(4,\).*not shrink"):
            act(BATCHES[0])
        with pytest.raises(bcl.InputError, match=r"out of range.*groups=4"):
            act(BATCHES[2] | {"groups": 4})
    with pytest.raises(bcl.InputError, match="group has -1 in row 1"):
        learner.update(BATCHES[1] | {"group": [0, -1, 0, 0]})
    assert len(learner.history) == 2


def test_growth_that_changes_what_was_learnt_is_refused():
    centring = fitted(hierarchy(PYRO, True, lambda effect: effect - effect.mean()), BATCHES[0])
    with pytest.raises(bcl.InputError, match="earlier rows would depend on the new entries"):
        centring.update(BATCHES[1])

    def shares(faces, rolls):
        chances = PYRO.sample("chances", PYRO.dist.Dirichlet(torch.ones(faces)))
        PYRO.sample("obs", PYRO.dist.Categorical(chances), obs=rolls)

    die = fitted(bcl.from_pyro(shares), {"faces": 3, "rolls": [0, 1, 2, 2]})
    with pytest.raises(bcl.InputError, match="prior of site 'chances' changes"):
        die.update(faces=4, rolls=[3])
