"""The things that a comparison compares."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bayes_cl.errors import InputError, require_count
from bayes_cl.experiments.inputs import own_code, specs
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.schemes import BUILT_IN, Scheme


@dataclass(frozen=True)
class Arm:
    """One row of a comparison: a scheme, and whatever else differs from the other rows.

    Attributes:
        scheme: a scheme, or its spec.
        coreset: a coreset, or its spec. By default the comparison's; "none" for none even so.
        model: by default the comparison's.
        draws: how many draws each prediction averages. By default as `Learner.predict` chooses.
    """

    scheme: Any
    coreset: Any = None
    model: Any = None
    draws: int | None = None


ArmLike = str | Scheme | Arm


def name_arms(
    schemes: ArmLike | Iterable[ArmLike] | Mapping[str, ArmLike], coreset: Any, model: Any
) -> dict[str, Arm]:
    """Arms by name, with specs parsed, own code loaded, and the shared coreset and model set.

    Several models, in a list or a dict that names them, each meet every scheme.
    """
    if is_several(model):
        return _crossed(schemes, coreset, model)
    if isinstance(schemes, Mapping):
        given: list[tuple[Any, ArmLike]] = list(schemes.items())
    else:
        several = isinstance(schemes, Iterable) and not isinstance(schemes, str)
        given = [(None, item) for item in (schemes if several else [schemes])]  # type: ignore[union-attr,misc]
    arms: dict[str, Arm] = {}
    for name, item in given:
        arm = item if isinstance(item, Arm) else Arm(item)
        name = (
            "+".join(_spec(part) for part in (arm.scheme, arm.coreset) if part)
            if name is None
            else str(name)
        )
        if name in arms:
            raise InputError(
                f"{name} is given twice; each scheme of a comparison needs its own name"
            )
        arms[name] = _resolved(arm, coreset, model)
    if not arms:
        raise InputError("there is no scheme to compare")
    return arms


def is_several(model: Any) -> bool:
    return isinstance(model, list | tuple | Mapping)


def _crossed(schemes: Any, coreset: Any, models: Any) -> dict[str, Arm]:
    if not isinstance(models, Mapping):
        names = list(map(_model_name, models))
        if len(set(names)) < len(names):
            raise InputError(
                f"the models are called {', '.join(names)}; each needs its own name, which a dict "
                "can give it"
            )
        models = dict(zip(names, models, strict=True))
    if not models:
        raise InputError("there is no model to compare")
    arms = name_arms(schemes, coreset, None)
    if own := [name for name, arm in arms.items() if arm.model is not None]:
        raise InputError(f"{own[0]} has a model of its own, so it cannot meet several others")
    return {
        f"{name} with {scheme}": _resolved(arm, None, model)
        for name, model in models.items()
        for scheme, arm in arms.items()
    }


def _model_name(model: Any) -> str:
    if isinstance(model, str):
        return model.rpartition(":")[2]
    return getattr(getattr(model, "fn", model), "__name__", type(model).__name__)


def _resolved(arm: Arm, coreset: Any, model: Any) -> Arm:
    require_count(draws=arm.draws)
    scheme, attached = (
        specs.split_arm(arm.scheme) if isinstance(arm.scheme, str) else (arm.scheme, None)
    )
    coreset = attached or arm.coreset or coreset
    model = model if arm.model is None else arm.model
    return Arm(
        specs.parse_scheme(scheme) if isinstance(scheme, str) else scheme,
        specs.parse_coreset(coreset) if isinstance(coreset, str) else coreset,
        own_code.load(model) if isinstance(model, str) else model,
        arm.draws,
    )


def _spec(part: str | Scheme | Coreset) -> str:
    """A scheme or a coreset as the command line names it, without its default settings."""
    if isinstance(part, str):
        return part.strip()
    kind = type(part)
    name = next(
        (name for name, known in (BUILT_IN | specs.CORESETS).items() if known is kind),
        kind.__name__,
    )
    settings = []
    for field in dataclasses.fields(part) if dataclasses.is_dataclass(kind) else ():  # type: ignore[arg-type]
        value = getattr(part, field.name)
        if isinstance(value, bool | int | float | str | tuple):
            settings += [f"{field.name}={value}"] * (value != field.default)
        elif value is not None:
            settings.append(f"{field.name}={getattr(value, '__name__', None) or _spec(value)}")
    return f"{name}:{','.join(settings)}" if settings else name
