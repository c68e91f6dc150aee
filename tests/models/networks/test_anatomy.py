import pytest
import torch
from known import mlp, prepared
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl


class Then(nn.Module):
    """A dense layer, and then `finish(outputs, x)`."""

    def __init__(self, finish):
        super().__init__()
        self.layer, self.finish = nn.Linear(3, 2), finish

    def forward(self, x):
        return self.finish(self.layer(x), x)


@pytest.mark.parametrize(
    "net, select, fast",
    [
        (nn.Linear(3, 2), None, True),
        (nn.Linear(3, 2, bias=False), None, True),
        (mlp(3, 4, 2), "last", True),
        (nn.Linear(3, 2), "weight", True),
        (Then(lambda outputs, x: outputs[:, None].squeeze(1).contiguous().to(x.dtype)), None, True),
        (Then(lambda outputs, x: outputs.clamp(-50, 50)), None, False),
        (Then(lambda outputs, x: outputs.detach()), None, False),
        (mlp(3, 4, 2), "0", False),
        (Then(lambda outputs, x: outputs + 1e-6 * x[:, :1]), None, False),
        (Then(lambda outputs, x: outputs.add_(x[:, :1] > 1)), None, False),
        (Then(lambda outputs, x: outputs.flip(1)), None, False),
        (
            Then(lambda outputs, x: outputs if outputs.max() < 2 else outputs.clamp_max(2)),
            None,
            False,
        ),
    ],
)
def test_a_readouts_draws_in_one_product_equal_those_made_one_by_one(net, select, fast):
    model = bcl.from_module(net.double(), bcl.likelihoods.Categorical(), select=select)
    task = prepared(model, 3 * torch.randn(9, 3), torch.zeros(9))
    theta = model.gaussian_prior([task]).sample(4)
    expected = [
        model.forward({name: value[s] for name, value in theta.items()}, task.x, None)
        for s in range(4)
    ]
    assert_close(model.outputs(theta, task), torch.stack(expected))
    assert bool(model.anatomy([task]).readouts) == fast


def test_random_features_are_drawn_again_for_each_draw():
    net = nn.Sequential(Then(lambda outputs, x: nn.functional.dropout(outputs)), nn.Linear(2, 2))
    model = bcl.from_module(net, bcl.likelihoods.Categorical(), select="last")
    theta = {name: value.expand(4, *value.shape) for name, value in model.weights(None).items()}
    outputs = model.outputs(theta, prepared(model, torch.randn(9, 3), torch.zeros(9)))
    assert not outputs[0].equal(outputs[1])
