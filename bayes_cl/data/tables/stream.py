"""A user's table as a stream of tasks, scaled with only what each task could have known."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from bayes_cl.arrays import rounds
from bayes_cl.data.scenarios import SCENARIOS
from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.data.tables import coding, scaling
from bayes_cl.data.tables.cells import Table
from bayes_cl.data.tables.files import read
from bayes_cl.data.tables.tasks import cut, usable_rows
from bayes_cl.errors import InputError, require_choice
from bayes_cl.models.prediction import Prediction
from bayes_cl.randomness import derive_seed


@dataclass(frozen=True, eq=False, kw_only=True)
class TableStream(Stream):
    """The tasks of a table, and the way between the user's rows and units and the model's.

    Attributes:
        classes: the user's label for each value of `y`. Empty for regression.
        target_shift: a regression target in the user's units is `target_shift + target_scale * y`.
        target_scale: so an error there is this many times larger.
    """

    classes: tuple[Any, ...] = ()
    target_shift: float = 0.0
    target_scale: float = 1.0
    _x: np.ndarray = field(repr=False)  # in the user's units, as is _y
    _y: np.ndarray = field(repr=False)
    _features: list[coding.Feature] = field(repr=False)
    _marks: set[str] = field(repr=False)
    _scale: bool = field(repr=False)
    _scaling: Any = field(default=None, repr=False)

    @property
    def columns(self) -> tuple[str, ...]:
        """What each column of `x` holds: "mass" for numbers, "sex=female" for an indicator."""
        return tuple(column for feature in self._features for column in feature.columns)

    def encode(
        self, rows: Any, *, decimal: str | None = None, encoding: str | None = None
    ) -> torch.Tensor:
        """`x` for new rows, from a path or a data frame whose cells mean what the table's did."""
        frame = read(rows, [self._features[0].name], encoding)
        categorical = [feature.name for feature in self._features if feature.exact]
        x = coding.code_rows(Table(frame, [], decimal, categorical, self._marks), self._features)
        x = self._scaling.apply(x, self._scale)
        if self._scale:
            scaling.warn_if_far(self.columns, x)
        return _tensor(x)

    def decode(self, prediction: Prediction) -> pd.DataFrame:
        """In the user's terms: `mean`, `std` and `model_std`, or `label` and each `p(class)`."""
        if self.classes:
            if prediction.probs is None or prediction.probs.shape[1:] != (len(self.classes),):
                raise InputError(f"the prediction lacks the table's {len(self.classes)} classes")
            probs = prediction.probs.cpu().numpy()
            frame = pd.DataFrame(probs, columns=[f"p({label})" for label in self.classes])
            frame.insert(0, "label", [self.classes[index] for index in probs.argmax(1)])
            return frame
        if prediction.mean.numel() != len(prediction.mean):
            raise InputError("the prediction has several values a row, but the target has one")
        parts = (prediction.mean, prediction.std, prediction.model_variance.sqrt())
        values = np.column_stack([part.double().cpu().numpy().ravel() for part in parts])
        frame = pd.DataFrame(values, columns=["mean", "std", "model_std"])
        return frame * self.target_scale + [self.target_shift, 0, 0]

    def __getitem__(self, index: Any) -> Any:
        # A forward slice keeps its scaling, so a learner can go on from stream[:3] to stream[3:].
        part = super().__getitem__(index)
        backward = isinstance(index, slice) and (index.step or 1) < 0
        return _rescaled(part) if backward and part else part

    def reordered(self, order: Sequence[int]) -> Self:
        """The same tasks in another order, scaled afresh, since another task now comes first."""
        return _rescaled(super().reordered(order))

    def prequential(self) -> Self:
        """With the rows that were held out back among the others, and scaled afresh."""

        def joined(task: StreamTask) -> StreamTask:
            rows = replace(task.train, rows=torch.cat([task.train.rows, task.test.rows]).unique())
            return replace(task, train=rows, test=rows)

        return _rescaled(replace(self, tasks=tuple(map(joined, self))))

    def validation(self, fraction: float = 0.1, seed: int = 0) -> Self:
        """A stream for tuning, scaled afresh without its validation rows."""
        return _rescaled(super().validation(fraction, seed))


def _tensor(values: np.ndarray) -> torch.Tensor:
    """In torch's default dtype, unless that would lose whole units, as of an unscaled Unix time."""
    tensor = torch.tensor(np.ascontiguousarray(values))
    if not rounds(tensor, torch.get_default_dtype()).any():
        tensor = tensor.to(torch.get_default_dtype())
    if not tensor.isfinite().all():
        raise InputError(f"the table holds numbers too large for {tensor.dtype}; change the units")
    return tensor


