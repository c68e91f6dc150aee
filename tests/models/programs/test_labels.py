"""Labels index plates: each keeps its entry, whatever the order, the container or the engine."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted

import bayes_cl as bcl
from bayes_cl.arguments import Arguments
from bayes_cl.models.programs.whole.data import Data
from bayes_cl.models.programs.whole.program import Whole

LEVELS = {"Oslo": 1.0, "Lima": 5.0, "Pune": -3.0, "Graz": 2.0}


def shop(ppl, hierarchical=False):
    def sales(store, n_stores, y=None):
        scale = ppl.sample("scale", ppl.dist.LogNormal(1.0, 0.3)) if hierarchical else 3.0
        with ppl.plate("stores", n_stores):
            level = ppl.sample("level", ppl.dist.Normal(0.0, scale))
        ppl.deterministic("double", 2 * level)
        ppl.sample("obs", ppl.dist.Normal(level[store], 1.0), obs=y)

    return sales


def week(*stores, repeats=3):
    store = list(stores) * repeats
    noise = np.cos(np.arange(len(store)) + len(stores))
    return pd.DataFrame({"store": store, "y": [LEVELS[one] for one in store] + noise})


WEEKS = [week("Oslo", "Lima"), week("Pune", "Lima"), week("Graz", "Oslo", "Pune")]


def exact(weeks, labels):
    """The conjugate means and sds of the levels."""
    sums = pd.concat(weeks).groupby("store").y.agg(["sum", "count"]).loc[labels]
    precision = sums["count"].to_numpy() + 1 / 9
    return sums["sum"].to_numpy() / precision, precision**-0.5


def assert_exact(learner, weeks, tolerance=1e-4):
    mean, sd = exact(weeks, learner.labels("stores"))
    posterior = learner.posterior
    np.testing.assert_allclose(posterior.mean["level"][: len(mean)], mean, atol=tolerance)
    np.testing.assert_allclose(posterior.variance["level"][: len(sd)] ** 0.5, sd, atol=tolerance)


def normals(ppl, name, *shape):
    return ppl.sample(name, ppl.dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def read(fn, ppl=PYRO, options=None, **data):
    return bcl.Learner(ppl.model(fn, **options or {})).read(None, None, None, data)


@pytest.mark.parametrize(
    ("ppl", "order"),
    [(PYRO, (0, 1, 2)), (PYRO, (1, 2, 0)), (PYRO, (2, 0, 1)), (NUMPYRO, (1, 2, 0))],
)
def test_any_order_of_arrival_and_a_save_give_each_label_the_same_posterior(ppl, order, tmp_path):
    weeks = [WEEKS[index] for index in order]
    fitted(ppl.model(shop(ppl)), weeks[0]).save(tmp_path / "saved")
    learner = bcl.Learner.load(tmp_path / "saved", ppl.model(shop(ppl)))
    for batch in weeks[1:]:
        learner.update(batch)
    assert learner.labels("stores") == list(pd.concat(weeks).store.unique())
    assert_exact(learner, weeks)

    prediction = learner.predict(pd.DataFrame({"store": ["Kyiv", "Lima"]}), draws=4000)
    mean, sd = exact(weeks, ["Lima"])
    np.testing.assert_allclose(prediction.mean, [0, mean[0]], atol=0.2)
    np.testing.assert_allclose(prediction.model_variance**0.5, [3, sd[0]], rtol=0.06)
    assert "Kyiv" not in learner.labels("store")


def test_a_checkpoint_with_labels_knows_its_model(tmp_path):
    def other(store, n_stores, y=None):
        shop(PYRO)(store, n_stores, y + 1)

    fitted(bcl.from_pyro(shop(PYRO)), *WEEKS).save(tmp_path / "saved")
    with pytest.raises(bcl.InputError, match="another model"):
        bcl.Learner.load(tmp_path / "saved", bcl.from_pyro(other))


@pytest.mark.parametrize(
    ("scheme", "coreset", "tolerance"),
    [
        (bcl.Laplace(), bcl.coresets.Random(2), 1e-4),
        (bcl.ADF(), bcl.coresets.KCenter(2), 0.05),
        (bcl.SMC(), None, 0.1),
        (None, None, 0.1),
    ],
)
def test_rows_that_are_kept_keep_their_labels(scheme, coreset, tolerance, tmp_path):
    model = bcl.from_pyro(shop(PYRO))
    learner = bcl.Learner(model, scheme, coreset)
    for batch in WEEKS:
        learner.update(batch)
        learner.save(tmp_path / "saved")
        learner = bcl.Learner.load(tmp_path / "saved", model)
    assert_exact(learner, WEEKS, tolerance)


NAMES = ["b", "c", "b", "a"]


@pytest.mark.parametrize(
    "column",
    [
        NAMES,
        tuple(NAMES),
        np.array(NAMES),
        np.array(NAMES, "S"),
        np.array(NAMES, np.dtypes.StringDType()),
        pd.Series(NAMES, index=[9, 8, 7, 6], dtype="string[pyarrow]"),
        pd.Categorical(NAMES, ["unused", "a", "b", "c"]),
        pd.Series(NAMES, dtype=pd.CategoricalDtype(["c", "unused", "b", "a"], ordered=True)),
        pl.Series(NAMES),
        pl.Series(NAMES, dtype=pl.Enum(["unused", "a", "b", "c"])),
        pl.Series(NAMES, dtype=pl.Categorical),
        pa.array(NAMES),
        pa.chunked_array([pa.DictionaryArray.from_arrays([2, 0, 2, 1], ["c", "a", "b", "unused"])]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_every_container_gives_the_same_entries(column):
    task = read(shop(PYRO), store=column, y=np.arange(4.0))
    assert task.rows["store"].tolist() == [0, 1, 0, 2]
    assert task.constants == {"n_stores": 3}
    assert task.roles.groupings[0].labels == ("b", "c", "a")


def test_whole_numbers_are_indices_unless_they_are_marked():
    y = np.arange(3.0)
    model = bcl.from_pyro(shop(PYRO))
    learner = fitted(model, {"store": [4, 1, 4], "y": y}, {"store": [0, 2, 2], "y": y})
    assert learner.posterior.layout["level"] == (5,)
    assert learner.predict(store=[6]).model_variance > 7
    learner = fitted(model, {"store": [1, 1, 0], "y": y, "n_stores": 3}, {"store": [3] * 3, "y": y})
    assert learner.posterior.layout["level"] == (4,)
    with pytest.warns(bcl.InferenceWarning, match=r"labels=\['store'\]"):
        read(shop(PYRO), store=[2003, 2001, 2003], y=y)

    marked = bcl.from_pyro(shop(PYRO), labels=["store"])
    later = {"store": [27001.0, 5.0, 5.0], "y": y}
    learner = fitted(marked, {"store": torch.tensor([27003, 27001, 27003]), "y": y}, later)
    assert learner.labels("stores") == [27003, 27001, 5]
    with pytest.raises(bcl.InputError, match="mix text and numbers, such as 27003 and '5'"):
        learner.update(store=["5"], y=[0.0])

    codes = pd.Series([2, 0, 2], dtype="category")
    assert read(shop(PYRO), store=codes, y=y, n_stores=3).rows["store"].tolist() == [2, 0, 2]
    assert read(shop(PYRO), store=codes, y=y).roles.groupings[0].labels == (2, 0)


@pytest.mark.parametrize(
    ("store", "others", "message"),
    [
        (["Rome", None], {}, "store has no label in row 1"),
        (pd.Categorical(["Rome", np.nan]), {}, "store has no label in row 1"),
        (pl.Series([None, "Rome"]), {}, "store has no label in row 0"),
        (np.array(["Rome", np.nan]), {}, "store has no label in row 1"),
        (["Rome", " "], {}, "store has no label in row 1"),
        (["Rome", "Oslo "], {}, "'Oslo' and 'Oslo ' of store differ only in spaces"),
        (["Bogotá", "Bogota\u0301"], {}, "differ only in spaces or in how their accents"),
        (["1", 1], {}, "text in row 0, '1', and the number 1 in row 1"),
        ([0, 1], {}, "mix text and numbers"),
        (["Rome", "Oslo"], {"n_stores": 2}, "n_stores is 2, but .* 3 labels"),
        (["Rome", "Oslo"], {"y": [0.0, np.inf]}, "infinite"),
    ],
)
def test_a_refused_batch_leaves_the_labels_alone(store, others, message):
    learner = fitted(bcl.from_pyro(shop(PYRO)), WEEKS[0])
    with pytest.raises(bcl.InputError, match=message):
        learner.update({"store": store, "y": [0.0, 0.0]} | others)
    assert learner.labels("stores") == ["Oslo", "Lima"]


@both_engines
def test_columns_share_the_labels_of_the_plate_that_they_index(ppl):
    def league(home, away, referee, year, n_referees, n_teams, n_years, y=None):
        attack = ppl.sample("attack", ppl.dist.Normal(0.0, 1.0).expand([n_teams]))
        with ppl.plate("defences", n_teams):
            defence = ppl.sample("defence", ppl.dist.Normal(0.0, 1.0))
        bias = normals(ppl, "bias", 2, n_referees)
        trend = normals(ppl, "steps", n_years).cumsum(0)
        mean = attack[home] - defence[away] + defence[home] + bias[1, referee] + trend[year]
        ppl.sample("obs", ppl.dist.Normal(mean, 1.0), obs=y)

    columns = {"home": ["A", "C"], "away": ["B", "A"], "referee": ["B", "Z"], "year": [0, 4]}
    columns = {name: np.array(one) for name, one in columns.items()}
    task = read(league, ppl, **columns, y=[0.5, 1])
    teams, referees, _ = task.roles.groupings
    assert (teams.labels, referees.labels) == (("A", "B", "C"), ("B", "Z"))
    assert (teams.plates, referees.axes) == (("defences",), (("bias", 1),))
    assert task.constants == {"n_teams": 3, "n_referees": 2, "n_years": 5}
    assert [task.rows[name].tolist() for name in columns] == [[0, 2], [1, 0], [0, 1], [0, 4]]
    with pytest.raises(bcl.InputError, match="home holds labels and away holds indices"):
        read(league, ppl, **columns | {"away": [0, 1]}, y=[0.5, 1])


def test_labels_are_followed_through_a_matrix_and_a_latent_for_each_row():
    def doubles(players, n=None, y=None):
        skill = normals(PYRO, "skill", n)
        with PYRO.plate("games", len(players)):
            form = PYRO.sample("form", PYRO.dist.Normal(skill[players].sum(1), 1.0))
            PYRO.sample("obs", PYRO.dist.Normal(form, 1.0), obs=y)

    players = pl.DataFrame({"left": [*"abab"], "right": [*"cadc"]})
    task = read(doubles, players=players, y=np.zeros(4))
    assert task.rows["players"].tolist() == [[0, 1], [2, 0], [0, 3], [2, 1]]
    assert task.constants == {"n": 4}


def test_two_plates_of_one_size_have_labels_of_their_own():
    def square(row, column, n, y=None):
        mean = normals(PYRO, "a", n)[row] + normals(PYRO, "b", n)[column]
        PYRO.sample("obs", PYRO.dist.Normal(mean, 1.0), obs=y)

    task = read(square, row=["x", "y", "z"], column=["z", "z", "x"], y=np.zeros(3))
    assert [one.labels for one in task.roles.groupings] == [("x", "y", "z"), ("z", "x")]
    assert task.constants == {"n": 3}


def test_a_plate_of_fixed_size_fills_up():
    learner = fitted(bcl.from_pyro(lambda store, y=None: shop(PYRO)(store, 3, y)), *WEEKS[:2])
    assert_exact(learner, WEEKS[:2])
    with pytest.raises(bcl.InputError, match="'Graz' is label number 4 of store"):
        learner.update(WEEKS[2])


def nested(ppl):
    def radon(county, state_of, uranium, n_states, y=None):
        state = normals(ppl, "state", n_states)
        with ppl.plate("counties", len(uranium)):
            level = ppl.sample("level", ppl.dist.Normal(state[state_of] + uranium, 0.5))
        ppl.sample("obs", ppl.dist.Normal(level[county], 1.0), obs=y)

    return radon


@both_engines
def test_data_about_groups_are_given_by_label(ppl):
    state_of = {"unused": "TX", "c": "MN", "b": "WI", "a": "WI"}
    uranium = {"unused": 9.0, "c": -1.0, "b": 0.5, "a": 2.0}
    first = {"county": ["b", "b", "a"], "y": [1.0, 2.0, 3.0], "uranium": uranium}
    second = {"county": ["c", "a"], "y": [-2.0, 4.0], "uranium": {"c": -1.0}}
    learner = fitted(
        ppl.model(nested(ppl)), *(one | {"state_of": state_of} for one in (first, second))
    )
    assert (learner.labels("counties"), learner.labels("state_of")) == ([*"bac"], ["WI", "MN"])

    prior = np.array([0.5, 2.0, -1.0])
    covariance = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]]) + 0.25 * np.eye(3)
    design = np.eye(3)[[0, 0, 1, 2, 1]]
    gain = covariance @ design.T @ np.linalg.inv(design @ covariance @ design.T + np.eye(5))
    expected = prior + gain @ ([1, 2, 3, -2, 4] - design @ prior)
    np.testing.assert_allclose(learner.posterior.mean["level"], expected, atol=1e-3)
    with pytest.raises(bcl.InputError, match="has no value for 'd', which is a label of county"):
        learner.predict(county=["d"])


@both_engines
@pytest.mark.parametrize("uranium", [[0.5, 2.0], [1.5, 1.5]])
def test_an_array_about_groups_is_refused_as_its_order_is_unknown(ppl, uranium):
    def radon(county, uranium, n, y=None):
        mean = normals(ppl, "level", n)[county] + uranium[county]
        ppl.sample("obs", ppl.dist.Normal(mean, 1.0), obs=y)

    with pytest.raises(bcl.InputError, match="If uranium holds data about its groups"):
        read(radon, ppl, county=np.array([*"aba"]), uranium=uranium, n=2, y=np.zeros(3))


def _correlated(n):
    nearness = 0.5 ** (torch.arange(n) - torch.arange(n)[:, None]).abs().double()
    return PYRO.sample("a", PYRO.dist.MultivariateNormal(torch.zeros(n).double(), nearness))


def _dirichlet(*concentration):
    return PYRO.sample("a", PYRO.dist.Dirichlet(torch.tensor(concentration)))


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda g, n: normals(PYRO, "a", n).sum(), "indexes no plate"),
        (lambda g, n: normals(PYRO, "a", n)[g] + g, "apart by number"),
        (lambda g, n: normals(PYRO, "a", n).cumsum(0)[g], "apart by number"),
        (lambda g, n: torch.cat([torch.zeros(1), normals(PYRO, "a", n - 1)])[g], "apart by"),
        (
            lambda g, n: _correlated(n)[g],
            "apart",
        ),
        (lambda g, n: PYRO.sample("a", PYRO.dist.Normal(torch.arange(3.0), 1))[g], "apart by"),
        (lambda g, n: _dirichlet(1.0, 1.0, 5.0)[g], "apart by number"),
    ],
)
def test_a_program_in_which_the_order_of_arrival_would_matter_is_refused(mean, message):
    def program(g, n, y=None):
        PYRO.sample("obs", PYRO.dist.Normal(mean(g, n), 1.0), obs=y)

    with pytest.raises(bcl.InputError, match=f"g has text in row 0, 'a', but .*{message}"):
        bcl.Learner(bcl.from_pyro(program)).update(g=np.array([*"abca"]), n=3, y=np.zeros(4))


def test_a_program_that_needs_all_its_rows_takes_labels():
    def sales(store, day, n_days, y=None):
        level = normals(NUMPYRO, "level", len(np.unique(store)))
        mean = level[store] + normals(NUMPYRO, "daily", n_days)[day]
        NUMPYRO.sample("obs", NUMPYRO.dist.Normal(mean, y.std()), obs=y)

    model = bcl.from_numpyro(sales)
    whole = Whole(model, "it counts the stores")
    first = pd.DataFrame({"store": [*"ba"], "day": ["Mon", "Mon"], "y": [4, 9]})
    later = pd.DataFrame({"store": [*"cdb"], "day": ["Tue", "Mon", "Tue"], "y": [1, 2, 3]})
    task = None
    for batch in first, later:
        task = whole.read(Arguments.of(batch, None, None, {}), task)
    assert [one.labels for one in task.roles.groupings] == [(*"bacd",), ("Mon", "Tue")]
    assert Data.of(task).arrays["store"].tolist() == [0, 1, 2, 3, 0]
    assert whole.layout([task]) == {"level": (4,), "daily": (2,)}


def test_an_outcome_may_hold_labels():
    def votes(party=None):
        PYRO.sample("vote", PYRO.dist.Categorical(_dirichlet(1.0, 1.0, 1.0)), obs=party)

    batches = {"party": ["red"] * 30 + ["blue"] * 10}, {"party": ["green"] * 5 + ["blue"] * 55}
    learner = bcl.Learner(bcl.from_pyro(votes), bcl.SMC())
    for batch in batches:
        learner.update(batch)
    prediction = learner.predict(party=[None])
    assert prediction.classes == ["red", "blue", "green"]
    np.testing.assert_allclose(prediction.probs[0], np.array([31, 66, 6]) / 103, atol=0.01)
    assert prediction.log_prob(["blue"]).exp() == pytest.approx(66 / 103, abs=0.01)


def test_heads_share_labels():
    def sales(store, n_stores, y=None, head=None):
        PYRO.sample(f"spare {head}", PYRO.dist.Normal(0.0, 1.0))
        shop(PYRO)(store, n_stores, y)

    learner = bcl.Learner(bcl.from_pyro(sales), bcl.Laplace())
    for batch, head in zip(WEEKS, "aba", strict=True):
        learner.update(batch, head=head)
    assert_exact(learner, WEEKS)
    mean = learner.predict(store=["Graz"], head="b").mean
    assert mean == pytest.approx(exact(WEEKS, ["Graz"])[0], abs=0.1)


def test_a_data_set_of_dicts_has_one_vocabulary():
    rows = pd.concat([week("Oslo", repeats=1030), WEEKS[2]])
    learner = fitted(bcl.from_pyro(shop(PYRO)), WEEKS[1])
    learner.update(torch.utils.data.DataLoader(rows.to_dict("records"), 50))
    assert_exact(learner, [WEEKS[1], rows])


def test_generated_rows_follow_their_labels():
    learner = fitted(bcl.from_pyro(shop(PYRO)), WEEKS[0])
    rows = learner.generate(200, store=["Lima", "Kyiv"] * 100)["obs"].view(100, 2)
    assert rows[:, 0].mean() == pytest.approx(exact(WEEKS[:1], ["Lima"])[0][0], abs=0.4)
    assert rows[:, 1].std() == pytest.approx(10**0.5, rel=0.25)


def test_arviz_has_the_labels_and_gives_them_back():
    model = bcl.from_pyro(shop(PYRO))
    learner = fitted(model, WEEKS[0])
    export = learner.to_arviz([WEEKS[1], WEEKS[2]], draws=20)
    assert list(export.posterior["double"].stores) == ["Oslo", "Lima", "Pune", "Graz"]
    assert list(export.constant_data["store"]) == [*WEEKS[1].store, *WEEKS[2].store]

    draws = learner.to_arviz(draws=4000).posterior.isel(stores=[1, 0])
    for rows in {"like": WEEKS[0]}, {}:
        with pytest.warns(bcl.InferenceWarning, match="one Gaussian"):
            later = bcl.Learner.from_draws(model, draws, bcl.Laplace(), **rows)
        later.update(WEEKS[2])
        assert later.labels("stores") == ["Lima", "Oslo", "Graz", "Pune"]
        assert_exact(later, WEEKS[::2], 0.05)
    with pytest.raises(bcl.InputError, match="do not say which label of store"):
        bcl.Learner.from_draws(model, {"level": draws["level"].values}, None, WEEKS[0])


def test_the_audit_names_entries_and_keeps_them_in_any_order():
    with warnings.catch_warnings(action="ignore"):
        audit = bcl.audit(bcl.from_pyro(shop(PYRO)), ["laplace"], WEEKS, orders=2, progress=False)
    assert {"level[Graz]", "double[Oslo]"} <= set(audit.frame["subject"])
    reordered = audit.frame.query("source == 'reordered'")
    assert len(reordered) and reordered["value"].max() < 0.02


def test_a_check_names_the_label_that_is_worst():
    def rates(store, n_stores, y=None):
        level = normals(PYRO, "level", n_stores)
        PYRO.sample("obs", PYRO.dist.Poisson((4 * level[store]).exp()), obs=y)

    learner = fitted(bcl.from_pyro(rates), {"store": ["Oslo", "Lima"], "y": [90, 70]})
    with warnings.catch_warnings(action="ignore"):
        info = learner.update(store=["Graz", "Pune", "Pune"], y=[80, 0, 0])
    assert info.check.sites["shift"] == "level[Pune]"


def test_a_task_that_another_learner_numbered_is_refused():
    model = bcl.from_pyro(shop(PYRO))
    theirs = bcl.Learner(model).read(WEEKS[1], None, None, {})
    with pytest.raises(bcl.InputError, match="other entries"):
        fitted(model, WEEKS[0]).update(theirs)
