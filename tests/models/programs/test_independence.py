"""A program whose rows read each other changes with how the data are cut, and must be refused."""

import numpy as np
import pytest
from engines_alike import NUMPYRO, PYRO, both_engines, fitted

import bayes_cl as bcl

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 10, 40)
Y = 2 * X + RANDOM.normal(size=40)

DEPENDENT = {
    "max": lambda xp, x, y: x / x.max(),
    "min": lambda xp, x, y: x - x.min(),
    "mean of y": lambda xp, x, y: x + y.mean(),
    "cumsum": lambda xp, x, y: x.cumsum(0),
    "trend": lambda xp, x, y: xp.arange(len(x)),
    "lag": lambda xp, x, y: xp.concatenate([0 * y[:1], y[:-1]]),
    "length": lambda xp, x, y: x / len(x),
    "late rows": lambda xp, x, y: x * (xp.arange(len(x)) < 36),
}


def model(ppl, feature, summed=False):
    def program(x, y=None):
        normal = ppl.dist.Normal(
            ppl.sample("b", ppl.dist.Normal(0.0, 10.0)) * feature(ppl.xp, x, y), 1.0
        )
        if summed:
            ppl.factor("fit", normal.log_prob(y).sum())
        else:
            ppl.sample("fit", normal, obs=y)

    return ppl.model(program)


@pytest.mark.parametrize("name", DEPENDENT)
@pytest.mark.parametrize("summed", [False, True])
def test_rows_that_read_each_other_are_refused_with_the_remedy(name, summed):
    with pytest.raises(bcl.InputError, match=r"'fit'.*other rows.*time or the lags as data"):
        fitted(model(PYRO, DEPENDENT[name], summed), {"x": X, "y": Y})


@pytest.mark.parametrize("name, summed", [("max", False), ("lag", False), ("trend", True)])
def test_padding_hides_nothing(name, summed):
    with pytest.raises(bcl.InputError, match=r"'fit'.*other rows"):
        fitted(model(NUMPYRO, DEPENDENT[name], summed), {"x": X, "y": Y})


@pytest.mark.parametrize("name", ["max", "min", "mean of y", "cumsum", "trend", "length"])
@pytest.mark.parametrize("rows", [[0], [0, 0, 0, 0]])
def test_a_batch_too_dull_to_show_it_is_no_excuse(name, rows):
    with pytest.raises(bcl.InputError, match="other rows"):
        fitted(model(PYRO, DEPENDENT[name]), {"x": X[rows], "y": Y[rows]})


def test_a_later_batch_is_checked_once_the_rows_have_doubled():
    clipped = model(PYRO, lambda xp, x, y: x / x.max().clamp_min(10))
    learner = fitted(clipped, {"x": X, "y": Y})
    with pytest.raises(bcl.InputError, match="other rows"):
        learner.update(x=2 * X, y=Y)


@both_engines
def test_a_prior_that_reads_the_data_is_refused(ppl):
    def program(y):
        level = ppl.sample("level", ppl.dist.Normal(y.max(), 1.0))
        ppl.sample("obs", ppl.dist.Normal(level, 1.0), obs=y)

    with pytest.raises(bcl.InputError, match="prior of site 'level' depends on the data"):
        fitted(ppl.model(program), {"y": Y})


def test_no_message_recommends_a_scan():
    from numpyro.contrib.control_flow import scan

    def program(y):
        scan(lambda carry, value: (carry, value), 0.0, y)

    with pytest.raises(bcl.InputError, match="lags") as refusal:
        fitted(bcl.from_numpyro(program), {"y": Y})
    assert "lax" not in str(refusal.value)
