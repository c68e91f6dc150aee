"""How time and the learner's state grow with the tasks, and time with the rows.

    python benchmarks/scale.py [SCHEME ...]

One thread, CPU time, a 10-10-2 network with one head, and a drifting linear boundary. Epochs and
batch size are fixed, since the defaults give small tasks extra passes, which would flatter the
growth with rows.
"""

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import bayes_cl as bcl
from bayes_cl.experiments.inputs.specs import parse_scheme

SHORT = "epochs=10,batch_size=64"
SCHEMES = [
    f"vcl:{SHORT}",
    f"laplace:{SHORT}",
    "adf",
    f"smc:{SHORT},keep_data=false,select=last,particles=100",
    f"owm:{SHORT}",
]


def make_task(index, rows):
    x = torch.randn(rows, 10, generator=torch.Generator().manual_seed(index))
    return x, (x[:, 0] + index / 100 * x[:, 1] > 0).long()


def make_learner(spec):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 2))
    return bcl.Learner(bcl.from_module(network, bcl.likelihoods.Categorical()), parse_scheme(spec))


def seconds(learner, index, rows):
    task = make_task(index, rows)
    began = time.process_time()
    learner.update(*task)
    return time.process_time() - began


def state_bytes(learner):
    """A checkpoint's tensors, and its header, which has an entry in the history for each task."""
    with tempfile.TemporaryDirectory() as folder:
        learner.save(path := Path(folder, "learner"))
        content = path.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    return len(content) - header, header


def with_tasks(spec):
    learner = make_learner(spec)
    times = []
    sizes = []
    for index in range(100):
        times.append(seconds(learner, index, 128))
        if index + 1 in (10, 100):
            sizes.append(state_bytes(learner))
    early, late = (1000 * statistics.median(part) for part in (times[1:10], times[91:]))
    (first, first_log), (last, last_log) = sizes
    print(f"  task 10 → 100:    {early:.0f} → {late:.0f} ms a task (×{late / early:.2f}); ", end="")
    print(
        f"state {first:,} → {last:,} bytes; history {(last_log - first_log) / 90:.0f} bytes a task"
    )


def with_rows(spec):
    few, many = (seconds(make_learner(spec), 0, rows) for rows in (1_000, 10_000))
    print(f"  1,000 → 10,000 rows: {few:.2f} → {many:.2f} s (×{many / few:.1f})")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", bcl.InferenceWarning)  # the fits are short on purpose
    for spec in sys.argv[1:] or SCHEMES:
        print(spec)
        with_tasks(spec)
        with_rows(spec)
