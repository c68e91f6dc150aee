"""Running a Pyro program. Draws are vectorised by `vmap`, so it needs no batch dimensions."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.func import vmap
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from bayes_cl.models.base import count_draws
from bayes_cl.models.programs.call import Call, Shape
from bayes_cl.models.programs.evaluation import Evaluation, Report, Sketch
from bayes_cl.models.programs.pyro import tracing
from bayes_cl.models.programs.pyro.distributions import (
    bijection,
    draw,
    feasible,
    has_sampler,
    support,
)
from bayes_cl.models.programs.pyro.plates import TooFewIndices, WholePlates, all_indices
from bayes_cl.models.programs.pyro.replay import Replays
from bayes_cl.models.programs.pyro.termwise import TorchTermwise
from bayes_cl.models.programs.pyro.validation import (
    impossible_for_invalid,
    unchecked_log_prob,
)
from bayes_cl.models.programs.run import Run, Site, bare_parameter
from bayes_cl.models.programs.runner import Read
from bayes_cl.models.programs.termwise import every_term
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.randomness import exclusive
from bayes_cl.task import Rows

Message = dict[str, Any]

_RECURRING = (
    Evaluation.is_finite,
    Evaluation.has_rows,
    Evaluation.moments,
    Evaluation.log_likelihood,
    Evaluation.total_log_likelihood,
    Evaluation.log_priors,
)


class PyroRun(Run, poutine.messenger.Messenger):
    xp = torch
    dist = SimpleNamespace(
        Independent=torch.distributions.Independent,
        Masked=MaskedDistribution,
        Expanded=ExpandedDistribution,
        Categorical=torch.distributions.Categorical,
        Bernoulli=torch.distributions.Bernoulli,
        Normal=torch.distributions.Normal,
        LogNormal=torch.distributions.LogNormal,
        choice=lambda logits: dist.Categorical(logits=logits),
        JointNormal=(
            torch.distributions.MultivariateNormal,
            torch.distributions.LowRankMultivariateNormal,
        ),
        Delta=dist.Delta,
        Unit=dist.Unit,
        biject_to=bijection,
        sigmoid=torch.sigmoid,
        logsumexp=torch.logsumexp,
        solve_lower=partial(torch.linalg.solve_triangular, upper=False),
    )
    dtype: torch.dtype

    def execute(self) -> None:
        self.device = next(iter(self.rows.values())).device
        with poutine.block(), self, WholePlates(self.count):
            self.call(self.rows, self._as_array)

    def _as_array(self, constant: Any) -> Any:
        """A program may write into its data, as when it fills their gaps."""
        is_data = self.call.whole.rows and isinstance(constant, Tensor)
        return torch.clone(constant) if is_data else constant

    sample = staticmethod(draw)
    has_sampler = staticmethod(has_sampler)
    support = staticmethod(support)

    def zeros(self, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def cast(self, value: Tensor, like: Tensor) -> Tensor:
        return value.to(like.dtype)

    def density(self, site: Site, value: Tensor) -> Tensor:
        value = value if value.is_floating_point() else value.to(self.dtype)
        if site.transform is not None or self.takes_grey(site):
            return unchecked_log_prob(site.fn, value)
        return site.fn.log_prob(value)

    def feasible(self, site: Site) -> Tensor:
        return feasible(support(site.fn), site.value).to(site.value.dtype)

    @staticmethod
    def each_row(read: Callable[[Rows], Tensor], rows: Rows) -> Tensor:
        count = len(next(iter(rows.values())))
        return stacked(read, {name: values[:, None] for name, values in rows.items()}, count)

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        observed = msg["value"] if msg["is_observed"] else None
        if observed is not None and not isinstance(observed, Tensor):
            observed = self.zeros(()) + observed
        plates = {frame.dim: frame.name for frame in msg["cond_indep_stack"] if frame.vectorized}
        shape = () if observed is None else observed.shape
        site = self.unwrap(msg["fn"], shape, msg["mask"], msg["scale"], plates)
        msg["value"] = self.visit(msg["name"], site, observed)

    def _pyro_param(self, msg: Message) -> None:
        if msg["value"] is None:  # else a handler of the program's own has fixed it
            raise bare_parameter(msg["name"], "pyro")


@cache
def _run_in(dtype: torch.dtype) -> type[PyroRun]:
    return type("PyroRun", (PyroRun,), {"dtype": dtype})


@dataclass(frozen=True)
class PyroRunner:
    dtype: torch.dtype
    replays: Replays | None = field(default=None, kw_only=True, compare=False)
    compiles = False

    def room_for(self, rows: int) -> int:
        return rows

    def sketch(self, call: Call, rows: Rows) -> Sketch:
        return self.once(Evaluation.sketch, call, {}, rows)

    @torch.no_grad()
    def report(self, call: Call, point: Sites, rows: Rows, strict: bool = False) -> Report:
        if strict:
            return tracing.without_wrapping(
                partial(self.once, Evaluation.report), call, point, rows
            )
        return self.once(Evaluation.report, call, point, rows)

    def admits(self, read: Read, call: Call, point: Sites, rows: Rows) -> bool:
        def strictly(point: Sites, rows: Rows) -> Tensor:
            with torch.no_grad():
                return tracing.without_wrapping(partial(self.once, read), call, point, rows)

        return bool(self._replayed(read, "strictly", call, strictly, point, rows))

    @torch.no_grad()
    def provenance(self, read: Read, call: Call, point: Sites, rows: Rows) -> Any:
        return tracing.provenance(partial(self.once, read), call, point, rows)

    @torch.no_grad()
    def whole_dtypes(self, read: Read, call: Call, rows: Rows) -> dict[str, torch.dtype]:
        return tracing.whole_dtypes(partial(self.once, read), call, rows, self.dtype)

    @torch.no_grad()
    def largest(self, read: Read, call: Call, point: Sites, rows: Rows) -> int:
        with tracing.Largest() as largest:
            self.once(read, call, point, rows)
        return largest.size

    def each(self, read: Read, call: Call, theta: Sites, rows: Rows, count: int) -> Any:
        def of_draws(theta: Sites, rows: Rows) -> Any:
            return stacked(lambda point: self.once(read, call, point, rows), theta, count)

        return self._replayed(read, count, call, of_draws, theta, rows)

    def densities(self, read: Read, call: Call, theta: Sites, rows: Rows) -> Tensor:
        return self.each(read, call, theta, rows, count_draws(theta))

    def termwise(self, call: Call, rows: Rows) -> TorchTermwise:
        layout = Layout(dict(call.shapes))
        return TorchTermwise(
            lambda flat: self.once(every_term, call, layout.unflatten(flat), rows),
            next(iter(rows.values())).new_zeros((), dtype=self.dtype),
        )

    @exclusive
    def once(self, read: Read, call: Call, point: Sites, rows: Rows) -> Any:
        return evaluate(read, Evaluation(_run_in(self.dtype), call, point, rows))

    def _replayed(
        self,
        read: Read,
        way: Hashable,
        call: Call,
        function: Callable[[Sites, Rows], Any],
        sites: Sites,
        rows: Rows,
    ) -> Any:
        """`function(sites, rows)`, which applies `read` in some `way`."""
        if self.replays is None or read not in _RECURRING:
            return function(sites, rows)

        def in_order(*inputs: Tensor) -> Any:
            left = iter(inputs)
            return function(*({name: next(left) for name in one} for one in (sites, rows)))

        name = read, way, call, self.dtype, tuple(sites), tuple(rows)
        return self.replays.run(name, [call], in_order, [*sites.values(), *rows.values()])


def evaluate(read: Read, evaluation: Evaluation) -> Any:
    with impossible_for_invalid():
        try:
            return read(evaluation)
        except TooFewIndices:
            pass
        with all_indices(evaluation.call.count(evaluation.rows)):
            return read(evaluation)


class _BatchedZeros(TorchFunctionMode):
    """Gives new tensors `vmap`'s axis, so that OrderedLogistic and others can write into them."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self.example = example

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        if func in (torch.zeros, torch.ones, torch.empty, Tensor.clone):
            return made + self.example.new_zeros((), dtype=made.dtype, device=made.device)
        return made


def stacked(read: Callable[[Sites], Any], parts: Sites, count: int, vectorise: bool = True) -> Any:
    """`read` along the first axis of `parts`, which may be empty."""

    def plain(part: Sites, example: Tensor) -> Any:
        return read(part)

    def writable(part: Sites, example: Tensor) -> Any:
        with _BatchedZeros(example):
            return read(part)

    for function in (plain, writable) if vectorise and count > 1 else ():
        try:
            return vmap(function, randomness="different")(parts, torch.empty(count))
        except (RuntimeError, ValueError):
            pass  # the program branches on a value, or uses an operation with no batching rule
    results = [read({name: parts[name][index] for name in parts}) for index in range(count)]
    return tree_map(lambda *values: torch.stack(values), *results)
