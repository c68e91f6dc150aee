import os
import sys
import time

from toy_runs import blobs

import bayes_cl as bcl
from bayes_cl.experiments.runs import pools
from bayes_cl.experiments.runs.running import Job
from bayes_cl.experiments.storage.records import Run


def test_a_worker_that_has_grown_goes_on_to_the_next_run():
    class Growing:
        """Keeps 400 MB from its second run on, as a process does that loads JAX."""

        def update(self, model, prior, tasks, seed):
            sys.updates = getattr(sys, "updates", 0) + 1
            if sys.updates == 2:
                sys.kept = b"x" * 400_000_000
                time.sleep(1.1)  # loky looks at most once a second
            posterior, _ = bcl.FineTune(epochs=1).update(model, prior, tasks, seed)
            return posterior, bcl.Info("a point", details={"process": os.getpid()})

    arm = bcl.Arm(Growing())
    jobs = [Job(Run("growing", seed, 0), arm, [0], "last", "cpu", 1, None) for seed in range(3)]
    runs = [run for ended in pools.on_processes(jobs, {"growing": blobs()[:1]}, 1) for run in ended]
    assert [run.error for run in runs] == [None] * 3
    assert len({run.steps[0].info["details"]["process"] for run in runs}) == 1
