"""A user's table as a stream of tasks, scaled with only what each task could have known."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayes_cl.data.scenarios import SCENARIOS
from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.data.tables.cells import Cells
from bayes_cl.data.tables.columns import Coded, code_rows, code_table
from bayes_cl.data.tables.files import find_column, read
from bayes_cl.errors import InputError, require_choice, require_count
from bayes_cl.models.prediction import Prediction
from bayes_cl.randomness import derive_seed


@dataclass(frozen=True, eq=False)
class _Scaling:
    """Each column's centre and spread. Each is NaN until a task's training rows give it, and then never changes."""

    centre: np.ndarray
    spread: np.ndarray

    def after(self, x: np.ndarray) -> _Scaling:
        rows = pd.DataFrame(x)  # its means skip gaps, and are NaN for an empty column
        mean = rows.mean().clip(
            rows.min(), rows.max()
        )  # rounding must not make a constant column vary
        centre = np.where(np.isnan(self.centre), mean, self.centre)
        spread = np.sqrt(((rows - centre) ** 2).mean().to_numpy())
        return _Scaling(centre, np.where(np.isnan(self.spread) & (spread > 0), spread, self.spread))

    def apply(self, x: np.ndarray, scale: bool) -> np.ndarray:
        values = (x - self.centre) / self.spread if scale else np.where(np.isnan(x), self.centre, x)
        return np.where(np.isnan(values), 0, values)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableStream(Stream):
    """The tasks of a table, and the way between the user's rows and units and the model's.

    Attributes:
        target_shift: a regression target in the user's units is `target_shift + target_scale * y`.
        target_scale: so an error there is this many times larger, and a log density is lower by its log.
    """

    target_shift: float = 0.0
    target_scale: float = 1.0
    _coded: Coded = field(repr=False)
    _scale: bool = field(repr=False)
    _scaling: _Scaling = field(repr=False)

    @property
    def columns(self) -> tuple[str, ...]:
        """What each column of `x` holds: "mass" for numbers, "sex=female" for an indicator."""
        return tuple(column for feature in self._coded.features for column in feature.columns)

    @property
    def classes(self) -> tuple[Any, ...]:
        """The user's label for each value of `y`. Empty for regression."""
        return self._coded.classes

    def encode(
        self, rows: Any, *, decimal: str | None = None, encoding: str | None = None
    ) -> Tensor:
        """`x` for new rows, from a path or a data frame that has the columns in use."""
        require_choice("decimal mark", decimal, None, ".", ",")
        features = self._coded.features
        frame = read(rows, features[0].name, encoding)
        exact = [find_column(frame, feature.name) for feature in features if feature.exact]
        x = code_rows(features, Cells(frame, decimal, exact))
        return _tensor(self._scaling.apply(x, self._scale))

    def decode(self, prediction: Prediction) -> pd.DataFrame:
        """A prediction in the user's terms: `mean`, `std` and `model_std`, or `label` and each `p(class)`."""
        if self.classes:
            if prediction.probs is None or prediction.probs.shape[1:] != (len(self.classes),):
                raise InputError(
                    f"the prediction does not give probabilities of the table's {len(self.classes)} classes"
                )
            probs = prediction.probs.cpu().numpy()
            frame = pd.DataFrame(probs, columns=[f"p({label})" for label in self.classes])
            frame.insert(0, "label", [self.classes[index] for index in probs.argmax(1)])
            return frame
        if prediction.mean.numel() != len(prediction.mean):
            raise InputError(
                "the prediction has several values a row, but the table's target is one number"
            )
        parts = {
            "mean": prediction.mean,
            "std": prediction.std,
            "model_std": prediction.model_variance.sqrt(),
        }
        frame = pd.DataFrame(
            {name: part.double().cpu().numpy().ravel() for name, part in parts.items()}
        )
        return frame * self.target_scale + [self.target_shift, 0, 0]

    def __getitem__(self, index: Any) -> Any:
        # A forward slice keeps its scaling, so that one learner can go on from stream[:3] to stream[3:].
        backward = isinstance(index, slice) and (index.step or 1) < 0
        return _rescaled(super().__getitem__(index)) if backward else super().__getitem__(index)

    def reordered(self, order: Sequence[int]) -> TableStream:
        """The same tasks in another order, scaled afresh, since another task now comes first."""
        return _rescaled(super().reordered(order))

    def validation(self, fraction: float = 0.1, seed: int = 0) -> TableStream:
        """A stream for tuning, scaled afresh without its validation rows."""
        return _rescaled(super().validation(fraction, seed))


def _tensor(values: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values)).to(torch.get_default_dtype())
    if not tensor.isfinite().all():
        raise InputError(
            f"the table holds numbers too large for {tensor.dtype}; change their units"
        )
    return tensor


