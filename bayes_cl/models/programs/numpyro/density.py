"""A NumPyro program's density in JAX. Data and priors are arguments, so tasks share compilations.

`JaxTerms` is on torch's side, and packs the rows. `Traced` is what a compiled loop sees.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch.nn.functional import pad

from bayes_cl.models.density import differences
from bayes_cl.models.density.engine import Expansion
from bayes_cl.models.density.quadratic import Quadratic
from bayes_cl.models.density.terms import SAMPLED, Terms
from bayes_cl.models.programs.call import PLACES, Call
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.latents.integration import by_quadrature
from bayes_cl.models.programs.numpyro.bridge import JAX, padded, padded_rows, room_for
from bayes_cl.models.programs.numpyro.latents import TracedJoint
from bayes_cl.models.programs.numpyro.run import evaluate, unflatten
from bayes_cl.models.programs.numpyro.runner import NumPyroRunner
from bayes_cl.models.programs.priors import share_out
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.room import Room
from bayes_cl.task import Step, Task, count_rows

_CHUNK = 256  # rows at once, so that memory does not grow with them
_CHUNK_WITH_LATENTS = 64  # each row has the nodes of a quadrature
_MOST_NUMBERS = 2**23  # in the rows that enter JAX together
_BRIEF = 2**20  # rows × draws or directions, below which compiling takes longer than running
_TIMES = 32  # about how often an update asks for values or gradients
_FEW_DRAWS = 64  # for these a gradient that is not wanted costs less than another compilation
_NO_FORWARD_MODE = (TypeError, NotImplementedError)  # from a `custom_vjp`, as in `odeint`

Function = Callable[..., Array]
Packed = tuple[tuple[Call, ...], list["Part"]]


class Part(NamedTuple):
    """One call of the program.

    Attributes:
        places: where its own flat vector lies in the whole one.
        inverse: where the whole one lies in its own; beyond the end, for entries that it lacks.
        shares: the power of each of those entries' declared prior.
        rows: {name: (N, …)}; or (chunks, N, …), of which `chunks` are in use.
        floats: {name: ()}; or (chunks,). The constants that are not compiled in.
        weights: of the rows, and zero for padding. None if only the priors count.
    """

    places: Any
    inverse: Any
    shares: Any
    rows: Any
    floats: Any
    weights: Any = None
    chunks: Any = 1

    def own(self, whole: Array) -> Array:
        return whole.at[..., self.places].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def padded(self, room: Room | None, spare: int) -> Part:
        """For its program with padded plates, and a whole vector with `spare` more entries."""
        inverse = pad(self.inverse, (0, spare), value=len(self.places))
        if room is None:
            return self._replace(inverse=inverse)
        size = room.layout.size
        return self._replace(
            places=self.places[room.sources],
            inverse=pad(room.places, (0, 1), value=size)[inverse],
            shares=self.shares.new_zeros(size).index_put((room.places,), self.shares),
        )

    def whole(self, own: Array) -> Array:
        """The transpose of `own`. Autodiff would make it a scatter, which is far slower."""
        return own.at[..., self.inverse].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def log_density(call: Call, flat: Array, part: Part) -> Array:
    """The part's priors and rows, at its own flat vector."""
    call = call.with_floats(part.floats)
    point = unflatten(call.shapes, flat)
    terms = None
    if call.local and PLACES in part.rows:  # a sampler holds them in the flat vector too
        point |= unflatten(call.local, flat[part.rows[PLACES]])
    elif call.local and part.weights is not None:
        terms = by_quadrature(TracedJoint(call, point, part.rows))

    def total(evaluation: Evaluation) -> Array:
        priors = _weighted(part.shares, evaluation.log_priors())
        if part.weights is None:
            return priors
        rows = evaluation.log_likelihood() if terms is None else terms
        return priors + _weighted(part.weights, rows)

    return evaluate(total, call, point, part.rows)


def _weighted(weights: Array, terms: Array) -> Array:
    return jnp.where(weights != 0, weights * terms, 0).sum()


