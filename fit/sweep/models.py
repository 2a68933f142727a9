"""Whole models at random sizes, precisions and layouts. Each builder returns the model's step.

The sizes and shares are chosen. A value that is listed twice is twice as likely. A seed names a workload only as long
as the draws keep their order.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

Step = Callable[[], object]

VISION = """
resnet34 resnet101 resnetv2_50 resnext26ts wide_resnet50_2 seresnext26d_32x4d resnest26d ecaresnet26t res2net50_14w_8s
densenet121 dla34 dpn68 vgg11_bn vgg16 inception_v4 xception41 selecsls42b cspresnet50 cs3darknet_m darknet53 gernet_m
repvgg_a2 regnetx_008 regnety_016 regnetz_b16 efficientnet_b0 efficientnet_b3 efficientnetv2_rw_t tf_efficientnetv2_b1
efficientnet_lite0 mixnet_m mobilenetv2_120d mobilenetv3_small_100 mobilenetv4_conv_medium mobilenetv1_100 fbnetv3_b
ghostnet_100 rexnet_130 lcnet_100 hardcorenas_c mobileone_s1 hgnetv2_b1 nf_resnet50 eca_nfnet_l0 ese_vovnet19b_dw
convnext_tiny convnext_nano convnextv2_pico convmixer_768_32 inception_next_tiny edgenext_small fasternet_t1 starnet_s2
vit_tiny_patch16_224 vit_base_patch32_224 vit_small_patch8_224 deit_base_patch16_224 beit_base_patch16_224
cait_xxs24_224 eva02_small_patch14_224 swin_tiny_patch4_window7_224 swinv2_cr_tiny_ns_224 pit_s_224 crossvit_9_240
twins_svt_small
pvt_v2_b1 coat_lite_tiny coatnet_nano_rw_224 maxvit_nano_rw_256 xcit_tiny_12_p16_224 levit_128 efficientformer_l1
efficientvit_b1 mobilevit_s mobilevitv2_100 tiny_vit_11m_224 repvit_m1_1 fastvit_t8 davit_tiny focalnet_tiny_srf
poolformer_s12 caformer_s18 resmlp_12_224 gmixer_12_224 mixer_s16_224 hiera_tiny_224 mvitv2_tiny visformer_small
botnet26t_256 mambaout_kobe nest_tiny hrnet_w18_small tresnet_m skresnet18 convit_tiny gcvit_xxtiny
""".split()  # noqa: SIM905
LANGUAGE = (
    "llama",
    "gpt2",
    "bert",
    "gpt_neox",
    "qwen2",
    "roberta",
    "gemma",
    "phi",
    "gpt_bigcode",
    "mistral",
    "electra",
)
_ENCODERS = ("bert", "roberta", "electra")
_WITH_GROUPED_QUERIES = ("llama", "qwen2", "gemma", "mistral")

_CLASSES = 1000
_VOCABULARY_SIZES = (30522, 32000, 50257, 50304)
_FIRST_TOKEN = 5  # past the special tokens
_TOKEN_LIMIT = 30000  # within every vocabulary
_POSITIONS = 2100  # more than the longest sequence
_LONGEST_EAGER_SEQUENCE = 1024


class _Dtypes(NamedTuple):
    weights: torch.dtype
    autocast: torch.dtype | None


_LANGUAGE_DTYPES = (
    _Dtypes(torch.float32, autocast=None),
    _Dtypes(torch.bfloat16, autocast=None),
    _Dtypes(torch.float32, autocast=torch.float16),
    _Dtypes(torch.float32, autocast=torch.bfloat16),
)
_OPTIMIZERS = (
    partial(torch.optim.SGD, lr=1e-5, momentum=0.9, weight_decay=1e-4),
    partial(torch.optim.AdamW, lr=1e-6),
    partial(torch.optim.AdamW, lr=1e-6, fused=True),
)


def vision(name: str, rng: random.Random) -> Step:
    import timm  # not before the workers fork: importing it can start CUDA

    train = rng.random() < 0.5
    autocast = rng.choice([torch.float16, torch.float16, torch.bfloat16, None])
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    batch = rng.choice([8, 24, 32, 48, 64, 96] if train else [1, 8, 64, 128, 256, 256, 512])
    if autocast is None:  # fp32 takes twice the memory
        batch = max(1, batch // 2)
    torch.backends.cuda.matmul.allow_tf32 = rng.random() < 0.5

    with torch.device("cuda"):
        model = timm.create_model(name, num_classes=_CLASSES).to("cuda", memory_format=layout).train(train)
        images = torch.randn(batch, *model.default_cfg["input_size"]).contiguous(memory_format=layout)
        labels = torch.randint(_CLASSES, (batch,))
    return _step(model, lambda: F.cross_entropy(model(images), labels), autocast, rng)


def language(name: str, rng: random.Random) -> Step:
    """A model of one layer."""
    import transformers

    train = rng.random() < 0.65
    head_width = rng.choice([64, 64, 128, 96, 80])
    heads = rng.choice([8, 12, 16, 16, 24] if train else [8, 12, 16, 32, 40])
    length = rng.choice([128, 256, 384, 512, 1024, 2048])
    tokens = rng.choice([1024, 2048, 4096, 8192])
    batch = max(1, tokens // length)
    sizes = _language_sizes(name, heads, head_width, rng)
    dtypes = rng.choice(_LANGUAGE_DTYPES)
    torch.backends.cuda.matmul.allow_tf32 = rng.random() < 0.3
    attention = rng.choice(["sdpa", "sdpa", "eager"]) if length <= _LONGEST_EAGER_SEQUENCE else "sdpa"

    is_encoder = name in _ENCODERS
    model_class = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(name, **sizes)
        model = model_class.from_config(config, attn_implementation=attention).to(dtypes.weights).train(train)
        ids = torch.randint(_FIRST_TOKEN, _TOKEN_LIMIT, (batch, length))

    def loss() -> torch.Tensor:
        return model(ids, labels=ids).loss

    def prefill_and_decode() -> torch.Tensor:
        cache = model(ids[:, :-1], use_cache=True).past_key_values
        return model(ids[:, -1:], past_key_values=cache).logits

    return _step(model, loss if train or is_encoder else prefill_and_decode, dtypes.autocast, rng)


def _language_sizes(name: str, heads: int, head_width: int, rng: random.Random) -> dict[str, int]:
    hidden = heads * head_width
    sizes = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": 1,
        "vocab_size": rng.choice(_VOCABULARY_SIZES),
        "max_position_embeddings": _POSITIONS,
        "intermediate_size": rng.choice([3, 4]) * hidden,
    }
    if name in _WITH_GROUPED_QUERIES:
        sizes["num_key_value_heads"] = heads // rng.choice([1, 2, 4])
        sizes["head_dim"] = head_width
    return sizes


def _step(
    model: torch.nn.Module, run: Callable[[], torch.Tensor], autocast: torch.dtype | None, rng: random.Random
) -> Step:
    """In training, `run` returns the loss."""

    def forward() -> torch.Tensor:
        with torch.autocast("cuda", dtype=autocast, enabled=autocast is not None):
            return run()

    if not model.training:
        return torch.no_grad()(forward)

    optimizer_class = rng.choice(_OPTIMIZERS)
    optimizer = optimizer_class(model.parameters())

    def train() -> None:
        forward().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    return train
