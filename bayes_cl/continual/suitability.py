"""Which schemes, coresets, pasts and models go together, as the schemes' traits tell."""

from collections.abc import Sequence
from dataclasses import replace

from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.models.programs.reading.failures import Unstructured
from bayes_cl.pasts import Carried, Kept, Past, Summarised, WeightedRows
from bayes_cl.pasts.base import Account
from bayes_cl.pasts.coresets import Coreset, Moments, Weighted
from bayes_cl.posteriors import Sites
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.schemes.base import Choice
from bayes_cl.task import Task


def chosen(
    model: Model, scheme: Scheme, coreset: Coreset | None, tasks: Sequence[Task], past: Past
) -> Choice:
    """What these settings come to on tasks like these. A coreset that the user gave stands."""
    if (choose := traits_of(scheme).choose) is None:
        return Choice(scheme, coreset=coreset)
    choice = choose(model, tasks)
    goes_on = isinstance(past, Summarised) and traits_of(choice.scheme).takes_weights
    if goes_on and choice.coreset is None:
        choice = Choice(choice.scheme, "its classes began to arrive in turn", Moments())
    return choice._replace(coreset=coreset or choice.coreset)


def with_choice_told(info: Info, choice: Choice, past: Past) -> Info:
    if not choice.reason:
        return info
    way = type(choice.scheme).__name__
    if isinstance(past, WeightedRows):
        way += " on weighted rows"
    elif isinstance(past, Summarised):
        way += " on each class's moments"
    elif isinstance(past, Kept):
        way += " on all the rows"
    return replace(info, details={"chosen": way, "reason": choice.reason} | info.details)


def with_account(info: Info, account: Account) -> Info:
    if not account.form:
        return info
    return replace(
        info,
        approximation=f"{info.approximation}; the past is {account.form}",
        details={**info.details, **account.details},
        warnings=info.warnings + account.doubts,
        note=account.form,
    )


def as_needed(past: Past, choice: Choice) -> Past:
    """The past, of the kind that this choice needs. Our own choice never drops rows that it has."""
    if isinstance(choice.coreset, Weighted):
        return WeightedRows.following(past)
    if isinstance(choice.coreset, Moments):
        return Summarised.following(past)
    keeps_rows = traits_of(choice.scheme).keeps_rows or (choice.reason and isinstance(past, Kept))
    return (Kept if keeps_rows else Carried).following(past)


def require_settings_suit(scheme: Scheme, coreset: Coreset | None) -> None:
    if isinstance(scheme, type) or not hasattr(scheme, "update"):
        raise InputError(
            f"scheme must be an instance with an update method, such as VCL(), not {scheme!r}"
        )
    name = type(scheme).__name__
    traits = traits_of(scheme)
    if coreset is None:
        if not traits.carries:
            raise InputError(f"{name} learns from a coreset alone, and none was given")
        if traits.replays:
            raise InputError(f"{name} needs rows to replay: give it coresets.Reservoir(200)")
    elif not isinstance(coreset, Coreset):
        raise InputError(f"coreset must be such as coresets.Random(40), not {coreset!r}")
    elif type(coreset.scheme or scheme) is not type(scheme):
        raise InputError(f"the coreset's scheme must be a {name} too, to go on from its posterior")
    elif isinstance(coreset, Weighted | Moments) and not traits.takes_weights:
        raise InputError(
            f"coresets.{type(coreset).__name__} does not work under this {name}; it needs NUTS, "
            "SMC, Laplace, or VCL with its own diagonal or full guide"
        )


def can_refit(scheme: Scheme, coreset: Coreset | None) -> bool:
    """Whether no row need ever be dropped, weighed, faded or moved."""
    traits = traits_of(scheme)
    return bool(traits.keeps_rows or traits.choose) and traits.forgetting == 1 and coreset is None


def require_latents_suit(model: Model, scheme: Scheme, coreset: Coreset | None, task: Task) -> None:
    name = type(scheme).__name__
    traits = traits_of(scheme)
    reason = model.schema([task]).dependence
    if reason and not (model.series or can_refit(scheme, coreset)):
        raise Unstructured(reason)
    if isinstance(coreset, Moments) and not Moments.suit(model, task):
        raise InputError(
            "coresets.Moments needs a module with one input of floats, and Categorical() with one "
            "label a row"
        )
    if points := list(model.initial_points(task)):
        if not traits.trains_points:
            raise InputError(
                f"{name} cannot train each head's point estimates, such as {points[0]!r}; "
                "use VCL, Laplace, EWC, SI or FineTune"
            )
        if isinstance(coreset, Weighted):
            raise InputError(
                f"coresets.Weighted cannot refit point estimates such as {points[0]!r}"
            )
    if not (local := list(model.schema([task]).local)):
        return
    cause = f"latent site {local[0]!r} has a value for each row"
    sampled = traits.row_latents == "sampled"
    if traits.row_latents is None or (sampled and model.is_neural):
        others = "VCL or Laplace" if model.is_neural else "VCL, Laplace, NUTS() or SMC()"
        raise InputError(f"{cause}, which {name} does not infer; use {others}")
    if isinstance(coreset, Weighted):
        raise InputError(
            f"{cause}, and coresets.Weighted would weigh that one value, not the row; "
            "use Random or KCenter, or no coreset"
        )
    if sampled and traits.keeps_rows and traits.forgetting != 1:
        raise InputError(
            f"{cause}, so {name} cannot fade the rows that it keeps; leave forgetting out, "
            "or give keep_data=False"
        )


def with_latents_told(
    info: Info, model: Model, point: Sites, scheme: Scheme, tasks: Sequence[Task]
) -> Info:
    """`info`, with how the local sites were inferred and any doubt of that at this point."""
    local = model.schema(tasks).local
    doubts: tuple[str, ...] = ()
    if model.has_guide:
        how = "left to the guide's ELBO"
    elif traits_of(scheme).row_latents == "sampled":
        how = "sampled, and then dropped"
    else:
        how = "integrated out around a Gaussian factor"
        doubts = model.doubts(point, tasks)
    approximation = f"{info.approximation}; each row's {', '.join(local)} {how}"
    return replace(info, approximation=approximation, warnings=info.warnings + doubts)
