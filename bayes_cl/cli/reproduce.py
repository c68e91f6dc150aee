"""`bayes-cl reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from bayes_cl.cli import options


def reproduce(
    ctx: Context,
    name: Annotated[str | None, Argument(help="The experiment. Leave it out to list them.")] = None,
    only: Annotated[list[str] | None, Option(metavar="ROW…", help="Run only these rows.")] = None,
    seeds: options.Seeds = 3,
    out: options.Out = None,
    data_dir: options.DataDir = None,
    workers: options.Workers = None,
    threads: options.Threads = 1,
    device: options.Device = "cpu",
    search: Annotated[
        bool, Option("--search", help="Score the tuned rows and their rivals on validation rows.")
    ] = False,
) -> None:
    """Rerun a published experiment, and print our figures beside the published ones.

    If it is stopped, the same command goes on from the last finished task.
    """
    from bayes_cl.cli.display import print_table, require_success
    from bayes_cl.experiments import reproduction

    if name is None:
        for known, preset in reproduction.PRESETS.items():
            print(f"{known}\n  {preset.protocol}\n  Rows: {', '.join(preset.rows)}")
        return
    stage = "search" if search else "reproduce"
    out = out or Path("results", "+".join([f"{stage}-{name}", *(only or [])]))
    found = reproduction.reproduce(
        name,
        data_dir=data_dir,
        only=only,
        seeds=seeds,
        out=out,
        workers=workers,
        threads=threads,
        device=device,
        command=ctx.obj,
        search=search,
    )
    print(f"\n{found.caption}\n")
    for table in found.tables():
        print_table(table)
    print("", *found.footnotes(), f"results.csv and report.html are in {out}", sep="\n")
    require_success(*(part.results for part in found.parts))
