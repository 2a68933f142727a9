"""`predict` with FSDP and `estimate` with ZeRO 3 come at one recipe from two sides: a dry run, and a config."""

from functools import cache

import pytest

import kerbitat
from tests.simulate.small_models import functional, nn, torch

LAYERS, WIDTH, FFN, HEADS, VOCABULARY, SEQUENCE, BATCH = 24, 3072, 8192, 24, 32000, 4096, 2
CLUSTERS = [("H100", 8, 400), ("H100", 64, 400), ("A100", 64, 200), ("A100", 32, 12.5)]


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


class Layer(nn.Module):
    """Llama's, as torchtitan writes it."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = nn.Linear(WIDTH, FFN, bias=False), nn.Linear(WIDTH, FFN, bias=False)
        self.down = nn.Linear(FFN, WIDTH, bias=False)
        self.register_buffer("turns", torch.empty(SEQUENCE, 1, WIDTH // HEADS // 2, dtype=torch.complex64))

    def forward(self, x):
        h = self.norms[0](x)
        query, key, value = (layer(h).unflatten(2, (HEADS, -1)) for layer in (self.query, self.key, self.value))
        heads = (one.transpose(1, 2) for one in (rotated(query, self.turns), rotated(key, self.turns), value))
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


@cache
def llama_in_bf16():
    def build():
        with torch.device("cuda"):
            ends = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
            model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *(Layer() for _ in range(LAYERS)), *ends).bfloat16()
            tokens = torch.randint(VOCABULARY, (BATCH, SEQUENCE))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step():
            functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return kerbitat.dry_run(build)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": WIDTH, "intermediate_size": FFN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    transformers.LlamaConfig(**sizes, vocab_size=VOCABULARY, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return folder / "config.json"


@cache
def named_llama(config):
    recipe = {"train": True, "batch": BATCH, "sequence": SEQUENCE, "precision": "pure-bf16"}
    [profile] = kerbitat.dry_run_model(config.parent, **recipe).values()
    return profile


def both(profile, config, gpu, gpus, network):
    links = {"gpus": gpus, "gpus_per_node": 8, "network_gb_s_per_node": network}
    job = {
        "model": {"config": str(config)},
        "training": {"sequence": SEQUENCE, "global_batch": BATCH * gpus, "fused_loss": False, "reduce_in_fp32": False},
        "cluster": {"gpu": gpu, **links},
        "layout": {"dp": gpus, "micro_batch": BATCH, "zero": 3, "recompute": "none"},
    }
    return kerbitat.predict(profile, gpu, parallel="fsdp", **links), kerbitat.estimate(job)


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_they_agree_in_time_on_one_config(config, cluster):
    predicted, estimated = both(named_llama(config), config, *cluster)
    assert predicted.step_ms == pytest.approx(estimated.step_ms, rel=0.1)


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_they_agree_in_memory_on_the_layers_that_an_estimate_assumes(config, cluster):
    """Hugging Face's norms keep float32 copies for backward, which an estimate does not count."""
    predicted, estimated = both(llama_in_bf16(), config, *cluster)
    assert predicted.peak_memory_bytes == pytest.approx(estimated.peak_memory_bytes, rel=0.1)
