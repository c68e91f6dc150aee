import numpy as np
import pytest
import torch
from scipy import signal

from bayes_cl.export.arviz_seam import arviz
from bayes_cl.schemes.nuts import mixing


def autoregressive(correlation, draws=4000):
    noise = np.random.default_rng(0).normal(size=(4, draws, 1))
    return torch.tensor(signal.lfilter([1], [1, -correlation], noise, axis=1))


def test_the_ess_of_autoregressive_chains_is_known():
    # N (1 − ρ) / (1 + ρ).
    assert mixing.ess(autoregressive(0.5)) == pytest.approx(16000 / 3, rel=0.15)


@pytest.mark.parametrize(("shift", "stretch"), [(0, 1), (2, 1), (0, 3)])
def test_the_figures_are_those_of_arviz(shift, stretch):
    chains = autoregressive(0.7, 500)
    chains[0] = shift + stretch * chains[0]
    chains = chains.sinh()
    values = chains[..., 0].numpy()
    assert mixing.r_hat(chains) == pytest.approx(float(arviz().rhat(values)), abs=1e-3)
    tail = arviz().ess(values, method="tail", prob=(0.05, 0.95))
    theirs = [float(arviz().ess(values)), float(tail)]
    ours = [mixing.bulk_ess(chains), mixing.tail_ess(chains)]
    if (shift, stretch) == (0, 1):
        assert ours == pytest.approx(theirs, rel=0.05)
    else:  # where the sum of autocorrelations is cut then matters, but not to the verdict
        assert mixing.r_hat(chains) > 1.1
        assert max(min(ours), min(theirs)) < mixing.LEAST_ESS / 4


def test_chains_that_never_moved_fail():
    stuck = torch.ones(4, 100, 1)
    assert mixing.r_hat(stuck) > 2
    assert mixing.tail_ess(stuck) == 0


def test_the_error_of_an_sd_grows_with_the_kurtosis():
    """For n independent draws it is √((kurtosis − 1) / n) / 2, and an exponential's is 9."""
    draws = torch.empty(4, 25_000, 1).exponential_()
    with_constant = torch.cat([draws, torch.ones_like(draws)], 2)
    assert mixing.sd_error(with_constant) == pytest.approx((8 / 100_000) ** 0.5 / 2, rel=0.1)
