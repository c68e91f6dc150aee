"""A sweep's TOML file, checked. docs/compare.md describes it."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from bayes_cl.errors import InputError, unknown


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, str_min_length=1)


class DataSection(_Section):
    """A standard name or a table's path, with the settings of `data.load` and `data.table`."""

    source: str
    data_dir: str | None = None
    scenario: str | None = None
    tasks: int | None = None
    target: str | None = None
    task_column: str | None = None
    kind: str | None = None
    features: list[str] | None = None
    categorical: list[str] | None = None
    missing: str | None = None
    scale: bool | None = None
    test_fraction: float | None = None
    decimal: str | None = None
    encoding: str | None = None


class ModelSection(_Section):
    """Either `source`, as `file.py:name`, or the settings of a `Network`."""

    source: str | None = None
    hidden: list[int] | None = None
    prior_scale: (
        float | Literal["fan_in", "inverse_fan_in", "evidence", "evidence_by_layer"] | None
    ) = None


_BY_SOURCE = BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value)


class SweepFile(_Section):
    data: Annotated[DataSection, _BY_SOURCE]
    schemes: dict[str, dict[str, Any]] = Field(min_length=1)
    model: Annotated[ModelSection, _BY_SOURCE] = ModelSection()
    coresets: list[str] = Field(["none"], min_length=1)
    seeds: int | list[int] = 3
    validation_seeds: int | list[int] | None = None
    orders: int | list[list[int]] = 1
    validation: float = Field(0.2, gt=0, lt=1)
    evaluate: Literal["each", "last"] = "each"
    select: Literal["accuracy", "rmse", "nll", "ece"] | None = None


_SECTIONS: dict[object, type[_Section]] = {"data": DataSection, "model": ModelSection}


def read_sweep(path: Path) -> SweepFile:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        return SweepFile.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text, as TOML must be; save it again as UTF-8"
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error)}") from None


def _explain(error: ValidationError) -> str:
    # A misspelt key is also a missing one, and the misspelling says more.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first, *rest = problem["loc"]
    section = _SECTIONS.get(first) if rest else None
    if problem["type"] == "extra_forbidden":
        if rest and rest[0] in SweepFile.model_fields:
            return f"{rest[0]} belongs at the top of the file, above [{first}]"
        return str(unknown("key", problem["loc"][-1], (section or SweepFile).model_fields))
    key = f"{first}.{rest[0]}" if section or (rest and first == "schemes") else first
    if problem["type"] == "missing":
        return f"{key} is missing"
    if first == "schemes":
        return "each scheme needs a section of its own, such as [schemes.vcl]"
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r}"
