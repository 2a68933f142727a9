"""A small transformer, for the scripts beside this file."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, VOCABULARY = 256, 4, 1024


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        normed = self.first_norm(x)
        heads = [
            project(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


def model(layers=4):
    blocks = [Block() for _ in range(layers)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY, bias=False))


def tokens(batch=8, sequence=64, device="cuda"):
    return torch.randint(VOCABULARY, (batch, sequence), device=device)


def loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
