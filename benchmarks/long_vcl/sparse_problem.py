"""The library's mean-field ELBO on a 784-100-100-10 network, with the likelihood's gradient from compiled code."""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F

from bayes_cl.models.svi import ChainProblem
from bayes_cl.task import Task

SHAPES = [(785, 112), (101, 112), (101, 16)]  # inputs and the bias, by outputs padded to a multiple of 16
SIZES = [rows * columns for rows, columns in SHAPES]
WIDTHS = [columns for _, columns in SHAPES]
WINDOWS = 2**14
FLAGS = ["-std=c++17", "-O3", "-shared", "-fPIC", "-ffast-math", "-fno-strict-aliasing", "-fopenmp-simd"]
FLAGS += ["-march=native", "-mprefer-vector-width=512", "-mtune-ctrl=^use_gather"]


@cache
def compiled(share):
    """A copy of the code, with buffers of its own, for each share of a batch."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("sparse_network.cpp"), Path(folder, "sparse_network.so")
        subprocess.run(["g++", *FLAGS, source, "-o", built, "-lm"], check=True)
        library = ctypes.CDLL(built)
    library.local_draws.restype = library.weight_draws.restype = ctypes.c_double
    return library


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def gather(values, places, out, factor=1.0):
    compiled(0).gather(*map(address, (values, places, out)), len(out), ctypes.c_float(factor))


class SparseProblem(ChainProblem):
    """Each draw's noise is a random window of one fresh normal vector, so it is exactly N(0, I) and costs little."""

    def __init__(self, source, prior, tasks, start, plan, threads=1):
        super().__init__(source, prior, tasks, start, plan)
        layout = self.field.layout
        places, blocks = layout.unflatten(torch.arange(layout.size)), []
        for link, (rows, columns) in zip(source.chain(tasks[0]), SHAPES, strict=True):
            block = torch.cat([places[link.weight].T, places[link.bias][None]])
            assert len(block) == rows, "the compiled code has the network's sizes built in"
            blocks.append(F.pad(block, (0, columns - block.shape[1]), value=layout.size).flatten())
        origins = torch.cat(blocks)
        self.unpack = origins.argsort()[: layout.size].int()
        self.pack = origins.clamp_max(layout.size - 1).int()  # the padding is never read back
        self.packed, *self.by_share = torch.zeros(1 + threads, 2, sum(SIZES))
        self.pool = ThreadPoolExecutor(threads, initializer=torch.set_flush_denormal, initargs=(True,))
        [task] = tasks
        self.images, levels = task.x, task.x.mul(255).round().byte().contiguous()
        for share in range(threads):
            compiled(share).read_task(address(levels), len(task))
        self.tasks = [Task(torch.arange(len(task)), task.y)]  # a batch only names its images

    def differentiate(self, step):
        [(batch, weight)], local, draws = step, self.plan.local, self.plan.samples
        for row, packed in zip(self.moments, self.packed, strict=True):
            gather(row, self.pack, packed)
        self.noise = torch.randn(WINDOWS + sum(WIDTHS if local else SIZES))
        self.starts = torch.randint(WINDOWS, (len(batch), draws) if local else (draws,))
        others = [self.pool.submit(self.run_share, batch, share) for share in range(1, len(self.by_share))]
        total = self.run_share(batch, 0) + sum(other.result() for other in others)
        for row, packed in zip(self.gradients, sum(self.by_share[1:], self.by_share[0]), strict=True):
            gather(packed, self.unpack, row, weight / draws)
        return torch.tensor(total * weight / draws)

    def run_share(self, batch, share):
        rows, y, starts = (part.tensor_split(len(self.by_share))[share] for part in (batch.x, batch.y, self.starts))
        code, local = compiled(share), self.plan.local
        code.read_batch(address(rows), len(rows))
        arrays = y, self.packed, self.by_share[share], self.noise, starts if local else self.starts
        return (code.local_draws if local else code.weight_draws)(*map(address, arrays), self.plan.samples)

    @torch.enable_grad()
    def check(self):
        """Compare the value and the gradient with autograd's, in double precision and under the same noise."""
        batch = next(self.tasks[0].batches(32, shuffle=True))
        self.loss_and_grads(self.model, self.guide, [(batch, 1.0)])  # fills the moments
        value = self.differentiate([(batch, 1.0)])
        moments, local = self.moments.double().requires_grad_(), self.plan.local
        noise = self.noise.double()[self.starts[..., None] + torch.arange(len(self.noise) - WINDOWS)]
        flat = moments[:, self.pack] if local else moments[0, self.pack] + moments[1, self.pack].sqrt() * noise
        h = self.images[batch.x].double()
        for index, (part, shape) in enumerate(zip(flat.split(SIZES, -1), SHAPES, strict=True)):
            h, weights = F.pad(h[..., : shape[0] - 1].relu(), (0, 1), value=1), part.unflatten(-1, shape)
            if local:
                h = h @ weights[0] + (h**2 @ weights[1]).sqrt() * noise.transpose(0, 1).split(WIDTHS, -1)[index]
            else:
                h = h @ weights
        expected = torch.distributions.Categorical(logits=h[..., :10]).log_prob(batch.y).mean(0).sum()
        (gradients,) = torch.autograd.grad(-expected, moments)
        errors = [abs(value / expected.detach() - 1), *(self.gradients - gradients).norm(dim=1) / gradients.norm(dim=1)]
        assert max(errors) < 1e-3, f"the compiled code disagrees with autograd: relative errors of {errors}"
