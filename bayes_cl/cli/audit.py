"""`bayes-cl audit`."""

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from bayes_cl.cli import options
from bayes_cl.errors import InputError, unknown

if TYPE_CHECKING:
    from bayes_cl.diagnostics.auditing.result import Audit
    from bayes_cl.experiments.problems import Problem


def audit(
    ctx: Context,
    data: Annotated[
        str,
        Argument(
            help=(
                "linear, logistic, hierarchical, bimodal or network; or a table "
                "or stream, as for compare."
            )
        ),
    ] = "logistic",
    schemes: options.Schemes = None,
    coreset: options.Coreset = None,
    out: options.Out = None,
    model: options.Model = None,
    predictions_only: Annotated[
        bool,
        Option(
            "--predictions-only", help="Ignore the parameters, as a network's symmetries require."
        ),
    ] = False,
    orders: Annotated[
        int, Option(min=1, metavar="N", help="The tasks' own order, its reverse, then random ones.")
    ] = 3,
    chains: Annotated[int, Option(min=2, metavar="N", help="Chains of NUTS.")] = 4,
    draws: Annotated[
        int | None, Option(min=20, metavar="N", help="From each chain: 1,000, or 400 for torch.")
    ] = None,
    seed: options.Seed = 0,
    data_dir: options.DataDir = None,
    tasks: options.Tasks = None,
    target: options.Target = None,
    task_column: options.TaskColumn = None,
    kind: options.Kind = None,
    features: options.Features = None,
    categorical: options.Categorical = None,
    missing: options.Missing = None,
    scale: options.Scale = None,
    test_fraction: options.TestFraction = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    constant: options.Constants = None,
) -> None:
    """Say how far each scheme's posterior is from the truth, and why.

    By default vcl, vcl:covariance=full, laplace, adf and smc; and, but for a network, nuts and
    nuts+weighted. Data without --model get a linear or logistic regression. The same command goes
    on with an audit that was stopped.
    """
    from bayes_cl.experiments.audits import USUAL_SCHEMES, AuditPlan
    from bayes_cl.experiments.inputs.arms import name_arms

    name_arms(schemes or USUAL_SCHEMES, coreset, None)  # refuses a bad spec before any data load
    problem = _problem(data, model, seed, constant, **options.data_settings(ctx))
    notes = [problem.description, *problem.tasks.notes]
    print(*notes, sep="\n", file=sys.stderr)
    judged_by = predictions_only or problem.predictions_only
    plan = AuditPlan(
        problem.model,
        schemes or None,
        problem.tasks,
        coreset,
        judged_by,
        orders,
        chains,
        draws,
        seed,
    )
    out = out or plan.usual_folder()
    result = plan.run(out, True, notes, ctx.obj)
    _print_verdicts(result)
    print("", *result.flags, f"report.html in {out} has the findings in full", sep="\n")
    if failures := len(result.traits) - len(result.schemes):
        raise InputError(f"{failures} of {len(result.traits)} schemes could not run")


def _print_verdicts(result: "Audit") -> None:
    """What fits on one screen."""
    from bayes_cl.cli.display import print_table
    from bayes_cl.diagnostics.auditing.findings import REMEDY

    if result.judged_task is None:
        print("\nThere is no trusted reference, so the errors are unknown.")
        return
    print(f"\n{textwrap.fill(result.caption, 100)}")
    print_table(result.table().map(_cell))
    width = max(map(len, result.schemes))
    print("", *(f"{name:{width}}  {line}" for name, line in result.verdicts.items()), sep="\n")
    if result.inherits:
        print(textwrap.fill(REMEDY, 100))


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.2f}".replace("nan", "–")


def _problem(
    data: str, model: str | None, seed: int, constant: list[str] | None, **settings: Any
) -> "Problem":
    from bayes_cl.data.named import NAMES
    from bayes_cl.experiments import problems
    from bayes_cl.experiments.inputs.own_models import build_model

    name = data.lower().replace("_", "-")
    if name not in problems.PROBLEMS or constant:
        every_row = {"test_fraction": settings["test_fraction"] or 0.0}
        for stream in options.named_streams(data, [model], constant, **settings | every_row):
            return problems.Problem(
                build_model(model, stream, seed), stream, f"The model is {model}."
            )
    if name in problems.PROBLEMS:
        if given := [key for key, value in settings.items() if value is not None]:
            raise InputError(
                f"--{given[0].replace('_', '-')} does not apply to the built-in problem {name}"
            )
        problem = problems.load(name)
    elif name in NAMES or Path(data).suffix or Path(data).is_file():
        problem = problems.regression(options.load_stream(data, scenario="domain", **settings))
    else:
        raise unknown("problem or data set", data, [*problems.PROBLEMS, *NAMES])
    if model is None:
        return problem
    columns = getattr(problem.tasks, "columns", ())
    about = f"The model is {model}." + f" The columns of x are {', '.join(columns)}." * bool(
        columns
    )
    return problems.Problem(build_model(model, problem.tasks, seed), problem.tasks, about)
