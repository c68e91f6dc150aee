"""All that is learnt about a module from a few rows, and the modules that must be refused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bayes_cl.errors import InputError
from bayes_cl.models.networks.anatomy import Anatomy, examine
from bayes_cl.models.networks.anatomy.probe import MOVES, Call, Forward, Probe, agree, record
from bayes_cl.models.networks.likelihoods import Likelihood
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import Rows, Task, pad_rows

MISFITS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)

_SQUASHES = ("softmax", "sigmoid", "sigmoid_", "special_expit", "special_softmax")


@dataclass(frozen=True)
class Survey:
    """What one head does with inputs of one form. It holds none of the rows.

    Attributes:
        form: each input's dtype and shape, less the axes whose lengths may vary.
        padding: for the rows that may be padded without changing the outputs, the value to use.
        class_axis: where the classes lie in the outputs, if each token or pixel has a label.
        activations: about how many numbers a forward pass computes for each row.
        real: False if the rows were a template, as they are for a learner that was just loaded.
        final: whether other rows could show nothing more.
    """

    anatomy: Anatomy
    form: dict[str, tuple]
    padding: dict[str, int]
    class_axis: int | None
    activations: int
    real: bool
    final: bool

    def serves(self, task: Task) -> bool:
        """Whether there is no reason to look at this task's rows."""
        if self.form != _form(task.inputs, self.padding):
            return False
        predicts = self.real and "y" in task.roles.blank
        return self.final or predicts or is_template(task)


def survey(
    forward: Forward, weights: Sites, task: Task, likelihood: Likelihood, pad_id: int
) -> Survey:
    """Try the module on some of the task's rows. `weights` are the Bayesian parameters."""
    real = not is_template(task)
    probe = Probe.of(task)
    weights = shaken(weights)
    calls, outputs = record(forward, weights, probe.rows)
    padding = task.roles.padding
    if real:
        _require_separate_rows(forward, weights, probe, task)
        _require_used(probe.rows, calls)
        if likelihood.offers("class_codes"):
            _require_logits(calls, outputs)
        padding = _find_padding(forward, weights, probe.rows, likelihood, pad_id)
    shapes = tuple(task.y.shape[1:]), tuple(outputs.shape[1:])
    class_axis = -1 if "y" in padding else likelihood.find_class_axis(*shapes)
    if padding and probe.rows[next(iter(padding))].shape[1] == 1:  # longer ones may follow
        probe = Probe(pad_rows(probe.rows, _of_inputs(padding), 2))

    def flat(weights: Sites, rows: Rows) -> Tensor:
        return forward(weights, rows).reshape(len(next(iter(rows.values()))), -1)

    anatomy = examine(flat, weights, probe, task.head)
    if class_axis is not None:  # what is known about readouts holds for one label a row
        anatomy = replace(anatomy, tails=((),), chains=())
    # Rows can prove that a module is not linear, but never that it is.
    doubtful = anatomy.linear and not anatomy.lone_readout
    if doubtful and not real:
        anatomy = replace(anatomy, linear=False, hidden_layers=True)
    results = (result for call in calls for result in call.results)
    activations = sum(one[0].numel() for one in results if one.shape[:1] == (probe.count,))
    final = real and probe.varies and not doubtful
    form = _form(task.inputs, padding)
    return Survey(anatomy, form, padding, class_axis, max(1, activations), real, final)


def find_last(forward: Forward, parameters: Sites, task: Task, module: nn.Module) -> str | None:
    """The parameter of the last layer that takes part in the outputs. A bare scale is no layer."""
    calls, outputs = record(forward, parameters, Probe.of(task).rows)
    names = {id(value): name for name, value in parameters.items()}
    needed = {id(outputs)}
    for call in reversed(calls):
        if needed.isdisjoint(map(id, call.results)):
            continue
        needed.update(map(id, call.operands))
        for name in (names[id(one)] for one in call.operands if id(one) in names):
            owner = module.get_submodule(name.rpartition(".")[0])
            if parameters[name].dim() > 1 or not any(True for _ in owner.children()):
                return name
    return None


