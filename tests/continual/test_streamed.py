import weakref

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

import bayes_cl as bcl
from bayes_cl.continual.streamed import StreamedTask
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")


def rows(count=50):
    with seeded(0):
        x = torch.randn(count, 2, dtype=torch.float64)
        return x, x @ x.new_tensor([2.0, -1.0]) + 0.3 * torch.randn(count, dtype=torch.float64)


def linear():
    with seeded(0):
        return bcl.from_module(nn.Linear(2, 1).double(), bcl.likelihoods.Gaussian(0.3))


def network():
    with seeded(0):
        module = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    return bcl.from_module(module, bcl.likelihoods.Gaussian(0.3))


def program():
    def regression(x, y=None):
        weights = pyro.sample("weights", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ weights, 0.3), obs=y)

    return bcl.from_pyro(regression)


class Rows(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.posterior.mean, second.posterior.mean, atol=tolerance, rtol=0)
    x = rows(5)[0]
    torch.testing.assert_close(first.predict(x).std, second.predict(x).std, atol=tolerance, rtol=0)


def fitted(model, scheme, *data, coreset=None):
    learner = bcl.Learner(model, scheme, coreset)
    learner.update(*data)
    return learner


SOURCES = {
    "dataset": lambda data: data,
    "loader": lambda data: DataLoader(data, 7),
    "loader that shuffles and drops the last batch": lambda data: DataLoader(
        data, 7, shuffle=True, drop_last=True
    ),
    "iterable": lambda data: Rows(list(data)),
    "loader of an iterable": lambda data: DataLoader(Rows(list(data)), 7),
    "ready batches": lambda data: DataLoader([data[:13], data[13:]], batch_size=None),
    "NumPy items": lambda data: Rows([(x.numpy(), y.item()) for x, y in data]),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_row_counts_once(source):
    x, y = rows()
    learner = fitted(linear(), bcl.Laplace(), SOURCES[source](TensorDataset(x, y)))
    design = torch.cat([x, torch.ones(50, 1)], 1)
    precision = design.T @ design / 0.3**2 + torch.eye(3)
    mean = learner.posterior.mean
    expected = torch.linalg.solve(precision, design.T @ y / 0.3**2)
    torch.testing.assert_close(torch.cat([mean["weight"][0], mean["bias"]]), expected)
    torch.testing.assert_close(learner.posterior.variance["bias"][0], precision.inverse()[2, 2])


@pytest.mark.parametrize(
    ("model", "scheme", "coreset"),
    [
        (network, bcl.VCL(epochs=3, batch_size=16), None),
        (network, bcl.Laplace(epochs=3, batch_size=16), None),
        (network, bcl.OWM(epochs=3, batch_size=16), None),
        (linear, bcl.ADF(shuffle=False), None),
        (linear, bcl.SMC(particles=50), None),
        (linear, bcl.Laplace(), bcl.coresets.KCenter(5)),
        (program, bcl.VCL(epochs=3, batch_size=16), None),
    ],
)
def test_a_dataset_gives_the_fit_that_its_tensors_give(model, scheme, coreset):
    x, y = rows()
    streamed = fitted(model(), scheme, DataLoader(TensorDataset(x, y), 7), coreset=coreset)
    assert_same(streamed, fitted(model(), scheme, x, y, coreset=coreset), 1e-10)


@pytest.mark.parametrize("sampler", [SubsetRandomSampler(range(20)), range(20)])
def test_a_sampler_decides_which_rows_the_task_has(sampler):
    x, y = rows()
    streamed = fitted(linear(), bcl.Laplace(), DataLoader(TensorDataset(x, y), 7, sampler=sampler))
    assert_same(streamed, fitted(linear(), bcl.Laplace(), x[:20], y[:20]), 1e-10)


class Watched(Dataset):
    """Counts the most rows that were in memory at once, in its batches or in joins of them."""

    def __init__(self, count, monkeypatch):
        self.x, self.y = rows(count)
        self.alive, self.most = {}, 0
        original = Task.__init__

        def watch(task, *args, **fields):
            original(task, *args, **fields)
            x = task.x
            self.alive[id(task)] = (
                x.untyped_storage().data_ptr(),
                x.untyped_storage().nbytes() // 16,
            )
            weakref.finalize(task, self.alive.pop, id(task), None)
            self.most = max(self.most, sum(dict(self.alive.values()).values()))

        monkeypatch.setattr(Task, "__init__", watch)

    def __len__(self):
        return len(self.y)

    def __getitems__(self, indices):
        return self.x[indices], self.y[indices]


@pytest.mark.parametrize(
    ("model", "scheme", "coreset", "whole"),
    [
        (network, bcl.VCL(epochs=1, batch_size=1000), None, False),
        (network, bcl.Laplace(epochs=1, batch_size=1000), None, False),
        (network, bcl.OWM(epochs=1, batch_size=1000), None, False),
        (linear, bcl.Laplace(), None, False),
        (linear, bcl.ADF(), None, False),
        (linear, bcl.Laplace(), bcl.coresets.Random(5), True),
    ],
)
def test_only_a_few_batches_are_held(model, scheme, coreset, whole, monkeypatch):
    data = Watched(60_000, monkeypatch)
    fitted(model(), scheme, DataLoader(data, 100, collate_fn=tuple), coreset=coreset)
    assert data.most >= len(data) if whole else 0 < data.most < len(data) / 2


def spoilt():
    x, y = rows(2000)
    x[1030, 1] = torch.nan
    return TensorDataset(x, y)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: TensorDataset(*rows(0)), "empty"),
        (lambda: TensorDataset(rows()[0]), "must be a pair"),
        (lambda: Rows(iter(TensorDataset(*rows()))), "only once"),
        (
            lambda: DataLoader(data := TensorDataset(*rows()), sampler=RandomSampler(data, True)),
            "other rows",
        ),
        (spoilt, "starts at row 1024: x has NaN in row 6"),
    ],
)
def test_a_bad_source_is_refused_and_nothing_is_lost(source, message):
    learner = fitted(linear(), bcl.Laplace(), *rows())
    before = learner.snapshot()
    with pytest.raises(bcl.InputError, match=message):
        learner.update(source())
    assert_same(learner, before)


