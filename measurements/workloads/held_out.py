"""Workloads that no fit sees and that no choice was made by. None shares a model family with the fit's data."""

import torch
import torch.nn.functional as F
from torch import nn

from measurements.workloads import parts, recipes
from measurements.workloads.parts import adamw, causal_lm, train, with_lora
from measurements.workloads.recipes import BF16, HALF, decoder_sizes, hugging_face, inference, language_training, tokens

_BLOOM = {"hidden_size": 2048, "n_layer": 6, "n_head": 16, "vocab_size": 64000}
_FALCON = {"hidden_size": 2304, "num_hidden_layers": 8, "num_attention_heads": 36, "vocab_size": 65024}
_MARIAN = {
    "d_model": 512, "encoder_layers": 6, "decoder_layers": 6, "encoder_attention_heads": 8,
    "decoder_attention_heads": 8, "encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048,
}  # fmt: skip


def _flux(double_blocks, single_blocks, image_tokens):
    from diffusers import FluxTransformer2DModel

    with torch.device("cuda"):
        model = FluxTransformer2DModel(num_layers=double_blocks, num_single_layers=single_blocks).bfloat16()
    return model, {
        "hidden_states": torch.randn(1, image_tokens, 64, **BF16),
        "encoder_hidden_states": torch.randn(1, 512, 4096, **BF16),
        "pooled_projections": torch.randn(1, 768, **BF16),
        "timestep": torch.ones(1, **BF16),
        "img_ids": torch.zeros(image_tokens, 3, **BF16),
        "txt_ids": torch.zeros(512, 3, **BF16),
    }


def _segmentation(model, batch, compiled):
    images = torch.randn(batch, 3, 512, 512, device="cuda")
    labels = torch.randint(19, (batch, 128, 128), device="cuda")
    run = torch.compile(model) if compiled else model
    return train(lambda: F.cross_entropy(run(images).logits, labels), adamw(model), torch.bfloat16)


