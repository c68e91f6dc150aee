"""The tables and the picture, from whichever results are in the folder."""

import itertools
import json

import accuracy
import calibration
import numpy as np
import pandas as pd
import revising
from matplotlib.figure import Figure

from bayes_cl.diagnostics.display.style import colour

ORDERS = ("file", "sorted")
MOST_MEAN = 0.1  # sds
MOST_SD = 0.1
LINES = {
    "Laplace": ("Laplace", colour("laplace")),
    "VCL": ("VCL, full covariance", colour("vcl")),
    "Gaussian recipe": ("NUTS, carrying a Gaussian", colour("finetune")),
    "auto": ("Learner(model), on weighted rows", colour("nuts")),
}


def write(out):
    def read(part):
        return {
            path.stem: json.loads(path.read_text()) for path in sorted(out.glob(f"{part}/*.json"))
        }

    cells = {tuple(name.split(",")): result for name, result in read("streams").items()}
    print(*accuracy_table(cells), "", *warning_counts(cells), "", sep="\n")
    print(*speed_lines(read("updates"), read("numpyro"), read("engines")), sep="\n")
    print(*revision_lines(read("revisions"), read("alarms"), read(".").get("workers")), sep="\n")
    if ranks := list(read("ranks").values()):
        values = ", ".join(f"{value:.2f}" for value in calibration.uniformity(ranks))
        print(f"calibration over {len(ranks)} streams: p = {values}")
    picture(cells, read("refits"), read("references")).savefig(out / "streaming.png", dpi=130)


def accuracy_table(cells):
    """The worst of the seeds."""
    yield f"| model | order | seeds | rows kept | {' | '.join(accuracy.ARMS)} |"
    yield "|---" * (4 + len(accuracy.ARMS)) + "|"
    for stream in sorted({key[:2] for key in cells}):
        arms = [
            [result for key, result in cells.items() if key[:3] == (*stream, arm)]
            for arm in accuracy.ARMS
        ]
        seeds = "/".join(dict.fromkeys(str(len(results)) for results in arms))
        kept = max((result.get("stored", 0) for result in arms[0]), default="")
        yield f"| {' | '.join(stream)} | {seeds} | {kept} | {' | '.join(map(_worst, arms))} |"


def warning_counts(cells):
    """For the weighted rows: did a stream fail, and did any of its updates warn?"""
    groups = {}
    for (name, order, arm, seed), result in cells.items():
        if arm == "auto" and result["mean"] is not None:
            messages = [message for update in result["warnings"] for message in update]
            messages = [one for one in messages if "less probable" not in one]  # of the drift
            kind = "warned of the sampler" if messages else "silent"
            if any("weighted rows" in message for message in messages):
                kind = "warned of the rows"
            failed = result["mean"] > MOST_MEAN or result["sd"] > MOST_SD
            outcome = "failed" if failed else "passed"
            groups.setdefault(f"{outcome}, {kind}", []).append(f"{name} {order} {seed}")
    for label, members in sorted(groups.items()):
        yield f"{label}: {len(members)}" + (
            f" ({'; '.join(members)})" * (label != "passed, silent")
        )


def speed_lines(updates, refits, engines):
    for seed, run in updates.items():
        early, last = np.mean(run["seconds"][5:15]), np.mean(run["seconds"][-10:])
        stored = ", ".join(str(max(run["stored"][:end])) for end in (5, 15, 45))
        ratios = ", ".join(f"{mass} mass {seconds / last:.0f}×" for mass, seconds in refits.items())
        yield (
            f"electricity, seed {seed}: at most {stored} rows by batches 5, 15 and 45; "
            f"updates 6 to 15 take {early:.2f} s each, and the last ten {last:.2f} s "
            f"({last / early:.2f}×); NumPyro's refit over one of those: {ratios}"
        )
    for name, seconds in engines.items():
        first, again = np.divide(seconds["pyro"], seconds["numpyro"])
        yield f"{name}: Pyro takes {first:.1f}× NumPyro's time, and {again:.1f}× once compiled"


def revision_lines(revisions, alarms, workers):
    """The worst of the seeds, and in brackets the least of their estimates of the error."""
    cases = ("never given", "left in", "retracted", "merged")
    yield f"| model | scheme | noticed | {' | '.join(cases)} |"
    for name, (index, arm) in itertools.product(revising.MODELS, enumerate(revising.ARMS)):
        runs = [run for key, run in revisions.items() if key.startswith(f"{name},{index},")]
        if not runs:
            continue
        cells = []
        for results in ([run[case] for run in runs] for case in cases):
            if any("refused" in result for result in results):
                cells.append("refused")
            elif results[0]["estimate"] is None:
                cells.append(_worst(results))
            else:
                cells.append(f"{_worst(results)} ({min(one['estimate'] for one in results):.2f})")
        noticed = f"{sum(run['noticed'] for run in runs)} of {len(runs)}"
        yield f"| {name} | {arm} | {noticed} | {' | '.join(cells)} |"
    for name, run in alarms.items():
        yield f"{name}: {run['alarms']} alarms in {run['updates']}; {run['share']:.0%} of the time"
    if workers:
        yield f"two workers are {workers['1'] / workers['2']:.2f}× as quick as one"


def picture(cells, refits, references):
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    axes = figure.subplots(1, len(accuracy.MARKS), sharey=True)
    for axis, (name, marks) in zip(axes, accuracy.MARKS.items(), strict=True):
        truths = [*refits.get(name, {}).values(), references.get(name)]
        for arm, (label, shade) in LINES.items():
            runs = [run for key, run in cells.items() if key[:3] == (name, "file", arm)]
            if errors := [list(map(_mean_error, run["along"].values(), truths)) for run in runs]:
                axis.plot(marks, np.mean(errors, 0), "o-", color=shade, label=label, markersize=4)
        axis.axhline(MOST_MEAN, color="black", linestyle=":", linewidth=1)
        axis.set(title=name, xlabel="batches seen", yscale="log")
        axis.yaxis.set_major_formatter("{x:g}")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("worst error of a mean,\nin sds of a full refit")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def _mean_error(found, truth):
    found, truth = pd.DataFrame(found), pd.DataFrame(truth)
    return ((found["mean"] - truth["mean"]).abs() / truth.sd).max()


def _worst(results):
    if not results:
        return "not run"
    if any(result["mean"] is None for result in results):
        return "stopped"
    mean, sd = (max(result[key] for result in results) for key in ("mean", "sd"))
    return f"{mean:.2f}, {sd:.0%}" if max(mean, sd) < 100 else "over 100"
