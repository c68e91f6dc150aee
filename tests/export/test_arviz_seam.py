import numpy as np
import pytest
from scipy import stats

from bayes_cl.export import arviz_seam


@pytest.mark.parametrize("k", [0.2, 0.5, 0.9])
def test_pareto_k_recovers_the_tail_of_pareto_ratios(k):
    quantiles = (np.arange(4000) + 0.5) / 4000
    assert arviz_seam.pareto_k(-k * np.log(quantiles)) == pytest.approx(k, abs=0.05)


def test_pareto_k_of_ratios_that_are_constant_or_hopeless():
    noise = np.random.default_rng(0).normal(size=1000)
    assert arviz_seam.pareto_k(1e-6 * noise - 50) == -np.inf
    assert arviz_seam.pareto_k(1e4 * noise) > 1


def test_density_of_normal_draws():
    grid, heights = arviz_seam.density(np.random.default_rng(0).normal(size=20_000))
    assert np.abs(heights - stats.norm.pdf(grid)).max() < 0.03