class _ParallelBlock(nn.Module):
    """Attention and a gated MLP side by side, as in PaLM."""

    def __init__(self, width, attend):
        super().__init__()
        self.attend = attend
        self.norm = nn.RMSNorm(width)
        self.fan_out = nn.Linear(width, 9 * width, bias=False)
        self.fan_in = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        qkv, gate, up = self.fan_out(self.norm(x)).chunk(3, -1)
        q, k, v = qkv.unflatten(-1, (3, -1, 128)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(q, k, v).transpose(1, 2).flatten(2)
        return x + self.fan_in(torch.cat([mixed, F.silu(gate) * up], -1))


# Compiled


def olmo2_compiled():
    model = causal_lm("olmo2", decoder_sizes(2048, 4, 16, vocab=100352))
    return language_training(model, 2, 2048, True, fused=True)


def falcon_compiled():
    model = causal_lm("falcon", _FALCON, torch.float32, num_hidden_layers=3)
    return language_training(model, 4, 1024, True, torch.bfloat16)


def segformer_compiled():
    model = hugging_face("ForSemanticSegmentation", "segformer", num_labels=19, depths=[1, 1, 1, 1])
    return _segmentation(model, 32, compiled=True)


def wavlm_inference_compiled():
    model = hugging_face("", "wavlm", torch.float16, num_hidden_layers=4)
    return inference(model, torch.randn(16, 160_000, **HALF), compiled="default")


def flux_inference_compiled():
    model, inputs = _flux(2, 4, 4096)
    return inference(model, compiled="default", **inputs)


def float8_starcoder2_compiled():
    from torchao.float8 import convert_to_float8_training

    model = causal_lm("starcoder2", decoder_sizes(3072, 3, 24, 2, vocab=49152), eos_token_id=0, bos_token_id=0)
    convert_to_float8_training(model.model.layers)
    return language_training(model, 2, 4096, True, fused=True)


def palm_flex_prefix_compiled():
    attend = recipes.flex(lambda b, h, q, k: (q >= k) | (k < 2048), 8192, lambda s, b, h, q, k: 30 * (s / 30).tanh())
    with torch.device("cuda"):
        model = nn.Sequential(*(_ParallelBlock(1536, attend) for _ in range(3))).bfloat16()
    x = torch.randn(1, 8192, 1536, **BF16)
    run = torch.compile(model)
    return train(lambda: run(x).float().square().mean(), adamw(model, fused=True))


def int8_granite_prefill_compiled():
    model = causal_lm("granite", decoder_sizes(4096, 3, 32, 8, 12800, 49152))
    model = recipes.with_torchao(model, "Int8DynamicActivationInt8WeightConfig")
    return inference(model, tokens(2, 2048), compiled="default")


def marian_compiled():
    model = hugging_face("ForSeq2SeqLM", "marian", **_MARIAN | {"encoder_layers": 2, "decoder_layers": 2})
    return language_training(model, 48, 256, True, torch.bfloat16)


def mpnet_graphed_compiled():
    model = hugging_face("", "mpnet", torch.float16, num_hidden_layers=6)
    return inference(model, tokens(16, 128), compiled="reduce-overhead")


def stablelm_short_batch_compiled_host():
    return language_training(causal_lm("stablelm", decoder_sizes(512, 4, 8)), 1, 128, True, fused=True)


# Quantised and fine-tuned


def qlora_stablelm():
    model = with_lora(recipes.in_4_bits(causal_lm("stablelm", decoder_sizes(2560, 8, 32, mlp=6912, vocab=50304))))
    return language_training(model, 4, 2048, amp=torch.bfloat16)


def lora_bloom():
    return language_training(with_lora(causal_lm("bloom", _BLOOM), 32), 8, 1024, amp=torch.bfloat16)


def lora_mpnet():
    model = with_lora(hugging_face("ForMaskedLM", "mpnet"), targets=["q", "v"], checkpoint=False)
    return language_training(model, 32, 384, amp=torch.bfloat16)


def qlora_starcoder2():
    model = causal_lm("starcoder2", decoder_sizes(3072, 6, 24, 2, vocab=49152), eos_token_id=0, bos_token_id=0)
    return language_training(with_lora(recipes.in_4_bits(model), 8), 2, 2048, amp=torch.bfloat16)


def nf4_cohere_prefill():
    model = causal_lm("cohere", decoder_sizes(4096, 6, 32, 8, 14336, 64000), eos_token_id=0)
    return inference(recipes.in_4_bits(model), tokens(4, 1024))


def int8_granite_prefill():
    model = causal_lm("granite", decoder_sizes(4096, 4, 32, 8, 12800, 49152), torch.float16)
    return inference(recipes.in_8_bits(model), tokens(4, 1024))


def liger_olmo2():
    from liger_kernel.transformers import apply_liger_kernel_to_olmo2

    apply_liger_kernel_to_olmo2()
    return language_training(causal_lm("olmo2", decoder_sizes(2048, 6, 16, vocab=100352)), 4, 2048, fused=True)


def olmoe_experts():
    sizes = decoder_sizes(2048, 2, 16, mlp=1024, vocab=50304) | {"num_experts": 64, "num_experts_per_tok": 8}
    return language_training(causal_lm("olmoe", sizes), 4, 2048, fused=True)


def falcon_adam_8_bits():
    import bitsandbytes as bnb

    model = causal_lm("falcon", _FALCON)
    return train(parts.lm_loss(model, 4, 1024), bnb.optim.AdamW8bit(model.parameters(), lr=1e-5))


# Scatters and gathers


def gin_graph():
    from torch_geometric.nn import GIN

    return recipes.node_classification(GIN(64, 192, 4, 40), 300_000, 3_000_000, 64)


def edgeconv_graph():
    from torch_geometric.nn import EdgeCNN

    return recipes.node_classification(EdgeCNN(32, 64, 3, 40), 65_536, 1_310_720, 32)


def segformer_training():
    return _segmentation(hugging_face("ForSemanticSegmentation", "segformer", num_labels=19), 24, compiled=False)


# Limited by the host


def generate_bloom_host():
    return parts.generating(causal_lm("bloom", _BLOOM, hidden_size=1024, n_layer=24), 1, 32, 4)


def generate_olmo2_host():
    return parts.generating(causal_lm("olmo2", decoder_sizes(1024, 12, 16)), 2, 32, 4)


def generate_marian_host():
    return parts.generating(hugging_face("ForSeq2SeqLM", "marian", **_MARIAN), 2, 32, 6)


def generate_nf4_falcon_host():
    return parts.generating(recipes.in_4_bits(causal_lm("falcon", _FALCON)), 1, 16, 4)


def lora_stablelm_short_batch_host():
    model = with_lora(causal_lm("stablelm", decoder_sizes(1024, 8, 16)), checkpoint=False)
    return language_training(model, 1, 128, amp=torch.bfloat16)


def mpnet_short_batch_host():
    return language_training(hugging_face("ForMaskedLM", "mpnet"), 4, 32, amp=torch.bfloat16)


def segformer_one_image_host():
    model = hugging_face("ForSemanticSegmentation", "segformer", num_labels=19)
    return inference(model, torch.randn(1, 3, 256, 256, device="cuda"))


def gin_small_graph_host():
    from torch_geometric.nn import GIN

    return recipes.node_classification(GIN(32, 64, 5, 40, norm="batch_norm"), 1_000, 4_000, 32)


def wavlm_one_second_host():
    return inference(hugging_face("", "wavlm", torch.float16), torch.randn(1, 16_000, **HALF))


def olmoe_short_batch_host():
    sizes = decoder_sizes(512, 6, 8, mlp=256) | {"num_experts": 16, "num_experts_per_tok": 4}
    return language_training(causal_lm("olmoe", sizes), 1, 128, fused=True)