def shaken(weights: Sites) -> Sites:
    """Near the module's own values, but with no zeros, which would hide what lies behind them."""
    sizes = {name: float(value.abs().mean()) or 1.0 for name, value in weights.items()}
    return {
        name: value + 0.3 * sizes[name] * torch.randn_like(value) for name, value in weights.items()
    }


def is_template(task: Task) -> bool:
    made_up = task.template().inputs if len(task) == 2 else {}
    return bool(made_up) and all(task.rows[name].equal(rows) for name, rows in made_up.items())


def _require_separate_rows(forward: Forward, weights: Sites, probe: Probe, task: Task) -> None:
    def run(rows: Rows) -> Tensor:
        with seeded(0):
            return forward(weights, rows)

    outputs = run(probe.rows)
    reordered = run(probe.reordered)
    if outputs.shape[:1] != (probe.count,) or reordered.shape[:1] != (len(probe.order),):
        raise InputError(
            "the module's outputs must have the rows along their first axis, but for y of shape "
            f"{(len(probe.order), *task.y.shape[1:])} they have shape {tuple(reordered.shape)}; "
            "if time comes first, use batch_first=True"
        )
    with seeded(1):
        stochastic = not agree(outputs, forward(weights, probe.rows), 0)
    among_copies = run(probe.take([0] * probe.count))
    alone = agree(outputs, torch.cat([among_copies[:1], outputs[1:]]))
    if not alone or not (stochastic or agree(outputs[probe.order], reordered)):
        raise InputError(
            "the module mixes its rows: one row's outputs change with the others in its batch, as "
            "under batch statistics, or attention or recurrence without batch_first=True"
        )


def _require_used(rows: Rows, calls: Sequence[Call]) -> None:
    """A module that takes **kwargs would swallow a misspelt name."""
    used = {id(operand) for call in calls for operand in call.operands}
    for name, values in rows.items():
        if name != "x" and id(values) not in used:
            raise InputError(f"the module does not use the input {name!r}; check its name")


def _require_logits(calls: Sequence[Call], outputs: Tensor) -> None:
    source = outputs
    end = None
    for call in reversed(calls):
        if call.result is source and call.operands:
            source = call.operands[0]
            if call.name not in MOVES:
                end = call.name if call.name in _SQUASHES else None
                break
    sums = outputs.sum(-1)
    if outputs[0].numel() > 1 and (outputs > 0).all() and agree(torch.ones_like(sums), sums, 0.03):
        end = "softmax"  # however it is spelt
    if end:
        name = "softmax" if "softmax" in end else "sigmoid"
        raise InputError(
            f"the module ends in a {name}, but the likelihood takes logits, and would squash "
            f"them again; leave the {name} out"
        )


def _find_padding(
    forward: Forward, weights: Sites, rows: Rows, likelihood: Likelihood, pad_id: int
) -> dict[str, int]:
    """Cut sequences of ids in half, and see whether padding them again changes the outputs."""
    masked = "attention_mask" in rows
    lengths = {
        name: values.shape[1]
        for name, values in rows.items()
        if values.dim() > 1 and (masked or not values.is_floating_point())
    }
    length = lengths.get("attention_mask", max(lengths.values(), default=0))
    padding = {name: 0 for name in lengths if lengths[name] == length}
    if not padding:
        return {}
    ids = next(name for name in ("input_ids", "x", *padding) if name in padding)
    padding[ids] = 0 if rows[ids].is_floating_point() else pad_id
    half = (length + 1) // 2
    cut = rows | {name: rows[name][:, :half].contiguous() for name in padding}
    try:
        short = forward(weights, cut)
        long = forward(weights, pad_rows(cut, padding, max(2, length)))
    except MISFITS:
        return {}
    ignored = getattr(likelihood, "ignore_index", None)
    if long.shape != short.shape and long.dim() == 3 and ignored is not None:
        long = long[:, :half]
        padding["y"] = ignored
    return padding if agree(short, long, 0.3) else {}


def _of_inputs(padding: dict[str, int]) -> dict[str, int]:
    return {name: fill for name, fill in padding.items() if name != "y"}


def _form(rows: Rows, padding: dict[str, int]) -> dict[str, tuple]:
    return {
        name: (values.dtype, *values.shape[2 if name in padding else 1 :])
        for name, values in rows.items()
    }
