"""Classes that arrive, on a pretrained ResNet-18: two new digits a task, and no stored images.

It needs `pip install "bayes-cl[pretrained]"`, and fetches the weights from the Hugging Face hub.
"""

import timm
import torch
from torch import nn

import bayes_cl as bcl

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()


def images(rows):
    """8×8 digits as 32×32 colour images."""
    enlarged = nn.functional.interpolate(rows.view(-1, 1, 8, 8), 32, mode="bilinear")
    return (4 * enlarged - 2).expand(-1, 3, -1, -1)


def names(labels):
    return [NAMES[label] for label in labels]


network = nn.Sequential(
    resnet,
    nn.LayerNorm(512, elementwise_affine=False),
    bcl.features.RandomFourier(512, 2000, length_scale=40.0, seed=0),
    bcl.GrowingLinear(2000),
)
model = bcl.from_module(network, bcl.likelihoods.Categorical(), select="last")
learner = bcl.Learner(model, bcl.OWM(alpha=0.01))

stream = bcl.data.split_digits("class")
for count, task in enumerate(stream, 1):
    learner.update(images(task.x), names(task.y))
    x = torch.cat([seen.test_x for seen in stream[:count]])
    y = torch.cat([seen.test_y for seen in stream[:count]])
    prediction = learner.predict(images(x))
    scores, _ = bcl.metrics.score(prediction, names(y))
    print(
        f"with {' and '.join(prediction.classes[-2:]):15} accuracy {scores['accuracy']:.1%}, "
        f"ECE {scores['ece']:.3f}"
    )
