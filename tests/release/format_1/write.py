"""Write the files in this folder. To be run at commit 826bd69 (release 0.1.0), and at no other.

    PYTHONPATH=tests OMP_NUM_THREADS=1 python -m release.format_1.write

The files stand for what users have on disk. If a test of them fails, mend the library; a new
format gets a new folder. Each report.html is left out: it is large, and nothing reads it back.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from release.format_1 import cases

import bayes_cl as bcl

HERE = Path(__file__).parent


def write_checkpoint(name, case):
    learner = bcl.Learner(case.model(), case.scheme, case.coreset, seed=7)
    learner.update(*case.task(0))
    learner.update(*case.task(1))
    learner.save(HERE / f"{name}.safetensors")
    x = case.task(2)[0]
    expected = {"records": cases.records(learner), "saved": cases.beliefs(learner, x)}
    learner.update(*case.task(2))
    return expected | {"next": cases.beliefs(learner, x)}


def write_interrupted(folder):
    """Ctrl-C in the last task of the second scheme."""
    update = bcl.Learner.update

    def interrupted(learner, *task):
        if isinstance(learner.scheme, bcl.VCL) and len(learner.history) == 2:
            raise KeyboardInterrupt
        return update(learner, *task)

    with patch.object(bcl.Learner, "update", interrupted), suppress(KeyboardInterrupt):
        cases.compare(folder)
    return bcl.Results.load(folder)


def main():
    for name in ("finished", "interrupted", "audit"):
        shutil.rmtree(HERE / name, ignore_errors=True)
    expected = {name: write_checkpoint(name, case) for name, case in cases.CHECKPOINTS.items()}
    expected["finished"] = cases.figures(cases.compare(HERE / "finished"))
    expected["interrupted"] = cases.figures(write_interrupted(HERE / "interrupted"))
    expected["audit"] = cases.plain(cases.audit(HERE / "audit").table().to_dict("list"))
    for path in [*HERE.glob("*/report.html"), *HERE.glob("*/.lock")]:
        path.unlink()
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items()]
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
