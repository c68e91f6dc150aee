import gzip

import pytest
import torch

import bayes_cl as bcl
from bayes_cl.data import images

X, Y = torch.arange(240.0).view(60, 2, 2), torch.arange(60) % 6


@pytest.mark.parametrize(
    "scenario, heads, labels, outputs",
    [
        ("task", [0, 1, 2], [0, 1], 2),
        ("domain", [None] * 3, [0, 1], 2),
        ("class", [None] * 3, [4, 5], 6),
    ],
)
def test_a_scenario_decides_heads_and_labels(scenario, heads, labels, outputs):
    stream = bcl.data.split((X, Y), (X[:12], Y[:12]), scenario=scenario)
    assert [task.head for task in stream] == heads and stream.scenario == scenario
    assert (
        stream[2].x.equal(X[Y >= 4])
        and stream[2].test_y.tolist() == labels * 2
        and stream[2].outputs == outputs
    )


class Items(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return self.item(row)


def test_a_dataset_is_read_through_its_transforms():
    doubled = Items(lambda row: (2 * X[row].numpy(), int(Y[row]), 0))
    task = bcl.data.split(doubled, torch.utils.data.TensorDataset(X, Y), scenario="class")[2]
    assert task.x.equal(2 * X[Y >= 4]) and task.test_x.equal(X[Y >= 4]) and task.y.equal(Y[Y >= 4])
    with pytest.warns(bcl.InferenceWarning, match="transforms are random"):
        bcl.data.permuted(Items(lambda row: (X[row] + torch.rand(()), Y[row])), (X, Y))
    with pytest.raises(bcl.InputError, match="ToTensor"):
        bcl.data.split(Items(lambda row: (object(), 0)), (X, Y))
    with pytest.raises(bcl.InputError, match="with one label"):
        bcl.data.split(Items(lambda row: (X[row], X[row], Y[row])), (X, Y))


def test_permuted_tasks_share_one_copy_and_permute_test_rows_alike():
    stream = bcl.data.permuted((X, Y), (X, Y), tasks=4, scenario="class")
    assert {task.train.inputs.data_ptr() for task in stream} == {X.data_ptr()}
    assert all(
        task.x.equal(task.test_x) and task.x.flatten(1).sort().values.equal(X.flatten(1))
        for task in stream
    )
    assert not stream[0].x.equal(stream[1].x) and stream[3].y.equal(Y + 18)


def test_validation_rows_come_from_training_rows_and_are_held_out_of_every_task():
    stream = bcl.data.permuted((X, Y), (-X, Y), tasks=2).validation(0.25)
    ids = [[set((x.sum((1, 2)) // 16).tolist()) for x in (task.x, task.test_x)] for task in stream]
    assert (
        ids[0] == ids[1]
        and len(ids[0][1]) == 15
        and sorted(ids[0][0] | ids[0][1]) == list(range(60))
    )


def write_idx(folder, compress):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for kind, values in (("images-idx3", X), ("labels-idx1", Y)):
            header = bytes([0, 0, 8, values.dim()]) + b"".join(
                size.to_bytes(4) for size in values.shape
            )
            content = header + values.to(torch.uint8).numpy().tobytes()
            (folder / f"{part}-{kind}-ubyte{'.gz' * compress}").write_bytes(
                gzip.compress(content) if compress else content
            )


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("inner", [".", "MNIST/raw"])
def test_idx_folders_are_read_and_never_written(tmp_path, inner, compress):
    write_idx(tmp_path / inner, compress)
    files = sorted(tmp_path.rglob("*"))
    assert bcl.data.load("split-mnist", tmp_path)[1].x.equal(X.flatten(1)[Y // 2 == 1] / 255)
    assert sorted(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("compress", [False, True])
def test_a_truncated_or_missing_file_is_named(tmp_path, compress):
    write_idx(tmp_path, compress)
    (path,) = tmp_path.glob("train-images*")
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(ValueError, match="train-images"):
        images.mnist(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match="MNIST is not in"):
        images.mnist(tmp_path)


def test_a_download_is_used_and_a_failed_one_says_what_to_do(tmp_path, monkeypatch):
    def offline(root, download):
        raise RuntimeError("Error downloading")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.MNIST", offline)
    monkeypatch.setattr(
        "torchvision.datasets.FashionMNIST",
        lambda root, download: write_idx(root / "FashionMNIST/raw", True),
    )
    with pytest.raises(ValueError, match="--data-dir"):
        bcl.data.split_mnist()
    assert len(bcl.data.split_fashion()) == 3


def test_notmnist_is_read_from_a_folder_and_never_downloaded(tmp_path):
    with pytest.raises(bcl.InputError, match="notMNIST cannot be downloaded"):
        bcl.data.load("split-notmnist")
    write_idx(tmp_path / "notMNIST", True)
    assert len(bcl.data.load("split-notmnist", tmp_path)) == 3
