"""Learners as scikit-learn estimators. Each call of `partial_fit` is one task."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from bayes_cl.continual import Learner
from bayes_cl.errors import InputError, require_count, require_positive, unknown
from bayes_cl.memory import require_memory
from bayes_cl.models import Model
from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.heads import GrowingLinear
from bayes_cl.models.networks.module import from_module
from bayes_cl.models.prediction import Prediction
from bayes_cl.pasts.coresets import Coreset, Moments, Random
from bayes_cl.pasts.coresets.moments import MOST_INPUTS
from bayes_cl.randomness import seeded
from bayes_cl.schemes import Auto, Laplace, Scheme
from bayes_cl.task import Roles, Task, as_task

_KEPT_NUMBERS = 2**20
_LEAST_KEPT_ROWS = 1000
_WIDE = 128  # columns


class _Continual(BaseEstimator):
    learner_: Learner

    def __init__(
        self,
        scheme: Scheme | None = None,
        *,
        hidden: Sequence[int] = (),
        prior_scale: float | str | None = None,
        model: Model | None = None,
        coreset: Coreset | None = None,
        random_state: Any = None,
    ) -> None:
        self.scheme = scheme
        self.hidden = hidden
        self.prior_scale = prior_scale
        self.model = model
        self.coreset = coreset
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def _forget(self) -> None:
        if hasattr(self, "learner_"):
            del self.learner_

    def _learn(self, task: Task, likelihood: likelihoods.Likelihood) -> Self:
        if hasattr(self, "learner_"):
            learner = self.learner_
        else:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            model = self.model or self._network(task.x.shape[1], likelihood, seed)
            coreset = self.coreset
            if self.scheme is None and coreset is None and task.roles.classes:
                coreset = self._memory(task.x.shape[1])
            is_deep_regression = (
                self.model is None and np.size(self.hidden) and likelihood.gaussian_noise
            )
            scheme = self.scheme or (Auto() if is_deep_regression else Laplace())
            learner = Learner(model, scheme, coreset, seed)
        learner.update(*([task] if task.roles.classes else [task.x, task.y]))
        self.learner_ = learner  # only now, so that a first fit that fails leaves it unfitted
        return self

    def _memory(self, columns: int) -> Coreset:
        """A Gaussian alone cannot teach a new class that the earlier rows are not its own.

        Rows can, whatever their distribution, but too few of a wide table's fit.
        """
        if self.model is None and _WIDE < columns <= MOST_INPUTS:
            return Moments()
        return Random(budget=max(_LEAST_KEPT_ROWS, _KEPT_NUMBERS // columns))

    def _network(self, inputs: int, likelihood: likelihoods.Likelihood, seed: int) -> Model:
        sizes = [inputs, *np.atleast_1d(self.hidden).tolist(), 1]
        for width in sizes[1:-1]:
            require_count(hidden=width)
        weights = sum(before * after for before, after in itertools.pairwise(sizes))
        require_memory(f"a network of {weights:,} weights", 8 * weights, "use narrower layers")
        with seeded(seed):
            linear = [nn.Linear(*pair, dtype=torch.float64) for pair in itertools.pairwise(sizes)]
        layers = [part for layer in linear for part in (layer, nn.ReLU())]
        last = GrowingLinear(sizes[-2]).double() if likelihood.softmax else linear[-1]
        return from_module(nn.Sequential(*layers[:-2], last), likelihood, self.prior_scale)

    def _predictive(self, x: Any) -> Prediction:
        check_is_fitted(self)
        return self.learner_.predict(validate_data(self, x, dtype=np.float64, reset=False))


class ContinualClassifier(ClassifierMixin, _Continual):
    """A Bayesian classifier whose posterior after one `partial_fit` is the prior of the next.

    Args:
        scheme: any scheme. By default `Laplace()`, with a coreset of real rows or of moments.
        hidden: the widths of ReLU layers. With none, the model is softmax regression.
        prior_scale: the prior sd of each weight, or "fan_in". By default as in `from_module`.
        model: your own model instead of that network. It sees each label as its place in the
            order of arrival, and takes new ones only if it ends in a `GrowingLinear`.
        coreset: rows to keep; one of `bayes_cl.coresets`.
        random_state: as in scikit-learn.

    Attributes:
        classes_: the labels, in the order of the probabilities.
        learner_: the `Learner`, for its posterior, its history and its checkpoints.
    """

    classes_: np.ndarray
    _arrivals: list[Any]  # the labels in the order of the model's outputs

    def fit(self, X: Any, y: Any) -> Self:
        """Start from the prior, and learn these rows as one task."""
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn one more task, which may bring new labels.

        Labels that are announced in `classes` also learn from these rows that they are not theirs.
        """
        first = not hasattr(self, "learner_")
        X, y = validate_data(self, X, y, dtype=np.float64, reset=first)
        check_classification_targets(y)
        known = [] if first else self._arrivals
        announced = unique_labels(y if classes is None else classes)
        merged = unique_labels(announced, y, *([] if first else [self.classes_]))
        arrivals = list(dict.fromkeys([*known, *merged.tolist()]))
        places = {label: place for place, label in enumerate(arrivals)}
        task = as_task(X, [places[label] for label in y.tolist()])
        if self._grows():
            task = task.replace(roles=Roles(classes=tuple(range(len(arrivals)))))
        elif len(arrivals) > len(fixed := known or announced.tolist()):
            strange = next(label for label in arrivals if label not in fixed)
            raise InputError(
                f"{unknown('label', strange, fixed)} (this model has no GrowingLinear, "
                "so the first task's classes= must list all)"
            )
        elif len(arrivals) < 2:
            raise InputError("y holds only one class; list all of them in classes=")
        self._learn(task, likelihoods.Categorical())
        self.classes_ = merged
        self._arrivals = arrivals
        return self

    def _grows(self) -> bool:
        if self.model is None:
            return True
        parts = self.model.network.module.modules() if self.model.network else ()
        return any(isinstance(part, GrowingLinear) for part in parts)

    def predict_proba(self, X: Any, return_std: bool = False) -> Any:
        """(N, classes): each probability's posterior mean and, with `return_std`, its sd."""
        prediction = self._predictive(X)
        if prediction.probs is None or prediction.probs[0].numel() != len(self.classes_):
            raise InputError(
                f"the model does not give probabilities of {len(self.classes_)} classes"
            )
        probs = _array(prediction.probs)
        # A Bernoulli model gives one variance, which its two probabilities share.
        std = _array(prediction.model_variance.sqrt()) * np.ones_like(probs)
        columns = [self._arrivals.index(label) for label in self.classes_.tolist()]
        return (probs[:, columns], std[:, columns]) if return_std else probs[:, columns]

    def predict(self, X: Any) -> np.ndarray:
        """(N,): the most probable label."""
        probs = self.predict_proba(X)
        return self.classes_[probs.argmax(1)]


