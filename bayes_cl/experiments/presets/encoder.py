"""A pretrained sentence encoder, cut before its last layer so that the frozen part runs once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bayes_cl.errors import InputError

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 32  # how many of a text's states are kept


class Encoded(NamedTuple):
    embeddings: Tensor  # (N, width): the mean of the last layer's outputs, with unit length
    states: Tensor  # (N, TOKENS, width): the last layer's inputs, and zeros after the text


def load() -> tuple[Any, Any]:
    """The tokenizer and the encoder, by name from the Hugging Face hub."""
    try:
        from transformers import AutoModel, AutoTokenizer

        return AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).eval()
    except (ImportError, OSError) as error:
        raise InputError(
            f'cannot load {NAME}; it needs pip install "bayes-cl[pretrained]", and the hub or its '
            f"cache ({error})"
        ) from None


@torch.no_grad()
def encode(texts: Sequence[str]) -> Encoded:
    tokenizer, encoder = load()
    width = encoder.config.hidden_size
    embeddings = torch.zeros(len(texts), width)
    states = torch.zeros(len(texts), TOKENS, width, dtype=torch.float16)
    lengths = torch.tensor([len(ids) for ids in tokenizer(list(texts))["input_ids"]])
    for rows in lengths.argsort(stable=True).split(64):  # texts of one length need no padding
        chosen = [texts[row] for row in rows]
        inputs = tokenizer(chosen, padding=True, truncation=True, return_tensors="pt")
        *_, before, after = encoder(**inputs, output_hidden_states=True).hidden_states
        mask = inputs["attention_mask"][..., None]
        embeddings[rows] = F.normalize((after * mask).sum(1))
        states[rows, : mask.shape[1]] = (before * mask)[:, :TOKENS].half()
    return Encoded(embeddings, states)


class LoRA(nn.Module):
    """base(x) + BAx, where B starts at zero (Hu et al., 2022)."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class AdaptedLayer(nn.Module):
    """The encoder's last layer, with LoRA on its queries and values, and mean pooling."""

    def __init__(self, rank: int = 8) -> None:
        super().__init__()
        self.layer = load()[1].encoder.layer[-1].requires_grad_(False)
        attention = self.layer.attention.self
        self.width = attention.query.in_features
        attention.query = LoRA(attention.query, rank)
        attention.value = LoRA(attention.value, rank)

    def forward(self, states: Tensor) -> Tensor:
        real = states.any(-1)
        hidden = torch.where(real, 0.0, torch.finfo(states.dtype).min)[:, None, None]
        attended = self.layer.attention(states, attention_mask=hidden)[0]
        outputs = self.layer.feed_forward_chunk(
            attended[real]
        )  # most of the work, so not on padding
        sums = states.new_zeros(len(states), self.width).index_add(0, real.nonzero()[:, 0], outputs)
        return sums / real.sum(1, keepdim=True)
