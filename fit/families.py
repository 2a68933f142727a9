"""Model families, which every cross-validation in `fit` leaves out whole.

Names serve only for that: no prediction sees one.
"""

import re
import zlib

# Chosen: models that share their building blocks count as one family. The first match wins.
_PATTERN_OF_FAMILY = {
    "resnet": r"resne[tx]|res2ne|(?<!den)senet|^(ssl|swsl|ig|tv|gluon)_|rcnn",
    "vit": r"^(vit|deit|beit|flexivit|naflexvit|eva|aimv2|test_vit)",
    "mobilenet": r"mobilenet|mnasnet|efficientnet|fbnet|lcnet|tinynet|hardcorenas|spnasnet|mixnet|rexnet",
    "nfnet": r"nfnet|^nf_",
    "regnet": r"regnet",
    "inception": r"inception_(v|res)",
    "mlp": r"mixer_|gmlp|resmlp",
    "metaformer": r"poolformer|caformer|convformer",
    "repvgg": r"repvgg|mobileone",
    "vovnet": r"vovnet",
    "xception": r"xception",
    "bert": r"bert|electra",
    "gpt": r"(^|_)gpt|^phi|^flex_documents",
    "llama": r"llama|qwen|gemma|mi[sx]tral|^lora_short_batch",
    "olmo": r"olmo",
    "stable diffusion": r"^sd\d|(^|_)unet|^vae_",
    "graph network": r"^(graph_convolution|sage_graph|gat_)",
}

# These belong to no model, and each is a family of its own.
_SWEEP_BUNDLE = re.compile(
    r"(matmul|large_linear|(odd_|image_)?convolution|attention|recurrent|rows|spatial|pointwise|indexing|experts"
    r"|scores)-\d+"
)  # with its seed
_DEEPBENCH_PROBLEM = re.compile(r"\d+ FLOPs")

_KERNELBENCH_PROBLEM = re.compile(r"v\d+_(?P<problem>level\d+_\d+)")  # Each version has it in another size.
_DATASET_PREFIX = re.compile(r"^(timm|fp32)_")
_RECIPE_PREFIX = re.compile(r"^((generate|q?lora|liger|int[48]|nf4|float8)_)+")
_PORT_PREFIX = re.compile(r"^(tf|legacy|jx)_")  # timm's mark for where a model's weights came from


def family_of(name: str) -> str:
    """The family of a model, a workload, a recording or a single operator."""
    if _SWEEP_BUNDLE.fullmatch(name) or _DEEPBENCH_PROBLEM.fullmatch(name):
        return name

    name = _DATASET_PREFIX.sub("", name.lower())
    if found := _KERNELBENCH_PROBLEM.match(name):
        return found["problem"]
    for family, pattern in _PATTERN_OF_FAMILY.items():
        if re.search(pattern, name):
            return family
    return _leading_letters(_PORT_PREFIX.sub("", _RECIPE_PREFIX.sub("", name)))


def _leading_letters(name: str) -> str:
    return re.split(r"[^a-z]", name, maxsplit=1)[0]


def fold_of(family: str, fold_count: int) -> int:
    """By a hash of the name, so that a family is in the same fold in every dataset."""
    return zlib.crc32(family.encode()) % fold_count
