import pytest
import torch
from torch.testing import assert_close

from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Kronecker, Layout, Particles
from bayes_cl.posteriors.particles import systematic_resample


def positive(size):
    root = torch.randn(size, size, dtype=torch.float64)
    return root @ root.T + torch.eye(size)


PRECISIONS = {
    "diagonal": lambda: Diagonal(torch.rand(8, dtype=torch.float64) + 0.5),
    "full": lambda: Full(positive(8)),
    "kronecker": lambda: Kronecker(positive(2), positive(4), damping=0.3),
    "kronecker without bias": lambda: Kronecker(positive(2), positive(4), bias=False),
}


@pytest.mark.parametrize("kind", PRECISIONS)
def test_each_structure_acts_as_its_dense_matrix(kind):
    precision = PRECISIONS[kind]()
    dense, vectors = precision.dense(), torch.randn(5, 8, dtype=torch.float64)
    root = precision.colour(torch.eye(8, dtype=torch.float64))
    assert_close(precision.matvec(vectors), vectors @ dense)
    assert_close(precision.solve(vectors), vectors @ dense.inverse())
    assert_close(root.T @ root, dense.inverse())
    assert_close(precision.logdet(), dense.logdet())
    assert_close(precision.diagonal(), dense.diagonal())
    assert_close(precision.variance(), dense.inverse().diagonal())
    assert_close(precision.scaled(3).dense(), 3 * dense)


def test_merging_is_exact_for_a_shared_factor_and_ignores_order():
    shared = positive(2)
    first, second = Kronecker(shared, positive(4), 0.1), Kronecker(3 * shared, positive(4))
    assert_close(first.merged(second).dense(), first.dense() + second.dense())
    third = Kronecker(positive(2), positive(4))
    assert_close(
        first.merged(second).merged(third).dense(), third.merged(second).merged(first).dense()
    )


@pytest.mark.parametrize("kind", ["diagonal", "full", "kronecker"])
def test_density_and_forgetting_match_the_dense_formulas(kind):
    layout, precision = Layout({"weight": (2, 3), "bias": (2,)}), PRECISIONS[kind]()
    loc, points = torch.randn(8, dtype=torch.float64), torch.randn(4, 8, dtype=torch.float64)
    gaussian = Gaussian.from_flat(layout, loc, precision)
    reference = torch.distributions.MultivariateNormal(loc, precision_matrix=precision.dense())
    assert_close(gaussian.log_prob(layout.unflatten(points)), reference.log_prob(points))

    origin = Gaussian.from_flat(layout, torch.ones_like(loc), Diagonal(torch.full_like(loc, 2.0)))
    theta = layout.unflatten(points)
    ratio = (
        gaussian.forget(0.7, origin).log_prob(theta)
        - 0.7 * gaussian.log_prob(theta)
        - 0.3 * origin.log_prob(theta)
    )
    assert_close(ratio, ratio[0].expand(4))


def test_a_site_outside_every_block_is_refused():
    with pytest.raises(ValueError, match="exactly one block"):
        Gaussian(
            {"a": torch.zeros(1), "b": torch.zeros(1)}, (Block(("a",), Diagonal(torch.ones(1))),)
        )


def test_systematic_resampling_is_within_one_of_each_expected_count():
    weights = torch.rand(30).softmax(0).index_fill(0, torch.tensor([0, 29]), 0)
    counts = systematic_resample(weights, 100).bincount(minlength=30)
    assert (counts - 100 * weights / weights.sum()).abs().max() < 1
    assert counts[0] == counts[29] == 0


def test_particle_moments_use_the_weights():
    particles = Particles({"a": torch.tensor([0.0, 4.0, 4.0])}, torch.tensor([6.0, 1.0, 1.0]).log())
    assert (float(particles.mean["a"]), float(particles.variance["a"])) == pytest.approx((1.0, 3.0))
    assert particles.distinct == 2
    assert particles.ess == pytest.approx(64 / 38)
