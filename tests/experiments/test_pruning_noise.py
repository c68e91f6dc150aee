"""benchmarks/pruning_noise.py replaces parts of VCL by name, which a refactoring could bypass."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import bayes_cl as bcl

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "pruning_noise.py"


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
def test_the_rows_of_a_batch_share_ten_draws(monkeypatch):
    script = runpy.run_path(str(SCRIPT))
    chain, outputs = script["ChainForEachClass"], []
    forward = chain.forward

    def recorded(self, x):
        outputs.append(forward(self, x))
        return outputs[-1].clone()

    monkeypatch.setattr(chain, "forward", recorded)
    stream = bcl.data.split_digits()
    learner = bcl.Learner(bcl.Network().build(stream), replace(script["SCHEME"], epochs=1))
    learner.update(stream[0].x[:1].repeat(6, 1), torch.arange(6) % 2, head=0)

    [logits] = outputs
    assert logits.shape == (10, 6, 2)
    torch.testing.assert_close(logits, logits[:, :1].expand_as(logits))
    assert len(logits[:, 0].unique()) == 20
