"""The schema is found once, by tracing, and after that a batch costs one evaluation."""

import jax
import numpy as np
import pyro
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted
from jax.experimental.ode import odeint
from pyro.infer.reparam import LocScaleReparam
from scipy import stats

import bayes_cl as bcl
from bayes_cl.posteriors import Particles
from bayes_cl.schemes import Info
from bayes_cl.task import Task

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=12)


def radon(ppl, runs):
    def program(county, floor, n_counties, log_radon=None):
        runs.append(len(floor))
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 10.0))
        sigma_a = ppl.sample("sigma_a", ppl.dist.HalfNormal(1.0))
        beta = ppl.sample("beta", ppl.dist.Normal(0.0, 10.0))
        with ppl.plate("counties", n_counties):
            z = ppl.sample("z", ppl.dist.Normal(0.0, 1.0))
        alpha = ppl.deterministic("alpha", mu + sigma_a * z)
        with ppl.plate("homes", len(floor)):
            ppl.sample("obs", ppl.dist.Normal(alpha[county] + beta * floor, 0.7), obs=log_radon)

    return ppl.model(program)


def homes(count):
    county, floor = RANDOM.integers(5, size=count), RANDOM.integers(2, size=count)
    return {"county": county, "floor": floor, "n_counties": 5, "log_radon": np.cos(county) - floor}


def read(model, **data):
    return bcl.Learner(model, bcl.Laplace()).read(data, None, None, {})


def schema_of(model, **data):
    return model.schema([read(model, **data)])


class Idle:
    """A scheme that runs no program, so that all runs are the reader's."""

    def update(self, model, prior, tasks, seed):
        layout = model.layout(tasks)
        point = layout.unflatten(torch.zeros(1, layout.size))
        return Particles(point, torch.zeros(1)), Info("nothing")


def runs_of_update(learner, runs, batch):
    runs.clear()
    learner.update(batch)
    return len(runs)


def test_trial_runs_are_few_at_first_and_then_ever_more_seldom(tmp_path):
    runs = []
    learner = bcl.Learner(radon(PYRO, runs), Idle())
    counts = [runs_of_update(learner, runs, homes(20)) for _ in range(9)]
    assert counts[0] <= 27
    assert [batch for batch, count in enumerate(counts, 1) if count > 1] == [1, 2, 4, 8]
    assert min(counts) == 1
    learner.save(tmp_path / "learner")
    runs.clear()
    loaded = bcl.Learner.load(tmp_path / "learner", radon(PYRO, runs), Idle())
    assert runs_of_update(loaded, runs, homes(20)) == 1
    assert runs_of_update(loaded, runs, homes(20) | {"n_counties": 6}) > 1


def test_a_steady_numpyro_update_is_checked_by_one_compiled_call(monkeypatch):
    runs, calls = [], []
    learner = fitted(radon(NUMPYRO, runs), homes(40), scheme=Idle())
    learner.update(homes(1)), learner.update(homes(4))  # few rows have code of their own
    compiler = learner.model.compiler
    own = compiler.call
    monkeypatch.setattr(
        compiler, "call", lambda *given, **how: calls.append(1) or own(*given, **how)
    )
    assert [runs_of_update(learner, runs, homes(count)) for count in (1, 7, 20)] == [0, 0, 0]
    assert len(calls) == 3


def test_a_saved_schema_gives_way_to_a_new_deterministic_site(tmp_path):
    def program(y, doubled=False):
        mu = pyro.sample("mu", PYRO.dist.Normal(0.0, 1.0))
        if doubled:
            pyro.deterministic("twice", 2 * mu)
        pyro.sample("obs", PYRO.dist.Normal(mu, 1.0), obs=y)

    fitted(bcl.from_pyro(program), {"y": X}).save(tmp_path / "learner")
    edited = bcl.from_pyro(lambda y: program(y, doubled=True))
    draws = bcl.Learner.load(tmp_path / "learner", edited).sample(3)
    assert draws["twice"].equal(2 * draws["mu"])


