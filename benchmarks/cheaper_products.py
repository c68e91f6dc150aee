"""Whether bfloat16, or skipping the inputs that a whole batch has at zero, speeds up a VCL step.

It times the four products of a 784-100 layer on MNIST, which are most of that step's products.
A whole step would gain less.

Neither is an option of VCL. On an AMD EPYC with no bfloat16 instructions those products take 17
times as long. 30% of the inputs can be skipped, but gathering the rest takes 1.2 times as long.
"""

import argparse
import statistics
import time

import torch

import bayes_cl as bcl

UNITS, BATCH = 100, 256
WEIGHTS = torch.rand(2, UNITS, 784)  # means and variances


def plain(x, weights=WEIGHTS):
    return torch.stack([(weight @ h.T) @ h for weight, h in zip(weights, (x, x * x), strict=True)])


def bfloat16(x):
    return plain(x.bfloat16(), WEIGHTS.bfloat16()).float()


def without_zeros(x):
    live = x.amax(0).nonzero()[:, 0]  # pixels are never negative
    gradients = plain(x.index_select(1, live), WEIGHTS.index_select(2, live))
    return torch.zeros_like(WEIGHTS).index_copy_(2, live, gradients)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    torch.set_num_threads(1)
    pixels = bcl.data.permuted_mnist(parser.parse_args().data_dir, tasks=1)[0].x
    batches = pixels.flatten(1).split(BATCH)[:30]
    torch.testing.assert_close(without_zeros(batches[0]), plain(batches[0]), rtol=1e-4, atol=0)
    idle = statistics.mean(float((x == 0).all(0).float().mean()) for x in batches)
    print(f"{idle:.0%} of the inputs are zero in a whole batch")

    times = {run: [] for run in (plain, bfloat16, without_zeros)}
    for x in batches:  # interleaved, so that a busy moment hits all alike
        for run, found in times.items():
            began = time.perf_counter()
            run(x)
            found.append(time.perf_counter() - began)
    for run, found in times.items():
        ratio = statistics.median(own / base for own, base in zip(found, times[plain], strict=True))
        print(f"{run.__name__:14} {ratio:.2f} × the plain products' time")