class Traced:
    """A `LogDensity` under `jit`. It works in float64, but for the program if that is `narrow`."""

    engine = JAX

    def __init__(
        self, functions: Sequence[Any], narrow: bool, parts: Sequence[Part], known: Quadratic | None
    ) -> None:
        self.functions = functions
        self.narrow = narrow
        self.parts = parts
        self.known = known

    def log_prob(self, flat: Array) -> Array:
        value = self._summed(lambda f, _, flat: jax.vmap(f)(flat), flat[:, 0], flat)
        return value + self.known.value_and_grad(flat)[0] if self.known else value

    def value_and_grad(self, flat: Array) -> tuple[Array, Array]:
        def first_order(f: Function, whole: Function, flat: Array) -> tuple[Array, Array]:
            both = jax.value_and_grad(f)
            value, gradient = both(flat) if flat.ndim == 1 else jax.vmap(both)(flat)
            return value, whole(gradient)

        own = self._summed(first_order, (flat[..., 0], flat), flat)
        return _added(own, self.known.value_and_grad(flat)) if self.known else own

    def expand(self, at: Array) -> Expansion:
        def second_order(f: Function, whole: Function, at: Array) -> Expansion:
            value, gradient, products = _hessian_products(f, at, JAX.identity(at))
            return Expansion(value, whole(gradient), -whole(whole(products).T))

        own = self._summed(second_order, Expansion(at[0], at, jnp.diag(at)), at)
        if self.known is None:
            return own
        return _added(own, Expansion(*self.known.value_and_grad(at), self.known.curvature))

    def curvature_slope(self, at: Array, directions: Array) -> Array:
        def third_order(f: Function, whole: Function, at: Array, directions: Array) -> Array:
            try:
                return whole(jax.grad(lambda at: _bend(f, at, directions))(at))
            except _NO_FORWARD_MODE:
                gradient = jax.vmap(jax.grad(f))
                return whole(differences.curvature_slope(JAX, gradient, at, directions))

        return self._summed(third_order, at, at, directions)

    def _summed(self, read: Callable[..., Any], like: Any, *arrays: Array) -> Any:
        """The sum of `read(log density, Part.whole, *own arrays)` over all the parts' chunks."""

        def of_part(function: Function, part: Part) -> Any:
            own = [part.own(array) for array in arrays]

            def of_chunk(index: Any) -> Any:
                by_chunk = {"rows": part.rows, "floats": part.floats, "weights": part.weights}
                taken = jax.tree.map(lambda each: each[index], by_chunk)
                chunk = part._replace(shares=part.shares * (index == 0), **taken)
                return read(lambda flat: function(flat, chunk), part.whole, *own)

            if part.weights is None or len(part.weights) == 1:
                return of_chunk(0)
            zeros = jax.tree.map(jnp.zeros_like, like)
            return jax.lax.fori_loop(
                0, part.chunks, lambda i, sums: _added(sums, of_chunk(i)), zeros
            )

        with jax.enable_x64(not self.narrow):
            like, arrays, parts = jax.tree.map(_canonical, (like, arrays, self.parts))
            total = reduce(_added, map(of_part, self.functions, parts))
        return jax.tree.map(lambda array: array.astype(jnp.float64), total)


def _hessian_products(f: Function, at: Array, vectors: Array) -> tuple[Array, ...]:
    """The value, the gradient, and the Hessian's product with each vector (K, size)."""
    try:
        along = jax.vmap(lambda v: jax.jvp(jax.value_and_grad(f), (at,), (v,)), 0, (None, 0))
        (value, gradient), (_, products) = along(vectors)
    except _NO_FORWARD_MODE:
        gradient, pull, value = jax.vjp(
            lambda at: jax.value_and_grad(f)(at)[::-1], at, has_aux=True
        )
        [products] = jax.vmap(pull)(vectors)
    return value, gradient, products


def _bend(f: Function, at: Array, directions: Array) -> Array:
    """Σₖ vₖᵀ ∇²f vₖ."""

    def twice(v: Array) -> Array:
        return jax.jvp(lambda at: jax.jvp(f, (at,), (v,))[1], (at,), (v,))[1]

    return jax.vmap(twice)(directions).sum()


def _added(one: Any, other: Any) -> Any:
    return jax.tree.map(jnp.add, one, other)


def _canonical(array: Any) -> Array:
    return jnp.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))


def _entered(
    loop: Callable[..., Any],
    functions: tuple[Function, ...],
    narrow: bool,
    parts: list[Part],
    known: Quadratic | None,
    *arguments: Any,
) -> Any:
    return loop(Traced(functions, narrow, parts, known), *arguments)


