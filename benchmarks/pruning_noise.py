"""`bayes-cl reproduce pruning-split`, with the noise of the 2019 code (Swaroop et al., 2019).

    python benchmarks/pruning_noise.py --data-dir DIR [--tasks 2] [ROW ...]

There a batch's rows share ten draws, and each class's logit has its own draw of the hidden units.
If this is stopped, the same command goes on.
"""

import argparse
from dataclasses import asdict, dataclass, replace
from unittest.mock import patch

import bayes_cl as bcl
from bayes_cl.engines.svi import problems
from bayes_cl.experiments.presets import PRESETS, Preset
from bayes_cl.models.networks import chain

CLASSES, DRAWS = 2, 10


class ChainForEachClass(chain.NoisyChain):
    def __init__(self, links, layout, moments, gradients, draws):
        super().__init__(links, layout, moments, gradients, draws * CLASSES)

    def forward(self, x):
        return super().forward(x).unflatten(0, (-1, CLASSES)).diagonal(dim1=1, dim2=3)

    def backward(self, by_outputs, add):
        super().backward(by_outputs.diag_embed(dim1=1, dim2=3).flatten(0, 1), add)


def shared_by_rows(units, columns, like):
    """ε / 2, independent for each draw, since antithetic pairs could tie two classes together."""
    half = like.new_empty(units, DRAWS * CLASSES, 1).normal_(0, 0.5)
    return half.expand(-1, -1, columns // (DRAWS * CLASSES)).reshape(units, columns)


@dataclass(frozen=True, kw_only=True)
class TheirNoise(bcl.VCL):
    def update(self, *arguments):
        with (
            patch.object(chain, "half_noise", shared_by_rows),
            patch.object(problems, "NoisyChain", ChainForEachClass),
        ):
            return super().update(*arguments)


OURS = PRESETS["pruning-split"]
SCHEME = TheirNoise(**asdict(OURS.arms["vcl"]) | {"samples": DRAWS})
ROWS = {"vcl": SCHEME, "linear": replace(OURS.arms["linear"], scheme=SCHEME)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--data-dir", help="where MNIST is")
    parser.add_argument("--tasks", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", default="results/pruning-noise")
    options = vars(parser.parse_args())
    tasks = options.pop("tasks")
    PRESETS["noise"] = Preset(
        "Split MNIST with the noise of the 2019 code.",
        lambda folder: OURS.stream(folder)[:tasks],
        OURS.model,
        ROWS,
        pruning=True,
    )
    print(bcl.reproduce("noise", only=options.pop("rows") or None, **options))
