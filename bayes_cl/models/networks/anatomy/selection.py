"""Which of a module's parameters are Bayesian."""

from collections.abc import Collection

from bayes_cl.errors import InputError, unknown
from bayes_cl.models.base import Selector
from bayes_cl.models.networks.priors import falls_under


def selected(
    select: Selector, names: list[str], trainable: Collection[str], last: Collection[str]
) -> list[str]:
    """Those of `names` that `select` chooses, in their order. "last" stands for `last`."""
    if select is None:
        if not (chosen := [name for name in names if name in trainable]):
            raise InputError("the module has no trainable parameter")
        return chosen
    if callable(select):
        matched = set(filter(select, names))
    else:
        patterns = [select] if isinstance(select, str) else select
        matched = {name for pattern in patterns for name in _matches(pattern, names, last)}
    if not matched:
        raise InputError("select matches no parameter")
    return [name for name in names if name in matched]


def layer_of(parameter: str, names: list[str]) -> list[str]:
    """The parameters that belong to the same layer as this one."""

    def owner(name: str) -> str:
        path = name.split(".")  # a weight norm keeps its parts below "parametrizations"
        return ".".join(
            path[: path.index("parametrizations") if "parametrizations" in path else -1]
        )

    return [name for name in names if owner(name) == owner(parameter)]


def _matches(pattern: str, names: list[str], last: Collection[str]) -> Collection[str]:
    found = [name for name in names if falls_under(name, pattern)]
    if not (matched := last if pattern == "last" else found):
        raise InputError(f"select matches nothing: {unknown('parameter', pattern, names)}")
    return matched
