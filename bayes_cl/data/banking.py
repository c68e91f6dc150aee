"""Banking77 (Casanueva et al., 2020): 13,083 questions to a bank, each with one of 77 intents."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from bayes_cl.data.images import Folder
from bayes_cl.errors import InputError

Texts = tuple[list[str], Tensor]


def banking77(data_dir: Folder) -> tuple[Texts, Texts]:
    """(train, test): the questions, and their intents, numbered in alphabetical order."""
    root = Path(data_dir or ".").expanduser()
    folder = root / "banking77" if (root / "banking77").is_dir() else root
    try:
        train, test = (
            pd.read_csv(folder / f"{part}.csv", usecols=["text", "category"])
            for part in ("train", "test")
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Banking77 needs train.csv and test.csv in {folder}, with the columns text and "
            "category; get them from banking_data in PolyAI's task-specific-datasets, "
            f"and give their folder with --data-dir ({error})"
        ) from None
    intents = pd.Index(sorted({*train["category"], *test["category"]}))

    def numbered(frame: pd.DataFrame) -> Texts:
        return list(frame["text"]), torch.tensor(intents.get_indexer(frame["category"]))

    return numbered(train), numbered(test)
