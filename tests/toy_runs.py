"""Small streams and a user's own file, for tests of comparisons and sweeps."""

import torch

import bayes_cl as bcl

OWN_FILE = '''
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import bayes_cl as bcl


@dataclass(frozen=True)
class Watched:
    """Logs each update beside this file. A file `fuse` there holds the updates at which to die."""

    lr: float = 0.05

    def update(self, model, prior, tasks, seed):
        here = Path(__file__).parent
        with (here / "log").open("a") as log:
            print(self.lr, seed, file=log)
        fuse = here / "fuse"
        if fuse.exists() and f"{self.lr} {seed}" in fuse.read_text().splitlines():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return bcl.EWC(epochs=3, batch_size=8, lr=self.lr).update(model, prior, tasks, seed)


class Broken:
    def update(self, model, prior, tasks, seed):
        return 1 / 0
'''


def own_file(folder):
    path = folder / "mine.py"
    path.write_text(f"# in {folder}\n{OWN_FILE}")
    return path


def skip_reports(monkeypatch):
    """Drawing the figures takes longer than the runs do."""
    monkeypatch.setattr("bayes_cl.experiments.report.write_comparison", lambda results, path: None)


def updates(folder):
    """The updates that `Watched` has begun."""
    return (folder / "log").read_text().splitlines()


def blob_rows(seed, rows=120):
    """Six classes around the corners of a hexagon."""
    y = torch.arange(rows) % 6
    centres = 3 * torch.stack([(y * torch.pi / 3).cos(), (y * torch.pi / 3).sin()], 1)
    return centres + torch.randn(rows, 2, generator=torch.Generator().manual_seed(seed)), y


def blobs(scenario="task"):
    return bcl.data.split(blob_rows(0), blob_rows(1), 2, scenario, "blobs")


def line_table(path, rows=90):
    """y = 500 + 100·x + noise of sd 10, at three sites."""
    x, noise = torch.randn(2, rows, generator=torch.Generator().manual_seed(0)).tolist()
    lines = [
        f"{'abc'[row % 3]},{x[row]:.4f},{500 + 100 * x[row] + 10 * noise[row]:.3f}"
        for row in range(rows)
    ]
    path.write_text("\n".join(["site,x,y", *lines]))
    return path
