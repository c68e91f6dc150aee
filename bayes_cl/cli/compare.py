"""`bayes-cl compare`."""

import sys
from typing import Annotated

from typer import Context, Option

from bayes_cl.cli import options
from bayes_cl.errors import InputError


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
        str,
        Option(
            metavar="each|last|prequential",
            help="After which tasks to score the test rows; or score each task, then learn it.",
        ),
    ] = "each",
    ood: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="A standard data set, whose test rows the entropy should tell from those of DATA.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py:NAME",
            help="Your program, module, or factory of one. Give it again to compare models.",
        ),
    ] = None,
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
    """Compare schemes, or models, on one stream of tasks.

    By default finetune, joint, vcl, laplace, adf, smc and owm; or auto, for several models. If it
    is stopped, the same command goes on from the last finished task.
    """
    from bayes_cl.cli.display import print_results, require_success
    from bayes_cl.experiments.comparison import Comparison, require_runs, usual_schemes
    from bayes_cl.experiments.inputs.arms import name_arms

    sources = [options.model_source(one, hidden, prior_scale) for one in model or [None]]  # type: ignore[list-item]
    source = sources if len(sources) > 1 else sources[0]
    specs = schemes or usual_schemes(source)
    require_runs(len(name_arms(specs, coreset, None)) * len(sources), range(seeds), orders)
    prequential = evaluate == "prequential"
    if prequential and test_fraction is not None:
        raise InputError("--evaluate prequential holds no rows out, so leave --test-fraction out")
    settings = options.data_settings(ctx) | {"scenario": scenario}
    streams = options.named_streams(data, sources, constant, prequential=prequential, **settings)
    streams = streams or [options.load_stream(data, **settings)]
    for note in dict.fromkeys(note for stream in streams for note in stream.notes):
        print(note, file=sys.stderr)
    if model and hasattr(streams[0], "columns"):
        print(f"The columns of x are {', '.join(streams[0].columns)}.", file=sys.stderr)
        if scale is None:
            print(
                "Your model gets standardised numbers; --no-scale keeps your units.",
                file=sys.stderr,
            )
    comparison = Comparison(
        streams if len(streams) > 1 else streams[0],
        specs,
        source,
        coreset,
        seeds,
        orders,
        validation,
        evaluate,
        device,
        ood=ood and options.load_stream(ood, data_dir=data_dir),
    )
    results = comparison.run(
        out or comparison.usual_folder(), workers, threads, scheduler, command=ctx.obj
    )
    print_results(results)
    require_success(results)