def _unfitted(coded: Coded) -> _Scaling:
    numeric = np.array(
        [feature.levels is None for feature in coded.features for _ in feature.columns]
    )
    return _Scaling(
        np.where(numeric, np.nan, 0), np.where(numeric, np.nan, 1)
    )  # indicators stay 0 or 1


def _rescaled(stream: Any) -> TableStream:
    """The stream with `x` and `y` made from the table, task by task in its present order."""
    if not stream.tasks:
        return stream
    coded, scaling = stream._coded, _unfitted(stream._coded)
    x = torch.zeros(coded.x.shape)
    for task in stream.tasks:
        scaling = scaling.after(coded.x[task.train.rows.numpy()])
        rows = torch.cat([task.train.rows, task.test.rows])
        x[rows] = _tensor(scaling.apply(coded.x[rows.numpy()], stream._scale))
    shift, scale = 0.0, 1.0
    if stream._scale and not coded.classes:
        first = coded.y[stream.tasks[0].train.rows.numpy()]
        shift = float(first.mean())
        scale = float(first.std()) if np.ptp(first) else abs(shift) or 1.0
    y = torch.from_numpy(coded.y) if coded.classes else _tensor((coded.y - shift) / scale)
    tasks = tuple(
        replace(task, train=View(x, y, task.train.rows), test=View(x, y, task.test.rows))
        for task in stream.tasks
    )
    return replace(stream, tasks=tasks, target_shift=shift, target_scale=scale, _scaling=scaling)


def table(
    source: Any,
    target: str,
    task_column: str | None = None,
    tasks: int | None = None,
    *,
    kind: str | None = None,
    scenario: str = "domain",
    features: Sequence[str] | None = None,
    categorical: Sequence[str] = (),
    missing: str = "impute",
    scale: bool = True,
    test_fraction: float = 0.25,
    seed: int = 0,
    decimal: str | None = None,
    encoding: str | None = None,
) -> TableStream:
    """A table as tasks with `x` (N, columns) and `y` (N,). The stream's `notes` say what was decided.

    Args:
        source: a data frame, or the path of a CSV, TSV, Parquet or npz file.
        target: the column to predict.
        task_column: the column that names each row's task.
        tasks: or else, how many equal tasks to cut the rows into, in their order.
        kind: "classification" or "regression". By default, text and a few whole numbers are classes.
        scenario: "task" gives each task its own head; "domain" and "class" do not.
        features: the columns of `x`, in order. By default all, less identifiers, dates and mostly empty ones.
        categorical: columns to take as labels exactly as written, even if they hold numbers.
        missing: "impute" missing features, or "drop" their rows.
        scale: whether to standardise numbers and a regression target. If not, they keep the user's units.
        test_fraction: the share of each task's rows that is held out, at random.
        seed: decides which rows those are.
        decimal: "." or ",", where the file leaves it open.
        encoding: of a text file that is neither Unicode nor Windows-1252.
    """
    if (task_column is None) == (tasks is None):
        raise InputError(
            "give either the column that names the tasks (--task-column) or their number (--tasks)"
        )
    require_count(tasks=tasks)
    require_choice("kind", kind, None, "classification", "regression")
    require_choice("scenario", scenario, *SCENARIOS)
    require_choice("rule for missing cells", missing, "impute", "drop")
    require_choice("decimal mark", decimal, None, ".", ",")
    if not 0 < test_fraction < 1:
        raise InputError(f"the test fraction must lie between 0 and 1, not {test_fraction!r}")
    features = [features] if isinstance(features, str) else features
    categorical = [categorical] if isinstance(categorical, str) else categorical
    frame = read(source, target, encoding)
    coded = code_table(
        frame, target, task_column, tasks, kind, features, categorical, missing, decimal
    )

    parts, unset = [], torch.empty(0)
    for index, (name, rows) in enumerate(coded.tasks.items()):
        shuffled = np.random.default_rng(derive_seed(seed, "test rows", index)).permutation(rows)
        held = min(max(1, round(test_fraction * len(rows))), len(rows) - 1)
        test, train = (
            View(unset, unset, torch.from_numpy(np.sort(part)))
            for part in np.split(shuffled, [held])
        )
        parts.append(
            StreamTask(
                name, train, test, len(coded.classes) or 1, index if scenario == "task" else None
            )
        )
    name = Path(source).name if isinstance(source, str | os.PathLike) else "table"
    kind = "classification" if coded.classes else "regression"
    return _rescaled(
        TableStream(
            name,
            tuple(parts),
            scenario,
            kind,
            coded.notes,
            _coded=coded,
            _scale=scale,
            _scaling=_unfitted(coded),
        )
    )
