import numpy as np
from scipy import stats

from bayes_cl.export import arviz_seam


def test_density_of_normal_draws():
    grid, heights = arviz_seam.density(np.random.default_rng(0).normal(size=20_000))
    assert np.abs(heights - stats.norm.pdf(grid)).max() < 0.03
