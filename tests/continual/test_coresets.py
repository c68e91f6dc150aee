import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from known import learn
from torch import nn

import bayes_cl as bcl
from bayes_cl.randomness import seeded
from bayes_cl.task import Task


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 20), st.booleans())
def test_each_row_is_kept_or_released_exactly_once(sizes, limit, total):
    coreset = bcl.coresets.KCenter(budget=limit) if total else bcl.coresets.Random(limit)
    memory, released = (), []
    for ids in torch.arange(sum(sizes)).split(sizes):
        memory, let_go = coreset.withhold(memory, Task(torch.zeros(len(ids), 1), ids))
        released += let_go
        assert sum(map(len, memory)) <= limit * (1 if total else len(memory))
    assert sorted(torch.cat([rows.y for rows in (*memory, *released)]).tolist()) == list(
        range(sum(sizes))
    )


def test_every_task_has_the_same_chance_once_they_outnumber_the_budget():
    coreset, kept = bcl.coresets.Random(budget=3), []
    with seeded(0):
        for _ in range(150):
            memory = ()
            for index in range(9):
                memory = coreset.withhold(memory, Task(torch.zeros(2), torch.full((2,), index)))[0]
            kept += [rows.y for rows in memory]
    counts = torch.cat(kept).bincount(minlength=9)
    assert counts.sum() == 450 and (counts - 50).abs().max() < 4 * (150 * 2 / 9) ** 0.5


def test_k_center_takes_one_row_from_each_cluster():
    cluster = torch.arange(5).repeat_interleave(torch.tensor([200, 3, 3, 3, 1]))
    x = 1e4 + 10 * torch.eye(5)[cluster] + 0.1 * torch.randn(210, 5)
    assert sorted(cluster[bcl.coresets.KCenter(5).select(x, cluster, 5)].tolist()) == list(range(5))


@pytest.mark.parametrize("picks", [[0, 0], [0], [0, 99], [0.0, 1.0], [-1, 0]])
def test_a_faulty_selector_is_refused(picks):
    with pytest.raises(ValueError, match="2 distinct row indices"):
        bcl.coresets.Custom(2, selector=lambda x, y, count: picks).withhold(
            (), Task(torch.zeros(5, 1), torch.zeros(5))
        )


@pytest.mark.parametrize(
    "refine, expected", [("head", [[(0, 3)], [(1, 3)]]), ("all", [[(0, 3), (1, 3)]])]
)
def test_what_each_update_and_refinement_is_given(refine, expected):
    calls = []

    class Spy:
        def update(self, model, prior, tasks, seed):
            calls.append([(task.head, len(task)) for task in tasks])
            return prior, bcl.Info("the prior")

    model = bcl.from_module(
        bcl.MultiHead(nn.Linear(2, 2), lambda: nn.Linear(2, 2)), bcl.likelihoods.Categorical()
    )
    tasks = [(torch.randn(10, 2), torch.zeros(10), head) for head in (0, 1)]
    learner = learn(model, Spy(), tasks, coreset=bcl.coresets.Random(3, refine=refine))
    for head in (0, 1, 0):
        learner.predict(tasks[0][0], head)
    assert calls == [[(0, 7)], [(1, 7)], *expected]
