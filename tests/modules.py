"""Small sequence models, and rows of tokens for them."""

import torch
from torch import nn


def tokens(rows=12, length=6, seed=0):
    """Ids from 1 to 29, padded with zeros, and labels that the first token decides."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, 30, (rows, length), generator=generator)
    lengths = torch.randint(1, length + 1, (rows, 1), generator=generator)
    return ids * (torch.arange(length) < lengths), (ids[:, 0] > 14).long()


class Pooled(nn.Module):
    """Embeddings, a layer at each position, the mean over the real ones, and a readout."""

    def __init__(self, **options):
        super().__init__()
        self.out = nn.Linear(4, 2)  # declared first, and used last
        self.embedding = nn.Embedding(30, 4, **options)
        self.each = nn.Linear(4, 4)

    def features(self, ids, mask=None):
        mask = (ids > 0 if mask is None else mask)[..., None]
        return (self.each(self.embedding(ids)).tanh() * mask).sum(1) / mask.sum(1)

    def forward(self, ids, mask=None):
        return self.out(self.features(ids, mask))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
