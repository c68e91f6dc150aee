"""The calls behind the stored folders. To change one is to disown its folder.

    PYTHONPATH=tests OMP_NUM_THREADS=1 python -m release.folders.cases NAME

writes them into the folder NAME, beside this file. `format_1` is from commit 3ae80e1.
"""

import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pyro
import pyro.distributions as dist
from release.format_1.cases import line, linear_regression

import bayes_cl as bcl


def shifted(offset):
    def program(dose, response=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(dose)):
            pyro.sample("response", dist.Normal(slope * dose + offset, 0.5), obs=response)

    return program


def compare(out, offset=0.0):
    batches = [{"dose": x[:, 0], "response": y} for x, y in map(line, range(3))]
    return bcl.compare(batches, "laplace", model=shifted(offset), seeds=1, out=out, progress=False)


def audit(out, schemes=("laplace", "vcl:epochs=2"), seed=0):
    tasks = [line(0), line(1)]
    options = {"orders": 1, "seed": seed, "out": out, "progress": False}
    return bcl.audit(linear_regression(), schemes, tasks, **options)


def stopped(call, out, updates):
    update = bcl.Learner.update

    def interrupted(learner, *task):
        if len(learner.history) == updates:
            raise KeyboardInterrupt
        return update(learner, *task)

    with patch.object(bcl.Learner, "update", interrupted), suppress(KeyboardInterrupt):
        call(out)


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    stopped(compare, folder / "stopped-comparison", 2)
    stopped(audit, folder / "stopped-audit", 1)
    audit(folder / "audit")
    for path in [*folder.glob("*/report.html"), *folder.glob("*/.lock")]:
        path.unlink()
