from dataclasses import dataclass, replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from planted import two_tasks
from toy_runs import line_table

import bayes_cl as bcl
from bayes_cl.diagnostics.display import style
from bayes_cl.experiments.report import write_comparison

ODD = "_<i>a</i> & $\\b$"  # markup to a browser, and a formula and a hidden label to matplotlib


class Reader(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@dataclass(frozen=True)
class Failing:
    def update(self, model, prior, tasks, seed):
        raise ValueError("no <i>luck</i>")


@pytest.fixture(scope="module")
def results():
    stream = replace(bcl.data.split_digits()[:2], name=ODD)
    schemes = {
        ODD: bcl.FineTune(epochs=1),
        "failing": Failing(),
        "laplace": bcl.Laplace(epochs=10, lr=0.02),
    }
    with pytest.warns(bcl.InferenceWarning, match="luck"):
        return bcl.compare(
            stream, schemes, seeds=2, progress=False, command="bayes-cl compare '<i>.csv'"
        )


def test_a_comparison_is_one_offline_page_in_which_names_stay_text(results, tmp_path):
    write_comparison(results, tmp_path / "report.html")
    page = Reader((tmp_path / "report.html").read_text("utf-8"))
    assert page.tags.count("img") == 6 and not {"i", "script", "link"} & set(page.tags)
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert all(
        text in page.text for text in (ODD, "no <i>luck</i>", results.command, "task-incremental")
    )
    notebook = Reader(results._repr_html_())
    assert "i" not in notebook.tags and notebook.text.index("laplace") < notebook.text.rindex(ODD)


def test_the_ranking_shows_each_mean_and_standard_error_in_the_schemes_colour(results):
    point, _, (bar,) = bcl.plots.ranking(results).axes[0].containers[0].lines
    mean, error = 100 * results.summary().loc["laplace", ["accuracy", "accuracy_se"]]
    np.testing.assert_allclose(bar.get_segments()[0][:, 0], [mean - error, mean + error])
    assert point.get_color() == style.colour("laplace")


def test_curves_average_the_tasks_so_far(results):
    rows = results.frame.query("scheme == 'laplace' and metric == 'nll'")
    line = bcl.plots.curves(results, "nll", schemes=["laplace"]).axes[0].lines[0]
    np.testing.assert_allclose(line.get_ydata(), rows.groupby("after_task")["value"].mean())


def test_a_comparison_in_which_everything_failed_says_why(results, tmp_path):
    write_comparison(
        replace(results, runs=tuple(run for run in results.runs if run.error)),
        tmp_path / "report.html",
    )
    assert "no <i>luck</i>" in Reader((tmp_path / "report.html").read_text("utf-8")).text


def test_a_pruning_report_keeps_a_layers_name_as_text(tmp_path):
    result = bcl.pruning(two_tasks(ODD)[0])
    result.report(tmp_path / "report.html")
    for html in ((tmp_path / "report.html").read_text("utf-8"), result._repr_html_()):
        page = Reader(html)
        assert f"2 of 6 in layer body.{ODD}" in page.text and "i" not in page.tags


def test_the_checks_figures_are_in_the_table_and_the_report(tmp_path):
    stream = bcl.data.table(line_table(tmp_path / "line.csv"), "y", task_column="site")
    model = bcl.from_module(torch.nn.Linear(1, 1), bcl.likelihoods.Gaussian())
    schemes = {"laplace": bcl.Laplace(), "finetune": bcl.FineTune()}
    found = bcl.compare(stream, schemes, model=model, seeds=1, progress=False)
    shifts = [step.info["check"]["shift"] for step in found.finished("laplace")[0].steps]
    assert list(found.table()["shift"]) == [f"{max(shifts):.2f}", "–"]
    write_comparison(found, tmp_path / "report.html")
    assert f"{max(shifts):.2f} (noise_scale)" in Reader((tmp_path / "report.html").read_text()).text