@both_engines
def test_a_parent_is_found_wherever_it_has_an_effect(ppl):
    def program(y):
        a = ppl.sample("a", ppl.dist.Normal(0.0, 1.0))
        b = ppl.sample("b", ppl.dist.Normal(ppl.xp.zeros_like(a), 1.0))
        c = ppl.sample("c", ppl.dist.Normal(ppl.xp.where(a > 50, a, 0.0), 1.0))
        ppl.sample("obs", ppl.dist.Normal(b + c, 1.0), obs=y)

    assert schema_of(ppl.model(program), y=X).parents == {"c": ["a"]}


def written(a):
    loc = torch.zeros(2, dtype=a.dtype)
    loc[1:][0] = a
    return loc.sum()


@pytest.mark.parametrize(
    "loc",
    [written, lambda a: 1.0 if a > 50 else 0.0, lambda a: torch.vmap(torch.sin)(a[None])[0]],
    ids=["a write", "a branch", "vmap"],
)
def test_pyros_provenance_is_not_lost(loc):
    def program(y):
        b = pyro.sample(
            "b", PYRO.dist.Normal(loc(pyro.sample("a", PYRO.dist.Normal(0.0, 1.0))), 1.0)
        )
        pyro.sample("obs", PYRO.dist.Normal(b, 1.0), obs=y)

    assert schema_of(bcl.from_pyro(program), y=X).parents == {"b": ["a"]}


def test_a_decentred_site_has_no_parents():
    @pyro.poutine.reparam(config={"b": LocScaleReparam(0.0)})
    def program(y):
        a = pyro.sample("a", PYRO.dist.Normal(0.0, 1.0))
        pyro.sample(
            "obs", PYRO.dist.Normal(pyro.sample("b", PYRO.dist.Normal(a, a.exp())), 1.0), obs=y
        )

    assert schema_of(bcl.from_pyro(program), y=X).parents == {}