def _rescaled(stream: Any) -> Any:
    """The stream with `x` and `y` made from the table, task by task in its present order."""
    training = np.concatenate([task.train.rows for task in stream])
    indicators = [bool(feature.levels) for feature in stream._features for _ in feature.columns]
    fitted = scaling.Scaling(stream._x[training], indicators)
    x = np.zeros_like(stream._x)
    for task in stream:
        fitted.learn(stream._x[task.train.rows.numpy()])
        rows = np.concatenate([task.train.rows, task.test.rows])
        x[rows] = fitted.apply(stream._x[rows], stream._scale)
    y = stream._y
    if stream._scale and not stream.classes:
        shift, scale = scaling.target_scaling(y[stream[0].train.rows.numpy()], y[training])
        stream = replace(stream, target_shift=shift, target_scale=scale)
        y = (y - shift) / scale
        scaling.warn_if_far(("the target",), y[:, None])
    if stream._scale:
        scaling.warn_if_far(stream.columns, x)
    view = partial(View, _tensor(x), torch.tensor(y) if stream.classes else _tensor(y))
    tasks = (replace(t, train=view(t.train.rows), test=view(t.test.rows)) for t in stream)
    return replace(stream, tasks=tuple(tasks), _scaling=fitted)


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
    """A table as tasks with `x` (N, columns) and `y` (N,). Its `notes` say what was decided.

    Args:
        source: a data frame, or the path of a CSV (compressed or not), xlsx, Parquet or npz file.
        target: the column to predict.
        task_column: the column that names each row's task.
        tasks: or else, how many equal tasks to cut the rows into, in their order.
        kind: "classification" or "regression". By default text or a few whole numbers are classes.
        scenario: "task" gives each task its own head; "domain" and "class" do not.
        features: the columns of `x`. By default all but identifiers, dates and mostly empty ones.
        categorical: columns to take as labels exactly as written, even if they hold numbers.
        missing: "impute" missing features, or "drop" their rows.
        scale: whether to standardise numbers and a regression target, or keep the user's units.
        test_fraction: the share of each task's rows that is held out, at random.
        seed: decides which rows those are.
        decimal: "." or ",", where the file leaves it open.
        encoding: of a text file that is neither Unicode nor Windows-1252.
    """
    require_choice("kind", kind, None, "classification", "regression")
    require_choice("scenario", scenario, *SCENARIOS)
    require_choice("rule for missing cells", missing, "impute", "drop")
    if not 0 < test_fraction < 1:
        raise InputError(f"the test fraction must lie between 0 and 1, not {test_fraction!r}")
    frame = read(source, [target], encoding)
    categorical = [*np.atleast_1d(categorical), *frame.select_dtypes("category")]
    cells = Table(frame, [*frame.attrs["notes"]], decimal, categorical)
    roles = [cells.find(name) for name in (target, task_column) if name is not None]
    names = [name for name in frame if name not in roles]
    if features is not None:
        names = list(dict.fromkeys(map(cells.find, np.atleast_1d(features))))
    if not names or len({*roles, *names}) < len(roles) + len(names):
        raise InputError("the target, the task column and a feature must be different columns")

    cells = usable_rows(cells, roles, names)
    chosen = coding.choose_features(cells, names, len(frame) if features is None else None)
    cells, x = coding.code_features(cells, chosen, missing)
    y, classes, note = coding.code_target(cells[target], kind)
    parts = []
    view = partial(View, torch.empty(0), torch.empty(0))  # until the rows are scaled
    for index, (name, rows) in enumerate(cut(cells, task_column, tasks, least=2).items()):
        shuffled = np.random.default_rng(derive_seed(seed, "test rows", index)).permutation(rows)
        held = min(max(1, round(test_fraction * len(rows))), len(rows) - 1)
        test, train = (view(torch.tensor(np.sort(part))) for part in np.split(shuffled, [held]))
        head = index if scenario == "task" else None
        parts.append(StreamTask(name, train, test, len(classes) or 1, head))
    kind = "classification" if classes else "regression"
    hidden: Any = {"_x": x, "_y": y, "_features": chosen, "_marks": cells.marks, "_scale": scale}
    described = (frame.attrs["name"], tuple(parts), scenario, kind, (note, *cells.notes))
    return _rescaled(TableStream(*described, classes=classes, **hidden))
