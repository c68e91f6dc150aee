"""Digits, MNIST, Fashion-MNIST and notMNIST, as flat rows of pixels between 0 and 1."""

import gzip
import math
import os
import socket
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.files import cache_folder

Pair = tuple[Tensor, Tensor]
Folder = str | os.PathLike[str] | None

_FILES = [
    f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]
_DOWNLOAD_TIMEOUT = 5  # seconds without an answer


def digits() -> tuple[Pair, Pair]:
    """scikit-learn's 1,797 8×8 digits, with a fixed, stratified quarter held out."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    parts = train_test_split(
        (x / 16).astype("float32"), y, test_size=0.25, random_state=0, stratify=y
    )
    x, test_x, y, test_y = map(torch.from_numpy, parts)
    return (x, y), (test_x, test_y)


def mnist(data_dir: Folder = None) -> tuple[Pair, Pair]:
    """(train, test) from `data_dir`, which is only read.

    Without one, torchvision downloads them into a cache.
    """
    return _load("MNIST", data_dir)


def fashion(data_dir: Folder = None) -> tuple[Pair, Pair]:
    """Fashion-MNIST, found as `mnist` is."""
    return _load("FashionMNIST", data_dir)


def notmnist(data_dir: Folder = None) -> tuple[Pair, Pair]:
    """Bulatov's letters A to J, as IDX files like MNIST's. There is no download."""
    if data_dir is None:
        raise InputError(
            "notMNIST cannot be downloaded. Put its four IDX files in a folder and give that as "
            "--data-dir (data_dir= in Python)"
        )
    return _load("notMNIST", data_dir)


def _load(name: str, data_dir: Folder) -> tuple[Pair, Pair]:
    root = Path(data_dir or cache_folder()).expanduser()
    paths = _find(root, name)
    if paths is None and data_dir is None:
        _download(root, name)
        paths = _find(root, name)
    if paths is None:
        raise InputError(
            f"{name} is not in {root}: it needs {', '.join(_FILES)}, gzipped or "
            f"not, there or in {name}/raw"
        )
    x, y, test_x, test_y = map(_read_idx, paths)
    if x.dim() != 3 or y.dim() != 1 or len(x) != len(y) or len(test_x) != len(test_y):
        raise InputError(f"the images and labels in {paths[0].parent} do not belong together")
    return (x.flatten(1) / 255, y.long()), (test_x.flatten(1) / 255, test_y.long())


def _find(root: Path, name: str) -> list[Path] | None:
    for folder in (root / name / "raw", root / name, root / "raw", root):
        spellings = [
            [
                folder / (form + end)
                for form in (file, file.replace("-idx", ".idx"))
                for end in ("", ".gz")
            ]
            for file in _FILES
        ]
        paths = [next(filter(Path.is_file, options), None) for options in spellings]
        if all(paths):
            return [path for path in paths if path]
    return None


def _download(root: Path, name: str) -> None:
    from torchvision import datasets

    timeout = socket.getdefaulttimeout()
    # torchvision sets no timeout, and would hang behind a firewall.
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        getattr(datasets, name)(root, download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(
            f"could not download {name}. Put its four IDX files in a folder and give that as "
            "--data-dir (data_dir= in Python), or use split-digits, which needs no download"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _read_idx(path: Path) -> Tensor:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if len(content) < 8 or content[:3] != b"\0\0\x08":
        raise InputError(f"{path} is not an IDX file of bytes")
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[offset : offset + 4]) for offset in range(4, start, 4)]
    if len(content) - start != math.prod(shape):
        raise InputError(
            f"{path} is truncated or damaged: it does not hold the {shape} bytes that it announces"
        )
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy())