@dataclass(frozen=True, eq=False)
class JaxTerms(Terms):
    """Each method enters JAX once, unless the rows are streamed or too many to hold twice.

    Attributes:
        least_rows: to pad to. More cost time in each step, and spare compilations.
    """

    model: Any
    least_rows: int = 1

    @property
    def compiles(self) -> bool:
        return self._fits and not self.integrates

    def run(
        self, loop: Callable[..., Any], known: Quadratic | None, *arguments: Any, width: int | None
    ) -> Any:
        return self._enter(self._packed, loop, known, *arguments, width=width)

    def _enter(
        self, packed: Packed, loop: Any, known: Any, *arguments: Any, width: int | None
    ) -> Any:
        calls, parts = packed
        compiler = self.model.structure(self.tasks[-1]).runner.compiler
        narrow = self.model.structure(self.tasks[0]).runner.dtype != torch.float64
        static = (loop, tuple(compiler.inner(log_density, call) for call in calls), narrow)
        rows = sum(part.weights.numel() for part in parts if part.weights is not None)
        brief = width is not None and rows * width <= _BRIEF
        return compiler.call(_entered, static, torch.float64, parts, known, *arguments, brief=brief)

    def value(self, flat: Tensor) -> Tensor:
        if 1 < len(flat) <= _FEW_DRAWS:
            return self.value_and_grad(flat)[0]
        return self._total(Traced.log_prob, padded(flat), repeats=True)[: len(flat)].to(flat)

    def value_and_grad(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        count, size = flat.shape
        draws = padded(flat, 32 if 16 < count <= 32 else None)
        value, gradient = self._total(Traced.value_and_grad, draws, repeats=True)
        return value[:count].to(flat), gradient[:count, :size].to(flat)

    def on_minibatch(self, step: Step, at: Tensor) -> Tensor:
        return -self.descent(step, at)[0]

    def descent(self, step: Step, at: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        batches = [batch.weighted(weight) for batch, weight in step]
        value, gradient = replace(self, tasks=batches).value_and_grad(at[None])
        return -value[0], [-gradient[0]]

    def curvature_slope(self, at: Tensor, directions: Tensor) -> Tensor:
        if self.integrates:
            return super().curvature_slope(at, directions)
        directions = pad(directions, (0, 0, 0, self._spare))  # there is one for each entry
        return self._total(Traced.curvature_slope, at, directions)[: len(at)]

    def unfilled(self, structures: Sequence[Structure]) -> list[Part]:
        """A part for each, with no rows. A prior counts in the first that has its site."""
        growth = self.model.growth
        first = structures[0]
        is_whole = len(structures) == 1 and [*first.layout.items()] == [*self.layout.items()]
        if is_whole and not (growth or self.shares):  # as in most small updates
            return [Part(*_in_place(self.layout.size), first.template.rows, _floats(first, ()))]
        places = growth.join(self.layout.unflatten(torch.arange(self.layout.size)))
        shares = {
            name: torch.full(shape, self.shares.get(name, 0.0), dtype=torch.float64)
            for name, shape in self.layout.items()
        }
        each = share_out([structure.layout for structure in structures], growth.join(shares))
        parts = []
        for structure, own_shares in zip(structures, each, strict=True):
            own = structure.layout.flatten(places)
            if SAMPLED in places and structure.call.local:
                own = torch.cat([own, places[SAMPLED]])
            inverse = torch.full((self.layout.size,), len(own)).index_put(
                (own,), torch.arange(len(own))
            )
            floats = _floats(structure, ())
            parts.append(Part(own, inverse, own_shares, structure.template.rows, floats))
        return parts

    @cached_property
    def _fits(self) -> bool:
        in_memory = all(type(task) is Task for task in self.counted)
        return in_memory and sum(map(_count_numbers, self.counted)) <= _MOST_NUMBERS

    @cached_property
    def _packed(self) -> Packed:
        """Tasks of one kind are one part, so their number does not change what is compiled."""
        if not self.with_rows and (whole := replace(self, with_rows=True)).compiles:
            calls, parts = whole._packed  # a chunk of no weight is cheaper than a compilation
            return calls, [*map(_weightless, parts)]
        firsts: dict[Any, Structure] = {}
        for structure in self.model.structures(self.tasks):
            firsts.setdefault(_kind(structure), structure)
        groups: dict[Any, dict[Structure, list[Task]]] = {kind: {} for kind in firsts}
        for task in self.counted:
            structure = self.model.structure(task)
            groups[_kind(structure)].setdefault(structure, []).append(task)
        used = {}
        for (kind, first), part in zip(
            firsts.items(), self.unfilled([*firsts.values()]), strict=True
        ):
            if groups[kind] or part.shares.any():
                used[first] = (
                    self._filled(part, groups[kind]) if groups[kind] else _as_one_chunk(part)
                )
        return tuple(parted(structure)[0] for structure in used), list(used.values())

    def _filled(self, part: Part, groups: dict[Structure, list[Task]]) -> Part:
        """Each structure has chunks of its own, for its floats."""
        counts = [count_rows(tasks) for tasks in groups.values()]
        # Each chunk goes through all the sites, so it should have at least as many rows.
        most = _CHUNK_WITH_LATENTS if self.integrates else max(_CHUNK, self.layout.size)
        size = room_for(min(max(sum(counts), self.least_rows) // len(counts) or 1, most))
        each = [math.ceil(count / size) for count in counts]
        chunks = sum(each)
        room = 1 if chunks == 1 else 2 * 4 ** math.ceil(math.log2(max(chunks, 8) / 2) / 2)
        each[-1] += room - chunks

        def chunked(structure: Structure, own: int) -> Any:
            rows, weights = padded_rows(groups[structure], own * size)
            rows = {
                name: values.reshape(own, size, *values.shape[1:]) for name, values in rows.items()
            }
            return rows, weights.view(own, size), _floats(structure, (own,))

        pieces = list(map(chunked, groups, each))
        rows, weights, floats = jax.tree.map(_joined, *pieces) if pieces[1:] else pieces[0]
        return part._replace(rows=rows, floats=floats, weights=weights, chunks=np.array(chunks))

    def _expanded(self, at: Tensor) -> Expansion:
        value, gradient, precision = self._total(Traced.expand, at)
        return Expansion(value, gradient[: len(at)], precision[: len(at), : len(at)])

    @cached_property
    def _spare(self) -> int:
        """How many entries a flat vector gains, so that padded plates give it one length."""
        room = self.model.structure(self.tasks[-1]).room
        return room.layout.size - len(room.places) if room else 0

    @cached_property
    def _padded(self) -> Packed:
        calls, parts = self._packed
        if self._spare:
            parts = [
                one.padded(call.room, self._spare) for call, one in zip(calls, parts, strict=True)
            ]
            calls = tuple(map(Call.padded, calls))
        return calls, parts

    def _total(self, read: Callable[..., Any], *arguments: Tensor, repeats: bool = False) -> Any:
        total = None
        arguments = tuple(pad(one, (0, self._spare)) if self._spare else one for one in arguments)
        width = _TIMES * arguments[0].shape[0] if repeats else max(arguments[0].shape)
        for piece in self._pieces():
            found = piece._enter(piece._padded, read, None, *arguments, width=width)
            total = found if total is None else jax.tree.map(torch.add, total, found)
        return total

    def _pieces(self) -> Iterator[Any]:
        if self._fits:
            yield self
            return
        if self.shares:
            yield self.priors
        for task in self.counted:
            for batch in task.batches(max(1, _MOST_NUMBERS // 4 // _count_numbers(task.peek(1)))):
                yield replace(self, tasks=[batch], shares={})


def parted(structure: Structure) -> tuple[Call, dict[str, float]]:
    """The call to compile, and the floats that its part holds."""
    return cast(NumPyroRunner, structure.runner).parted(structure.call)


@lru_cache(16)
def _in_place(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The places, inverse and shares of a part that is the whole vector, and has no priors."""
    return torch.arange(size), torch.arange(size), torch.zeros(size, dtype=torch.float64)


def _floats(structure: Structure, shape: tuple[int, ...]) -> dict[str, Tensor]:
    if not (floats := parted(structure)[1]):
        return {}

    def repeated(one: Any) -> Tensor:
        values = one if isinstance(one, Tensor) else torch.tensor(one, dtype=torch.float64)
        return values.expand((*shape, *values.shape))

    return jax.tree.map(repeated, floats)


def _kind(structure: Structure) -> Any:
    """Equal for structures that differ only in floats that are not compiled in."""
    call, floats = parted(structure)
    rows = ((name, one.shape, one.dtype) for name, one in structure.template.rows.items())
    return (call, *rows) if floats else structure


def _joined(*pieces: Tensor) -> Tensor:
    return torch.cat(pieces)


def _weightless(part: Part) -> Part:
    weights = None if part.weights is None else 0 * part.weights
    return part._replace(weights=weights, chunks=torch.tensor(1))


def _as_one_chunk(part: Part) -> Part:
    rows, floats = jax.tree.map(lambda values: values[None], (part.rows, part.floats))
    return part._replace(rows=rows, floats=floats, chunks=torch.tensor(1))


def _count_numbers(task: Task) -> int:
    return sum(values.numel() for values in task.rows.values())
