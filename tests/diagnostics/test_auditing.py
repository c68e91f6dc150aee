"""The audit must find planted faults, clear exact schemes, and distrust a broken reference."""

import dataclasses
import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import bayes_cl as bcl
from bayes_cl.diagnostics.auditing import gaps
from bayes_cl.engines import nuts
from bayes_cl.posteriors import Gaussian

EXACT = "exact posterior"
RANDOM = np.random.default_rng(0)
X = np.stack([np.ones(48), RANDOM.normal(3, 0.45, 48)], 1)
Y = X @ [1.0, 0.5] + 0.5 * RANDOM.normal(size=48)
TASKS = [(X[rows], Y[rows]) for rows in np.split(np.arange(48), 3)]
PRECISION = X.T @ X / 0.25 + np.eye(2) / 25
MODULE = bcl.from_module(
    torch.nn.Linear(2, 1, bias=False).double(), bcl.likelihoods.Gaussian(0.5), prior_scale=5.0
)


@dataclasses.dataclass(frozen=True)
class DropsPrior:
    """Exact, except that on the second task it starts from nothing."""

    def update(self, model, prior, tasks, seed):
        faulty = len(tasks[0]) == 16 and np.array_equal(tasks[0].y.flatten(), TASKS[1][1])
        return bcl.Laplace().update(model, Gaussian() if faulty else prior, tasks, seed)


class Narrow:
    def update(self, model, prior, tasks, seed):
        exact, info = bcl.Laplace().update(model, prior, tasks, seed)
        return Gaussian.from_flat(
            exact.layout, exact.layout.flatten(exact.loc), exact.blocks[0][1].scaled(25)
        ), info


def pick(result, scheme, source, metric, task=None):
    rows = result.frame.query("scheme == @scheme and source == @source and metric == @metric")
    rows = rows if task is None else rows[rows.after_task == task]
    assert len(rows)
    return rows


def value(*arguments):
    return pick(*arguments).value.item()


@pytest.fixture(scope="module")
def conjugate():
    schemes = {
        "laplace": bcl.Laplace(covariance="full"),
        "diagonal": bcl.Laplace(covariance="diagonal"),
    }
    schemes |= {
        "drops": DropsPrior(),
        "narrow": Narrow(),
        "point": bcl.FineTune(),
        "kept": "laplace+random:3",
    }
    return bcl.audit(MODULE, schemes, TASKS, orders=2)


@pytest.mark.parametrize("scheme", ["laplace", "kept"])
def test_full_laplace_on_a_conjugate_model_sits_at_the_noise_floor(conjugate, scheme):
    rows = conjugate.frame.query(
        "scheme == @scheme and metric not in ['pareto_k', 'log_evidence', 'forgetting']"
    )
    assert set(rows.source) == {"total", "step", "inherited", "family", "order", "reordered"}
    assert ((rows.value - rows.metric.str.endswith("ratio")).abs() <= rows.noise_floor).all()
    assert rows.noise_floor.max() < 1e-6
    assert "at the noise floor" in conjugate.findings[scheme]
    assert set(conjugate.references.method) == {"closed form"}


def test_the_closed_form_has_the_marginal_likelihood(conjugate):
    expected = stats.multivariate_normal(cov=25 * X @ X.T + 0.25 * np.eye(48)).logpdf(Y)
    assert value(conjugate, EXACT, "model", "log_evidence", 2) == pytest.approx(expected, abs=1e-8)


def test_mean_field_shows_the_analytic_sd_ratio_and_is_put_down_to_the_family(conjugate):
    correlation = -PRECISION[0, 1] / np.sqrt(PRECISION[0, 0] * PRECISION[1, 1])
    ratio = np.sqrt(1 - correlation**2)
    for source in ("total", "family"):
        assert pick(conjugate, "diagonal", source, "sd_ratio", 2).value.tolist() == pytest.approx(
            [ratio] * 2
        )
    assert value(conjugate, "diagonal", "total", "correlation_error", 2) == pytest.approx(
        -correlation
    )
    assert (
        f"is {1 / ratio:.1f}× too small; most of it is the mean-field family"
        in conjugate.findings["diagonal"]
    )
    assert "Task order matters" in conjugate.findings["diagonal"]


def test_a_dropped_prior_is_step_error_and_then_inherited_error(conjugate):
    step, inherited, family = (
        pick(conjugate, "drops", source, "distance").value.tolist()
        for source in ("step", "inherited", "family")
    )
    assert step[1] > 0.3 and inherited[2] > 0.15
    assert max(step[0], step[2], inherited[0], inherited[1], *family) < 1e-6
    assert "mostly inherited" in conjugate.findings["drops"]
    assert "family" not in conjugate.findings["drops"]


