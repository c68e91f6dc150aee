"""A long history stays small, and comes back whole."""

import random

import pytest
import torch
from known import learn, linear_module, linear_tasks

import bayes_cl as bcl
from bayes_cl.continual.history import History
from bayes_cl.errors import Doubt


def test_it_reads_as_a_tuple_does_across_its_pages():
    doubt = Doubt("odd", "kind", "site", 2.0)
    infos = tuple(
        bcl.Info("a", evidence=random.random(), details={"k": (k, [None])}, warnings=(doubt,))
        for k in range(600)
    )
    history = History.from_tensors(History.of(infos).to_tensors())
    assert history == infos and len(history) == 600
    assert history[-1] == infos[-1] and history[256] == infos[256]
    assert history[500:100:-7] == infos[500:100:-7]
    assert vars(history[0].warnings[0]) == {"kind": "kind", "site": "site", "size": 2.0}
    with pytest.raises(IndexError):
        history[600]


def test_the_latest_few_are_read_without_opening_a_page(monkeypatch):
    infos = tuple(bcl.Info("a", rows=k) for k in range(258))
    history = History.of(infos)
    assert history[-6:] == infos[-6:]
    monkeypatch.delattr("bayes_cl.continual.history._opened")
    assert history[-4:] == infos[-4:] and history[-3:-1] == infos[-3:-1]


def test_a_one_row_update_adds_a_few_dozen_bytes(tmp_path):
    [(x, y)] = linear_tasks(1, rows=300)
    rows = list(zip(x.split(1), y.split(1), strict=True))
    learner = learn(linear_module(), bcl.Laplace(), rows[:10])
    learner.save(tmp_path / "early")
    for row in rows[10:]:
        learner.update(*row)
    learner.save(tmp_path / "late")
    track = 64 * 3 * 4 * 8  # at most, for three quantiles of four values
    growth = (tmp_path / "late").stat().st_size - (tmp_path / "early").stat().st_size
    assert growth < 60 * 290 + track
    assert bcl.Learner.load(tmp_path / "late", learner.model).history == learner.history


def test_details_that_cannot_be_stored_stop_only_the_saving():
    history = History.of([bcl.Info("a", details={"own": torch.Generator()})] * 300)
    assert isinstance(history[3].details["own"], torch.Generator)
    with pytest.raises(bcl.InputError, match="cannot hold Generator"):
        history.to_tensors()
