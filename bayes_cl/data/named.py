"""The standard streams, by the names that the command line uses."""

from collections.abc import Sequence

from bayes_cl.data import images
from bayes_cl.data.images import Folder
from bayes_cl.data.scenarios import permuted, split
from bayes_cl.data.stream import Stream
from bayes_cl.errors import InputError, require_choice, require_count

Classes = int | Sequence[Sequence[int]]


def split_digits(scenario: str = "task", classes: Classes = 2) -> Stream:
    """Five pairs of scikit-learn's digits. Needs no download."""
    return split(*images.digits(), classes, scenario, "split-digits")


def split_mnist(data_dir: Folder = None, scenario: str = "task", classes: Classes = 2) -> Stream:
    return split(*images.mnist(data_dir), classes, scenario, "split-mnist")


def split_fashion(data_dir: Folder = None, scenario: str = "task", classes: Classes = 2) -> Stream:
    return split(*images.fashion(data_dir), classes, scenario, "split-fashion")


def permuted_digits(tasks: int = 10, scenario: str = "domain", seed: int = 0) -> Stream:
    require_count(tasks=tasks)
    return permuted(*images.digits(), tasks, scenario, seed, "permuted-digits")


def permuted_mnist(
    data_dir: Folder = None, tasks: int = 10, scenario: str = "domain", seed: int = 0
) -> Stream:
    require_count(tasks=tasks)
    return permuted(*images.mnist(data_dir), tasks, scenario, seed, "permuted-mnist")


def permuted_fashion(
    data_dir: Folder = None, tasks: int = 10, scenario: str = "domain", seed: int = 0
) -> Stream:
    require_count(tasks=tasks)
    return permuted(*images.fashion(data_dir), tasks, scenario, seed, "permuted-fashion")


NAMES = tuple(
    f"{kind}-{source}"
    for kind in ("split", "permuted")
    for source in ("digits", "mnist", "fashion", "notmnist")
)


def load(
    name: str, data_dir: Folder = None, scenario: str | None = None, tasks: int | None = None
) -> Stream:
    """One of `NAMES`, in its usual scenario and length unless they are given."""
    require_choice("data set", name, *NAMES)
    require_count(tasks=tasks)
    kind, source = name.split("-")
    train, test = images.digits() if source == "digits" else getattr(images, source)(data_dir)
    if kind == "permuted":
        return permuted(train, test, tasks or 10, scenario or "domain", name=name)
    stream = split(train, test, 2, scenario or "task", name)
    if tasks and tasks > len(stream):
        raise InputError(f"{name} has {len(stream)} tasks, not {tasks}")
    return stream[:tasks]