class ContinualRegressor(RegressorMixin, _Continual):
    """A Bayesian regressor whose posterior after one `partial_fit` is the prior of the next.

    Args:
        scheme: any scheme. By default `Laplace()`, or `Auto()` with hidden layers.
        hidden: the widths of ReLU layers. With none, the model is linear.
        prior_scale: the prior sd of each weight, or "fan_in". By default as in `from_module`.
        noise: the sd of the noise, in the units of y. By default it is inferred.
        normalize_y: whether the network sees y standardised by the first task's mean and sd.
        model: your own model instead of that network. It sees y as it is.
        coreset: rows to keep; one of `bayes_cl.coresets`.
        random_state: as in scikit-learn.

    Attributes:
        learner_: the `Learner`, for its posterior, its history and its checkpoints.
        target_shift_: y is `target_shift_ + target_scale_ *` the learner's target.
        target_scale_: see above.
    """

    def __init__(
        self,
        scheme: Scheme | None = None,
        *,
        hidden: Sequence[int] = (),
        prior_scale: float | str | None = None,
        noise: float | None = None,
        normalize_y: bool = True,
        model: Model | None = None,
        coreset: Coreset | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            scheme,
            hidden=hidden,
            prior_scale=prior_scale,
            model=model,
            coreset=coreset,
            random_state=random_state,
        )
        self.noise = noise
        self.normalize_y = normalize_y

    def fit(self, X: Any, y: Any) -> Self:
        """Start from the prior, and learn these rows as one task."""
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn one more task."""
        first = not hasattr(self, "learner_")
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, reset=first)
        y = y.astype(np.float64)
        require_positive(noise=self.noise)
        if first:
            self.target_shift_ = 0.0
            self.target_scale_ = 1.0
            if self.normalize_y and self.model is None:
                self.target_shift_ = float(y.mean())
                self.target_scale_ = float(y.std()) if np.ptp(y) else abs(self.target_shift_) or 1.0
        likelihood = likelihoods.Gaussian(
            None if self.noise is None else self.noise / self.target_scale_
        )
        return self._learn(as_task(X, (y - self.target_shift_) / self.target_scale_), likelihood)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """(N,): the predictive mean and, with `return_std`, the sd of a new observation."""
        prediction = self._predictive(X)
        mean = self.target_shift_ + self.target_scale_ * _array(prediction.mean)[:, 0]
        return (mean, self.target_scale_ * _array(prediction.std)[:, 0]) if return_std else mean


def _array(values: torch.Tensor) -> np.ndarray:
    return values.reshape(len(values), -1).double().cpu().numpy()
