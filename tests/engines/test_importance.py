import numpy as np
import pytest

from bayes_cl.engines.importance import pareto_k


@pytest.mark.parametrize("k", [0.2, 0.5, 0.9])
def test_pareto_k_recovers_the_tail_of_pareto_ratios(k):
    quantiles = (np.arange(4000) + 0.5) / 4000
    assert pareto_k(-k * np.log(quantiles)) == pytest.approx(k, abs=0.05)


def test_pareto_k_of_ratios_that_are_constant_or_hopeless():
    noise = np.random.default_rng(0).normal(size=1000)
    assert pareto_k(1e-6 * noise - 50) == -np.inf
    assert pareto_k(1e4 * noise) > 1
