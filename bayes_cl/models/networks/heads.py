"""Outputs that appear later: a head for each task, or a logit for each class."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bayes_cl.errors import InputError, require_count
from bayes_cl.models.networks.calling import call
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.task import Head


class MultiHead(nn.Module):
    """`heads[head](body(x))`. A head is made when it is first used.

    Args:
        body: the shared module.
        make_head: `make_head()`, or `make_head(head)` for heads that differ, returns a new module.
    """

    def __init__(self, body: nn.Module, make_head: Callable[..., nn.Module]) -> None:
        super().__init__()
        if isinstance(make_head, nn.Module) or not callable(make_head):
            raise InputError(
                "make_head must be a function that returns a module, such as lambda: nn.Linear(…)"
            )
        self.body = body
        self.make_head = make_head
        self.heads = nn.ModuleDict()

    def head(self, head: Head) -> nn.Module:
        """The head's module. Its first weights depend on its name alone, not on when it is made."""
        if head is None:
            raise InputError("this model has several heads: say which with head=")
        if str(head) not in self.heads:
            try:
                with seeded(derive_seed("head", str(head))):
                    module = self.make_head(head) if self._takes_head() else self.make_head()
            except LookupError as error:
                raise InputError(f"unknown head {head!r}: make_head raised {error!r}") from error
            reference = next(self.body.parameters(), None)
            try:
                self.heads[str(head)] = (
                    module if reference is None else module.to(reference)
                ).train(self.training)
            except KeyError as error:
                raise InputError(f"{head!r} cannot name a head: {error.args[0]}") from None
        return self.heads[str(head)]

    def forward(self, x: Tensor | None = None, head: Head = None, **named: Tensor) -> Tensor:
        return self.head(head)(call(self.body, named if x is None else {"x": x, **named}))

    def only(self, head: Head) -> "MultiHead":
        """A view with one head, whose cost does not grow with the number of the others."""
        view = copy.copy(self)
        view._modules = {**self._modules, "heads": nn.ModuleDict({str(head): self.head(head)})}
        return view

    def _takes_head(self) -> bool:
        parameters = inspect.signature(self.make_head).parameters.values()
        return any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


class GrowingLinear(nn.Module):
    """A last dense layer with one logit for each label that the learner has met.

    It has no outputs by itself: a learner's posterior supplies the weights, a row for each class.
    """

    def __init__(self, in_features: int, bias: bool = True) -> None:
        super().__init__()
        require_count(in_features=in_features)
        self.in_features = in_features
        self.weight = nn.Parameter(torch.zeros(0, in_features))
        self.bias = nn.Parameter(torch.zeros(0)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, bias={self.bias is not None}"


def plain(module: nn.Module, head: Head) -> nn.Module:
    """The module as this head sees it, made of torch's own classes. It shares their parameters."""
    if isinstance(module, MultiHead):
        module = nn.Sequential(OrderedDict(body=module.body, head=module.head(head)))
    elif isinstance(module, GrowingLinear):
        layer = nn.Linear(module.in_features, len(module.weight), device="meta")
        layer.weight, layer.bias = module.weight, module.bias  # type: ignore[assignment]
        module = layer
    for name, part in module.named_children():
        if any(isinstance(one, GrowingLinear) for one in part.modules()):
            setattr(module, name, plain(part, None))
    return module.eval()
