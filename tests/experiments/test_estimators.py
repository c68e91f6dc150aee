import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")


@parametrize_with_checks([bcl.ContinualClassifier(), bcl.ContinualRegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def line(rows=60):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, 2))
    return x, x @ [2.0, -1.0] + 0.5 + 0.3 * generator.normal(size=rows)


def blobs():
    x, y = make_blobs(90, centers=[[-2, 0], [2, 0], [0, 3]], cluster_std=0.5, random_state=0)
    return x, np.array(["ant", "bee", "cat"])[y]


def test_partial_fits_give_the_conjugate_predictive():
    x, y = line()
    regressor = bcl.ContinualRegressor(noise=0.3, prior_scale=2.0, normalize_y=False)
    for rows in np.array_split(np.arange(60), [1, 20]):
        regressor.partial_fit(x[rows], y[rows])
    design = np.c_[x, np.ones(60)]
    covariance = np.linalg.inv(design.T @ design / 0.3**2 + np.eye(3) / 2.0**2)
    mean, std = regressor.predict(x, return_std=True)
    np.testing.assert_allclose(mean, design @ covariance @ design.T @ y / 0.3**2, atol=1e-7)
    np.testing.assert_allclose(std**2, ((design @ covariance) * design).sum(1) + 0.3**2, atol=1e-7)


@pytest.mark.parametrize("noise", [None, 0.3])
def test_predictions_follow_the_units_of_y(noise):
    x, y = line()
    mean, std = bcl.ContinualRegressor(noise=noise).fit(x, y).predict(x, return_std=True)
    other = (
        bcl.ContinualRegressor(noise=noise and 1000 * noise)
        .fit(x, 1000 * y + 5e4)
        .predict(x, return_std=True)
    )
    np.testing.assert_allclose(other, [1000 * mean + 5e4, 1000 * std], rtol=1e-6)
    assert std.mean() == pytest.approx(0.3, rel=0.2)  # twice the sd of an estimate from 60 rows


@pytest.mark.parametrize(
    "scheme",
    [bcl.Laplace(), bcl.VCL(), bcl.ADF(), bcl.SMC(particles=200), bcl.OWM()],
    ids=lambda s: type(s).__name__,
)
def test_any_scheme_learns_and_pickles(scheme):
    x, y = blobs()
    classifier = (
        bcl.ContinualClassifier(scheme, random_state=0)
        .fit(x[:45], y[:45])
        .partial_fit(x[45:], y[45:])
    )
    assert classifier.score(x, y) > 0.95
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(classifier)).predict_proba(x), classifier.predict_proba(x)
    )


def test_hidden_layers_learn_what_a_line_cannot():
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = x[:, 0] * x[:, 1] > 0
    network = bcl.ContinualClassifier(bcl.Laplace(lr=0.03), hidden=(16,), random_state=0)
    assert (
        bcl.ContinualClassifier().fit(x, y).score(x, y) < 0.7 < 0.9 < network.fit(x, y).score(x, y)
    )


def test_uncertainty_falls_with_data():
    x, y = blobs()
    classifier = bcl.ContinualClassifier(random_state=0).partial_fit(
        x[:6], y[:6], classes=["cat", "ant", "bee"]
    )
    before = classifier.predict_proba(x, return_std=True)[1]
    after = classifier.partial_fit(x[6:], y[6:]).predict_proba(x, return_std=True)[1]
    assert after.shape == (90, 3)
    assert after.mean() < before.mean() / 2


def test_new_labels_take_their_sorted_places():
    x, y = blobs()
    classifier = bcl.ContinualClassifier(bcl.OWM())
    for label in ("cat", "ant", "bee"):
        classifier.partial_fit(x[y == label], y[y == label])
    assert classifier.classes_.tolist() == ["ant", "bee", "cat"]
    assert classifier.score(x, y) > 0.95


def test_a_label_that_an_own_model_cannot_take_is_refused_and_nothing_is_lost():
    x, y = blobs()
    model = bcl.from_module(torch.nn.Linear(2, 2), bcl.likelihoods.Categorical())
    classifier = bcl.ContinualClassifier(model=model).partial_fit(x[y != "cat"], y[y != "cat"])
    before = classifier.predict_proba(x)
    with pytest.raises(bcl.InputError, match="unknown label 'cat'"):
        classifier.partial_fit(x, y)
    np.testing.assert_array_equal(classifier.predict_proba(x), before)


def test_a_fit_that_fails_leaves_the_estimator_unfitted():
    x, y = line()
    regressor = bcl.ContinualRegressor(hidden=(0,))
    with pytest.raises(bcl.InputError, match="hidden"):
        regressor.fit(x, y)
    with pytest.raises(NotFittedError):
        regressor.predict(x)


def logistic(x, y=None):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def test_an_own_model_in_a_grid_search():
    x, y = blobs()
    x, y = pd.DataFrame(x[y != "cat"], columns=["a", "b"]), y[y != "cat"]
    pipeline = make_pipeline(
        StandardScaler(), bcl.ContinualClassifier(model=bcl.from_pyro(logistic), random_state=0)
    )
    grid = {"continualclassifier__scheme": [bcl.Laplace(), bcl.Laplace(covariance="diagonal")]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(x, y)
    assert search.best_score_ == 1
    probs, std = search.best_estimator_.predict_proba(x, return_std=True)
    assert probs.shape == std.shape == (60, 2)
