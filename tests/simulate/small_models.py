"""Small models of several kinds, and their dry runs at any batch and precision."""

from typing import NamedTuple

import pytest

import kerbitat

torch = pytest.importorskip("torch")
nn = torch.nn
functional = nn.functional
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CLASSES = 1000


class Recipe(NamedTuple):
    kind: str
    width: int = 256
    length: int = 64
    trains: bool = True
    optimizer: str = "AdamW"
    micro_batches: int = 1


class Block(nn.Module):
    """As in Llama."""

    def __init__(self, width, norm):
        super().__init__()
        self.norms = nn.ModuleList([norm(width), norm(width)])
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.down = nn.Linear(3 * width, width)

    def forward(self, x):
        h = self.norms[0](x)
        heads = (layer(h).unflatten(2, (-1, 64)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))

    def attend(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class UnfusedBlock(Block):
    def attend(self, query, key, value):
        length = query.shape[2]
        future = torch.ones(length, length, dtype=torch.bool, device=query.device).triu(1)
        scores = (query @ key.transpose(2, 3) / 8).masked_fill(future, -1e4)
        return functional.dropout(scores.softmax(-1), 0.1) @ value


class CheckpointedBlock(Block):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class LanguageModel(nn.Module):
    def __init__(self, width, length, block, norm):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(CLASSES, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(block(width, norm) for _ in range(3)), norm(width))
        self.head = nn.Linear(width, CLASSES, bias=False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.blocks(x)).float().flatten(0, 1)


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu_()


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(width, width, 2, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def convolutional(width, norm):
    def layer(inputs):
        return nn.Conv2d(inputs, width, 3, padding=1, bias=False), norm(width)

    blocks = (Residual(*layer(width), nn.ReLU(True), *layer(width)) for _ in range(2))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)
    return nn.Sequential(*layer(3), nn.ReLU(), nn.MaxPool2d(2), *blocks, *head)


def encoder(width):
    layers = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True) for _ in range(2))
    return nn.Sequential(*layers, nn.Linear(width, CLASSES), nn.Flatten(0, 1))


def mlp(width):
    layers = (module for _ in range(4) for module in (nn.Linear(width, width), nn.GELU(), nn.Dropout()))
    return nn.Sequential(*layers, nn.Linear(width, CLASSES), nn.Flatten(0, 1))


SEQUENCES, IMAGES, TOKENS = "sequences", "images", "tokens"
KINDS = {
    "mlp": (SEQUENCES, lambda width, length: mlp(width)),
    "encoder": (SEQUENCES, lambda width, length: encoder(width)),
    "lstm": (SEQUENCES, lambda width, length: Recurrent(width)),
    "batch_norm": (IMAGES, lambda width, length: convolutional(width // 4, nn.BatchNorm2d)),
    "group_norm": (IMAGES, lambda width, length: convolutional(width // 4, lambda width: nn.GroupNorm(8, width))),
    "rms_norm": (TOKENS, lambda width, length: LanguageModel(width, length, Block, nn.RMSNorm)),
    "unfused": (TOKENS, lambda width, length: LanguageModel(width, length, UnfusedBlock, nn.LayerNorm)),
    "checkpointed": (TOKENS, lambda width, length: LanguageModel(width, length, CheckpointedBlock, nn.LayerNorm)),
}


def inputs_for(recipe, batch):
    data, _ = KINDS[recipe.kind]
    if data == TOKENS:
        return torch.randint(CLASSES, (batch, recipe.length))
    return torch.randn(
        (batch, 3, recipe.length, recipe.length) if data == IMAGES else (batch, recipe.length, recipe.width)
    )


def dry_run_of(recipe, batch, precision="fp32"):
    """`batch` is the sum over the micro-batches."""

    def build():
        with torch.device("cuda"):
            model = KINDS[recipe.kind][1](recipe.width, recipe.length)
            inputs = inputs_for(recipe, batch // recipe.micro_batches)
        optimizer = getattr(torch.optim, recipe.optimizer)(model.parameters())

        def loss():
            with torch.autocast("cuda", DTYPES.get(precision), enabled=precision in DTYPES):
                logits = model(inputs)
                return functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))

        def train():
            for _ in range(recipe.micro_batches):
                loss().backward()
            optimizer.step()
            optimizer.zero_grad()

        return train if recipe.trains else torch.no_grad()(loss)

    return kerbitat.dry_run(build)