@both_engines
def test_indices_and_masks_are_told_from_any_number_of_other_whole_columns(ppl):
    def program(y, **columns):
        a = ppl.sample("a", ppl.dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        mean = sum(a[columns[f"g{n}"]] + a[0] * (columns[f"x{n}"] > 0) for n in range(6))
        ppl.sample("obs", ppl.dist.Normal(mean, 1.0).mask(~columns["lost"]), obs=y)

    flags = np.arange(12) % 2
    columns = {f"{kind}{n}": flags for kind in "gx" for n in range(6)} | {"g0": 1.0 * flags}
    rows = read(ppl.model(program), y=X, lost=flags, **columns).rows
    whole = {name: values.dtype for name, values in rows.items() if not values.is_floating_point()}
    assert whole == {f"g{n}": torch.long for n in range(6)} | {"lost": torch.bool}


def grouped(ppl, pick):
    def program(g, y=None, region=None):
        a = ppl.sample("a", ppl.dist.Normal(0.0, 10.0).expand([3]).to_event(1))
        ppl.sample("obs", ppl.dist.Normal(pick(a, g, region), 1.0), obs=y)

    return ppl.model(program)


@pytest.mark.parametrize(
    "ppl, pick, good, bad",
    [
        (PYRO, lambda a, g, _: a[g], [0, 2], [0, -1]),
        (PYRO, lambda a, g, _: a[g[:, 0]], [[0], [2]], [[0], [-1]]),
        (PYRO, lambda a, g, _: a[g.long() - 1] + a[-1], [1, 3], [1, 0]),
        (PYRO, lambda a, g, _: a[g.numpy() - 1], [1, 3], [1, 0]),
        (PYRO, lambda a, g, _: torch.stack([a[int(one)] for one in g]), [0, 2], [0, -1]),
        (PYRO, lambda a, g, _: a.take(g), [0, 2], [0, -1]),
        (NUMPYRO, lambda a, g, _: a[g - 1] + a[NUMPYRO.xp.array([-1, -2])].sum(), [1, 3], [1, 0]),
        (NUMPYRO, lambda a, g, _: NUMPYRO.xp.take(a, g.astype(int)), [0, 2], [0, -1]),
    ],
)
def test_a_negative_index_from_the_data_is_refused_in_any_batch(ppl, pick, good, bad):
    learner = bcl.Learner(grouped(ppl, pick), Idle())
    for _ in range(2):
        with pytest.raises(bcl.InputError, match=r"-1 in row 1|before the start"):
            learner.update(bad, X[:2])
        learner.update(good * 6, X)


@both_engines
def test_so_is_one_in_data_about_the_groups(ppl):
    model = grouped(ppl, lambda a, g, region: a[region][g])
    with pytest.raises(bcl.InputError, match="before the start"):
        read(model, g=[0, 1, 1], y=X[:3], region=[0, -1])


def test_indices_are_checked_beside_a_loop_under_vmap():
    def decay(rate):
        return odeint(lambda u, _, k: -k * u, 1.0, NUMPYRO.xp.arange(2.0), rate)[-1]

    model = grouped(NUMPYRO, lambda a, g, _: jax.vmap(decay)(a)[g - 1])
    task = read(model, g=[1, 3], y=X[:2])
    terms = model.log_likelihood({"a": torch.tensor([[1.0, 2.0, 3.0]]).double()}, task)
    assert terms[0].numpy() == pytest.approx(stats.norm.logpdf(X[:2], np.exp([-1, -3])), abs=1e-5)
    with pytest.raises(bcl.InputError, match="before the start"):
        read(model, g=[1, 0], y=X[:2])


def clicks(ppl):
    def program(shown, clicked=None):
        p = ppl.sample("p", ppl.dist.Beta(1.0, 1.0))
        ppl.sample("obs", ppl.dist.Binomial(shown, p), obs=clicked)

    return ppl.model(program)


@both_engines
def test_any_dtype_of_the_same_values_gives_the_same_posterior_and_evidence(ppl):
    shown = np.full(12, 5_000_000)
    clicked = RANDOM.binomial(shown, 0.1)
    p = (clicked.sum() + 1) / (shown.sum() + 2)
    exact = stats.binom.logpmf(clicked, shown, p).sum()
    exact -= stats.beta.logpdf(p, clicked.sum() + 1, (shown - clicked).sum() + 1)
    model = clicks(ppl)
    for dtype in "int64", "int32", "uint32", "uint64", "float32", "float64":
        learner = fitted(model, {"shown": shown.astype(dtype), "clicked": clicked.astype(dtype)})
        assert learner.history[0].evidence == pytest.approx(exact, abs=1e-3)
        assert float(learner.posterior.mean["p"].sigmoid()) == pytest.approx(p, rel=1e-8)


@pytest.mark.parametrize(
    "ppl, scheme, coreset",
    [
        (PYRO, bcl.Laplace(), bcl.coresets.Random(2)),
        (PYRO, bcl.ADF(), None),
        (PYRO, bcl.SMC(), None),
        (NUMPYRO, bcl.Laplace(), None),
    ],
)
def test_large_ids_in_a_later_batch_are_not_rounded(ppl, scheme, coreset):
    def program(number, y=None):
        b = ppl.sample("b", ppl.dist.Normal(0.0, 1.0))
        ppl.sample("obs", ppl.dist.Normal(b * (number % 2), 1.0), obs=y)

    y = torch.full((4,), 2.5)
    batches = [{"number": start + torch.arange(4), "y": y} for start in (0, 2**25, 4)]
    learner = fitted(ppl.model(program), *batches, scheme=scheme, coreset=coreset)
    error = 0.15 / 7**0.5 if isinstance(scheme, bcl.SMC) else 1e-3
    assert float(learner.posterior.mean["b"]) == pytest.approx(6 * 2.5 / 7, abs=error)


def test_a_program_that_runs_in_float32_alone_does_not_round_them():
    def program(x, y=None):
        b = pyro.sample("b", PYRO.dist.Normal(0.0, 1.0))
        pyro.sample("obs", PYRO.dist.Normal(b * (x @ torch.ones(1)), 1.0), obs=y)

    learner = fitted(bcl.from_pyro(program), {"x": [[2000]], "y": [1.0]}, scheme=Idle())
    with pytest.raises(bcl.InputError, match=r"x has 33554433.* would round"):
        learner.update(x=[[2**25 + 1]], y=[1.0])


def test_a_pair_takes_the_programs_names_and_is_exported_as_it_was_given():
    def program(dose, response=None):
        b = pyro.sample("b", PYRO.dist.Normal(0.0, 1.0))
        pyro.sample("obs", PYRO.dist.Normal(b * dose, 1.0), obs=response)

    learner = bcl.Learner(bcl.from_pyro(program), bcl.Laplace())
    learner.update(X[:6], 2 * X[:6])
    learner.update(Task(torch.tensor(X[6:]), torch.tensor(2 * X[6:])))
    assert list(learner.template().rows) == ["dose", "response"]
    assert float(learner.posterior.mean["b"]) == pytest.approx(2 * X @ X / (1 + X @ X))
    exported = learner.to_arviz(X, 2 * X, draws=4)
    assert exported.constant_data["x"].values == pytest.approx(X)
    assert exported.observed_data["y"].values == pytest.approx(2 * X)


@both_engines
def test_rows_may_lie_along_the_last_axis(ppl):
    def program(x, y=None):
        with ppl.plate("outputs", 3, dim=-2):
            slope = ppl.sample("slope", ppl.dist.Normal(0.0, 1.0))
            with ppl.plate("days", len(x), dim=-1):
                level = ppl.deterministic("level", slope * x)
                ppl.sample("obs", ppl.dist.Normal(level, 1.0), obs=None if y is None else y.T)

    y = np.outer(X, [1, 2, 3]) + RANDOM.normal(size=(12, 3))
    learner = fitted(ppl.model(program), {"x": X[:3], "y": y[:3]}, {"x": X[3:], "y": y[3:]})
    variance = 1 / (1 + X @ X)
    mean = np.outer(X[:3], variance * X @ y)  # as many rows as outputs, so no shape can tell
    prediction = learner.predict(x=X[:3], draws=4000)
    assert prediction.mean.numpy() == pytest.approx(mean, abs=0.02)
    assert prediction["level"].mean.numpy() == pytest.approx(mean, abs=0.02)
    assert prediction.sample(4000).mean(0).numpy() == pytest.approx(mean, abs=4 * 1.1 / 4000**0.5)
    expected = stats.norm.logpdf(y[:3], mean, np.sqrt(1 + variance * X[:3, None] ** 2)).sum(1)
    assert prediction.log_prob(y[:3]).numpy() == pytest.approx(expected, abs=0.05)
    exported = learner.to_arviz({"x": X, "y": y}, draws=4).observed_data["y"]
    assert exported.values == pytest.approx(y)


def test_any_value_may_fit_a_support_that_is_latent_at_both_ends():
    def program(y):
        mu = pyro.sample("mu", PYRO.dist.Normal(0.0, 10.0))
        pyro.sample("obs", PYRO.dist.Uniform(mu - 1, mu + 1), obs=y)

    assert len(read(bcl.from_pyro(program), y=[5.0, 5.5])) == 2
    with pytest.raises(bcl.InputError, match="NaN in row 1"):
        read(bcl.from_pyro(program), y=[5.0, np.nan])


class Line:
    def forward(self, slope, places):
        return slope * places

    def __call__(self, dose, offset, priors, y=None):
        slope = pyro.sample("slope", priors.get("slope", PYRO.dist.Normal(0.0, 1.0)))
        pyro.sample("obs", PYRO.dist.Normal(self.forward(slope, dose) + offset, 1.0), obs=y)


def test_a_callable_takes_its_arguments_by_position_and_an_empty_dict_among_them():
    learner = bcl.Learner(bcl.from_pyro(Line()), bcl.Laplace())
    learner.update(X[:5], 1 + 0 * X[:5], {}, 2 * X[:5] + 1)
    learner.update(X[5:], 1 + 0 * X[5:], priors={}, y=2 * X[5:] + 1)
    slope = 2 * X @ X / (1 + X @ X)
    assert float(learner.predict([1.0], [3.0], {}).mean) == pytest.approx(slope + 3)
    with pytest.raises(bcl.InputError, match="dose is given twice"):
        learner.update(X, X, {}, X, dose=X)
    with pytest.raises(bcl.InputError, match="5 values are given by position"):
        learner.update(X, X, {}, X, X)
