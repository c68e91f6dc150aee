"""`bayes-cl sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from bayes_cl.cli import options


def sweep(
    ctx: Context,
    file: Annotated[
        Path, Argument(help="A TOML file of schemes, settings, coresets, seeds and task orders.")
    ],
    out: options.Out = None,
    data_dir: options.DataDir = None,
    device: options.Device = "cpu",
    workers: options.Workers = None,
    threads: options.Threads = 1,
    scheduler: options.Scheduler = None,
) -> None:
    """Choose settings on validation rows, and test the best.

    If it is stopped, the same command goes on from the last finished task.
    """
    from bayes_cl.cli.display import print_results, require_success
    from bayes_cl.experiments import sweeps

    out = out or Path("results", file.stem)
    found = sweeps.sweep(
        file,
        out=out,
        data_dir=data_dir,
        device=device,
        workers=workers,
        threads=threads,
        scheduler=scheduler,
        command=ctx.obj,
    )
    print_results(found.validation)
    print_results(found.test)
    require_success(found.validation, found.test)