def test_pareto_k_flags_a_narrow_guide_and_no_scheme_is_judged_by_r_hat(conjugate):
    narrow = pick(conjugate, "narrow", "step", "pareto_k")
    assert narrow.value.min() > 0.7
    assert set(narrow.subject) == {"previous posterior × new likelihood"}
    assert "Pareto k̂" in conjugate.findings["narrow"]
    assert "mean-field" not in conjugate.findings["narrow"]
    assert pick(conjugate, "laplace", "step", "pareto_k").value.max() < 0.5
    assert not any("R-hat" in conjugate.findings[name] for name in conjugate.schemes)


def test_a_point_is_called_one_and_has_no_step(conjugate):
    assert "single point" in conjugate.findings["point"]
    assert not {"step", "inherited"} & set(conjugate.frame.query("scheme == 'point'").source)


def test_what_the_exact_posterior_forgets_is_put_down_to_the_model():
    (x, y), (later_x, later_y) = TASKS[:2]
    result = bcl.audit(MODULE, ["laplace"], [(x, y), (later_x, later_y + 1)], orders=1)

    def score(seen_x, seen_y):
        covariance = np.linalg.inv(seen_x.T @ seen_x / 0.25 + np.eye(2) / 25)
        sd = np.sqrt(0.25 + (x @ covariance * x).sum(1))
        return stats.norm(x @ covariance @ seen_x.T @ seen_y / 0.25, sd).logpdf(y).mean()

    expected = score(x, y) - score(X[:32], np.r_[y, later_y + 1])
    assert value(result, EXACT, "model", "forgetting") == pytest.approx(expected, abs=0.005)
    assert "Even the exact posterior forgets" in result.findings[EXACT]


def test_heads_appear_as_their_tasks_arrive():
    heads = bcl.MultiHead(torch.nn.Identity(), lambda: torch.nn.Linear(2, 1, bias=False).double())
    tasks = [(*task, head) for task, head in zip(TASKS, "aba", strict=True)]
    result = bcl.audit(
        bcl.from_module(heads, bcl.likelihoods.Gaussian(0.5)), ["laplace"], tasks, orders=2
    )
    assert pick(result, "laplace", "total", "mean_error").groupby("after_task").size().tolist() == [
        2,
        4,
        4,
    ]
    assert result.frame.query("metric == 'distance'").value.max() < 1e-6


def test_the_distances_have_their_closed_forms():
    normal = special.ndtri((np.arange(4096) + 0.5) / 4096)[:, None]
    assert gaps.distance(3 * normal + 1.5, 3 * normal, 3 * normal) == pytest.approx(0.5, abs=1e-3)
    assert gaps.distance(np.sign(normal), normal, normal) > 0.5  # equal moments, another shape

    def forecast(mean, variance):
        return gaps.Forecasts(*np.array([[mean], [mean**2], [variance]]), np.empty(0), np.empty(0))

    grid = np.linspace(-20, 20, 4001)
    overlap = np.trapezoid(np.sqrt(stats.norm(0, 1).pdf(grid) * stats.norm(1, 2).pdf(grid)), grid)
    assert gaps.hellinger(forecast(0, 1), forecast(1, 4)) == pytest.approx(np.sqrt(1 - overlap))


def squares(x, y=None):
    """With x[:, 1] = 0 the posterior is symmetric in w."""
    w = numpyro.sample("w", dist.Gumbel(0, 1))
    numpyro.sample("y", dist.Normal(w**2 * x[:, 0] + w * x[:, 1], 1), obs=y)


SQUARES = bcl.from_numpyro(squares)
SKEWED = [
    (np.array([[0.0, 0.4], [0.0, -0.3]]), np.array([0.5, 0.1])),
    (np.array([[0.0, 0.5]] * 2), np.ones(2)),
]


def test_nuts_and_its_evidence_match_quadrature_within_their_floors_and_clear_smc():
    result = bcl.audit(SQUARES, ["laplace", "smc"], SKEWED, orders=1)
    assert result.references.trusted.all()
    # The step starts from a Gaussian.
    assert result.references.method.tolist() == [
        "NUTS",
        "NUTS",
        "closed form",
    ]
    grid, (x, y) = np.linspace(-6, 14, 8001), map(np.concatenate, zip(*SKEWED, strict=True))
    density = stats.gumbel_r.pdf(grid) * stats.norm(np.outer(grid, x[:, 1])).pdf(y).prod(1)
    mean = np.average(grid, weights=density)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=density))
    for scheme, source, metric, expected in [
        (EXACT, "model", "log_evidence", np.log(np.trapezoid(density, grid))),
        (
            "laplace",
            "total",
            "mean_error",
            (result.sketches["laplace", 1].draws.w.mean() - mean) / sd,
        ),
        ("laplace", "total", "sd_ratio", result.sketches["laplace", 1].draws.w.std() / sd),
    ]:
        row = pick(result, scheme, source, metric, 1).iloc[0]
        assert abs(row.value - expected) < row.noise_floor < 0.12
    assert "mean of w" in result.findings["laplace"]
    assert "mean of w" not in result.findings["smc"] and "sd of w" not in result.findings["smc"]


