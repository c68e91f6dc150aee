"""`bayes-cl compare`."""

import sys
from typing import Annotated

from typer import Context, Option

from bayes_cl.cli import options


def compare(
    ctx: Context,
    data: options.Data = "split-digits",
    schemes: options.Schemes = None,
    coreset: options.Coreset = None,
    seeds: options.Seeds = 3,
    out: options.Out = None,
    data_dir: options.DataDir = None,
    scenario: options.Scenario = None,
    tasks: options.Tasks = None,
    orders: Annotated[
        int, Option(min=1, metavar="N", help="The tasks' own order, and N − 1 random ones.")
    ] = 1,
    validation: Annotated[
        float | None,
        Option(metavar="FRACTION", help="For tuning: score on this share of the training rows."),
    ] = None,
    evaluate: Annotated[
        str, Option(metavar="each|last", help="After which tasks to score.")
    ] = "each",
    model: options.Model = None,
    hidden: options.Hidden = None,
    prior_scale: options.PriorScale = None,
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
    device: options.Device = "cpu",
    workers: options.Workers = None,
    threads: options.Threads = 1,
    scheduler: options.Scheduler = None,
    constant: options.Constants = None,
) -> None:
    """Compare schemes on one stream of tasks.

    By default finetune, joint, vcl, laplace, adf, smc and owm. If it is stopped, the same command
    goes on from the last finished task.
    """
    from bayes_cl.cli.display import print_results, require_success
    from bayes_cl.experiments.comparison import USUAL_SCHEMES, Comparison, require_runs
    from bayes_cl.experiments.inputs.arms import name_arms

    source = options.model_source(model, hidden, prior_scale)
    require_runs(len(name_arms(schemes or USUAL_SCHEMES, coreset, None)), range(seeds), orders)
    settings = options.data_settings(ctx) | {"scenario": scenario}
    stream = options.named_stream(data, model, constant, **settings)
    stream = stream or options.load_stream(data, **settings)
    for note in stream.notes:
        print(note, file=sys.stderr)
    if model and hasattr(stream, "columns"):
        print(f"The columns of x are {', '.join(stream.columns)}.", file=sys.stderr)
        if scale is None:
            print(
                "Your model gets standardised numbers; --no-scale keeps your units.",
                file=sys.stderr,
            )
    comparison = Comparison(
        stream,
        schemes or USUAL_SCHEMES,
        source,
        coreset,
        seeds,
        orders,
        validation,
        evaluate,
        device,
    )
    results = comparison.run(
        out or comparison.usual_folder(), workers, threads, scheduler, command=ctx.obj
    )
    print_results(results)
    require_success(results)
