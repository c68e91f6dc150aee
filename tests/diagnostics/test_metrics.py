import math

import numpy as np
import pytest
import torch

from bayes_cl.diagnostics import metrics

NAN = math.nan


def test_one_task_has_nothing_to_forget():
    assert math.isnan(metrics.forgetting([[0.9]]))
    assert math.isnan(metrics.backward_transfer([[0.9]]))


@pytest.mark.parametrize(
    ("matrix", "forgetting", "transfer"),
    [
        ([[0.9, NAN], [0.6, 0.8]], 0.3, -0.3),
        ([[0.6, NAN], [0.9, 0.8]], -0.3, 0.3),  # the last row is no part of the maximum
        # Task 0 peaks after task 1: it forgets 0.9 − 0.5, but transfers 0.5 − 0.7.
        ([[0.7, NAN, NAN], [0.9, 0.8, NAN], [0.5, 0.7, 1.0]], (0.4 + 0.1) / 2, (-0.2 - 0.1) / 2),
        # A score from before a task was learnt is not something that can be forgotten.
        ([[0.7, 1.0, 1.0], [0.7, 0.8, 1.0], [0.7, 0.8, 0.1]], 0.0, 0.0),
    ],
)
def test_forgetting_and_transfer_equal_values_worked_on_paper(matrix, forgetting, transfer):
    assert metrics.forgetting(matrix) == pytest.approx(forgetting)
    assert metrics.backward_transfer(matrix) == pytest.approx(transfer)


def test_accuracy_ece_and_rmse_equal_values_worked_on_paper():
    probs, y = [[0.9, 0.1], [0.1, 0.9], [0.62, 0.38], [0.0, 1.0]], [0, 0, 0, 1]
    assert metrics.accuracy(probs, y) == 0.75
    assert metrics.ece(probs, y) == pytest.approx((2 * 0.4 + 0.38 + 0) / 4)
    assert metrics.ece(torch.tensor(probs), y) == pytest.approx(metrics.ece(probs, y))
    assert metrics.auroc([1, 2], [2, 3, 0]) == (1.5 + 2 + 0) / 6
    # No broadcasting.
    assert metrics.rmse([[1.0], [5.0]], [4.0, 1.0]) == pytest.approx(math.sqrt(12.5))


def test_intervals_of_a_calibrated_normal_have_their_coverage():
    generator, rows = np.random.default_rng(0), 10_000
    std = generator.uniform(1, 3, rows)
    count, expected, observed = metrics.interval_bins(
        np.ones(rows), std, generator.normal(1, std)
    ).T
    assert observed / count == pytest.approx(expected / count, abs=4 * 0.5 / math.sqrt(rows))
