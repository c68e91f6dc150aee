import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from known import conjugate, learn, linear_module, linear_program, linear_tasks, moments, same

import bayes_cl as bcl


@pytest.fixture(autouse=True)
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_every_update_that_returned_is_in_the_history():
    tasks = linear_tasks(8)
    learner = bcl.Learner(linear_module(), bcl.Laplace())
    with ThreadPoolExecutor(4) as pool:
        returned = list(pool.map(lambda task: learner.update(*task), tasks))
    assert sorted(map(id, returned)) == sorted(map(id, learner.history))
    torch.testing.assert_close(moments(learner.posterior)[0], conjugate(tasks)[0])


def test_pyro_learners_in_threads_equal_their_solo_runs():
    x, y = linear_tasks()[0]

    def run(seed):
        learner = learn(
            bcl.from_pyro(linear_program), bcl.SMC(particles=20), linear_tasks(), seed=seed
        )
        return learner.posterior, learner.predict(x).log_prob(y)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, [0, 1]))
    for (posterior, terms), (alone, expected) in zip(together, map(run, [0, 1]), strict=True):
        assert same(posterior, alone)
        assert terms.equal(expected)