def test_the_users_generator_is_left_alone():
    model, data, state = network(), TensorDataset(*rows()), torch.get_rng_state()
    fitted(model, bcl.VCL(epochs=1, batch_size=16), DataLoader(data, 7, shuffle=True))
    assert torch.get_rng_state().equal(state)


class Augmented(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + torch.randn_like(x), y


def test_workers_augment_afresh_on_each_pass_and_alike_under_one_seed():
    def passes():
        with seeded(0):
            loader = DataLoader(Augmented(*rows(4)), 4, num_workers=1)
            task = StreamedTask(loader, None, Task)
            return [task.x, task.weighted(2).x]

    first, again = passes(), passes()
    assert not first[0].equal(first[1])
    torch.testing.assert_close(first, again)


@pytest.mark.parametrize("coreset", [None, bcl.coresets.Random(5)])
@pytest.mark.parametrize("scheme", [bcl.FineTune, bcl.VCL, bcl.OWM])
def test_a_loaders_batch_size_sets_the_steps_of_its_own_update(scheme, coreset):
    x, y = rows(20)
    streamed = fitted(
        network(), scheme(epochs=1), DataLoader(TensorDataset(x, y), 7), coreset=coreset
    )
    plain = fitted(network(), scheme(epochs=1, batch_size=7), x, y, coreset=coreset)
    assert_same(streamed, plain, 1e-10)
    assert streamed.read(x, y, None, {}).roles.batch_size is None


@pytest.mark.parametrize("model", [linear, program])
def test_a_pool_without_targets_is_predicted(model):
    x, y = rows()
    learner = fitted(model(), bcl.Laplace(), x, y)
    expected = learner.predict(x)
    for pool in (TensorDataset(x), DataLoader(x, 7, shuffle=True), Rows([{"x": row} for row in x])):
        prediction = learner.predict(pool)
        torch.testing.assert_close(prediction.mean, expected.mean)
        torch.testing.assert_close(prediction.log_prob(y), expected.log_prob(y))