def test_a_broken_reference_is_flagged_and_never_used(tmp_path):
    # Two modes, with a wall of 16 nats between.
    apart = [(np.array([[9.0, 0.0]] * 2), np.array([4.0, 4.0]))]
    with pytest.warns(bcl.InferenceWarning, match="failed its checks.*R-hat"):
        result = bcl.audit(SQUARES, ["laplace"], apart, out=tmp_path)
    assert not result.references.trusted.any()
    assert set(result.frame.metric) == {"pareto_k", "log_evidence"} and EXACT not in set(
        result.frame.scheme
    )
    assert "no trusted reference" in result.findings["laplace"]
    assert "failed its checks" in (tmp_path / "report.html").read_text()
    with pytest.raises(bcl.InputError, match="trusted reference"):
        bcl.plots.audit_contours(result)


def test_a_network_is_judged_by_predictions_so_mirrored_weights_do_no_harm():
    even = [(np.array([[9.0, 0.0]] * 2), np.array([4.0, 4.0]))]
    result = bcl.audit(SQUARES, ["laplace"], even, predictions_only=True)
    assert result.references.trusted.all()
    assert not {"mean_error", "sd_ratio", "distance", "log_evidence_error"} & set(
        result.frame.metric
    )
    assert value(result, "laplace", "total", "prediction_distance") < 0.05


def test_one_failing_scheme_does_not_stop_the_others_and_generators_are_left_alone():
    state = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bcl.InferenceWarning)
        result = bcl.audit(MODULE, ["laplace", "smc:select=nothing"], TASKS[:1])
    assert result.schemes == ["laplace"]
    assert any("could not run" in str(warning.message) for warning in caught)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": []}, "no task"),
        ({"tasks": [X]}, r"must be \(x, y\)"),
        ({"schemes": ["lapalce"]}, "did you mean laplace"),
        ({"schemes": ["smc:select=nothing"]}, "select matches nothing"),
        ({"chains": 1}, "2 or more chains"),
        ({"model": squares}, "from_numpyro"),
        (
            {"model": bcl.from_module(torch.nn.Linear(2, 400), bcl.likelihoods.Categorical())},
            "1,200 values",
        ),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(bcl.InputError, match=message):
        bcl.audit(
            **{"model": MODULE, "schemes": ["laplace"], "tasks": [(X, np.zeros(48))], **changes}
        )


def test_only_inherited_error_brings_the_advice_to_keep_rows():
    findings = bcl.audit(MODULE, {"drops": DropsPrior()}, TASKS, orders=1).findings
    assert "Learner(model)" in findings["drops"]
    findings = bcl.audit(MODULE, {"narrow": Narrow()}, TASKS[:1], orders=1).findings
    assert "too small" in findings["narrow"]
    assert "Weighted" not in findings["narrow"]


class Counted:
    """Laplace, until it has made `updates` of them."""

    def __init__(self, updates):
        self._left = updates

    def update(self, model, prior, tasks, seed):
        if not self._left:
            raise KeyboardInterrupt
        self._left -= 1
        return bcl.Laplace().update(model, prior, tasks, seed)


def test_an_audit_that_was_stopped_goes_on_to_the_same_figures(tmp_path, monkeypatch, capsys):
    model = bcl.from_module(torch.nn.Linear(1, 1, bias=False).double(), bcl.likelihoods.Poisson())
    tasks = [(x[:, 1:] / 3, y.round()) for x, y in TASKS[:2]]
    samples = []
    sample = nuts.sample
    monkeypatch.setattr(nuts, "sample", lambda *given: samples.append(1) or sample(*given))

    def audit(updates, out, seed=0):
        samples.clear()
        options = {"orders": 1, "chains": 8, "draws": 200, "seed": seed, "out": out}
        return bcl.audit(model, {"own": Counted(updates)}, tasks, **options)

    whole = audit(3, None)
    assert "[5/5] checking own after task 1" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        audit(2, tmp_path)  # stops at the fit to all the data, which comes last
    with pytest.raises(bcl.InputError, match="different experiment"):
        audit(3, tmp_path, seed=1)
    resumed = audit(1, tmp_path)
    assert not samples
    assert resumed.frame.equals(whole.frame)
    assert not list(tmp_path.glob("unfinished*"))
