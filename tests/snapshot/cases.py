"""Predictions and estimates whose answers are on record in expected.json. None needs torch."""

import tomllib
from functools import cache, partial
from pathlib import Path

import kerbitat

ROOT = Path(__file__).parents[2]
EXPECTED = Path(__file__).with_name("expected.json")
SOURCES = {
    path.name.partition(".")[0]: path
    for pattern in ("released/*.kerbitat", "snapshot/traces/*.json.gz")
    for path in sorted((ROOT / "tests").glob(pattern))
}
GPUS = ("H100", "A100", "RTX 4090", "T4", "B200", "V100 SXM2 16GB", "L4", "RTX 5090", "P100")
GPUS_FOR_EACH_SOURCE = 3
WHAT_IFS = {
    "live_resnet50": [{"batch": 64}, {"precision": "fp32"}, {"cuda_graphs": True}, {"gpus": 16}],
    "trace_resnet18": [
        {"batch": 512}, {"precision": "fp16"}, {"host_speed": 2}, {"gpus": 8}, {"gpus": 32, "parallel": "fsdp"},
    ],
    "bert_fp32_inference": [{"precision": "bf16"}, {"precision": "tf32"}, {"batch": 2}],
    "resnet50_cuda_graph": [{"batch": 64, "recorded_batch": 32}],
    "prefetch_trace": [{"gpus": 16, "network_gb_s_per_node": 1.25}],
    "no_concrete_inputs": [{"precision": "fp16"}],
    "dry_gpt2_fp32": [{"batch": 24}, {"precision": "bf16"}, {"precision": "tf32"}, {"gpus": 8}],
    "dry_gpt2_compiled": [{"batch": 24}, {"cuda_graphs": True}],
    "dry_llama_bf16": [{"batch": 1}, {"precision": "fp32"}, {"precision": "fp16"}, {"gpus": 64, "parallel": "fsdp"}],
    "dry_llama_decode": [{"batch": 60}, {"cuda_graphs": True}, {"host_speed": 0.5}],
    "dry_resnet18_fp16": [{"batch": 8}, {"precision": "bf16"}],
    "dry_lstm": [{"batch": 192}],
}  # fmt: skip
JOB_CHANGES = {
    "llama3-8b": [
        {}, {"training": {"precision": "fp8"}}, {"cluster": {"gpu": "A100"}}, {"cluster": {"gpu": "L40S"}},
        {"layout": {"dp": 64, "tp": 1, "pp": 1, "sequence_parallel": False, "zero": 3, "recompute": "full"}},
        {"layout": {"dp": 8, "cp": 2}}, {"layout": {"dp": 8, "pp": 4, "interleave": 2}},
    ],
    "gpt3-175b": [{"layout": {"dp": 8, "tp": 8, "pp": 8, "interleave": 3, "recompute": "attention"}}],
    "mixtral-8x7b": [{}, {"cluster": {"gpu": "B200", "nvlink_domain": 8}}],
    "vit-large": [{}, {"cluster": {"gpu": "V100 SXM2 32GB"}, "training": {"precision": "fp16"}}],
}  # fmt: skip
PREDICTED = (
    "step_ms", "low_ms", "high_ms", "gpu_busy_ms", "host_ms", "bound", "peak_memory_bytes", "fits", "flops",
    "moved_bytes",
)  # fmt: skip
ESTIMATED = ("step_ms", "low_ms", "high_ms", "mfu", "peak_memory_bytes", "fits")


@cache
def profile_of(source):
    return kerbitat.load(SOURCES[source])


def _figures(result, fields):
    figures = {field: getattr(result, field) for field in fields} | {"warnings": len(result.warnings)}
    return {field: float(f"{value:.6g}") if isinstance(value, float) else value for field, value in figures.items()}


def _predict(source, gpu, options):
    return _figures(kerbitat.predict(profile_of(source), gpu, **options), PREDICTED)


def _job(name, changes):
    job = tomllib.loads((ROOT / "examples" / "jobs" / f"{name}.toml").read_text())
    return job | {table: job.get(table, {}) | keys for table, keys in changes.items()}


def _estimate(name, changes):
    return _figures(kerbitat.estimate(_job(name, changes)), ESTIMATED)


def _search(name):
    best = kerbitat.search(_job(name, {}) | {"layout": {}}, top=1)[0]
    return _figures(best, ESTIMATED) | {"layout": str(best.layout)}


def _words(options):
    return " ".join(_words(value) if isinstance(value, dict) else f"{key}={value}" for key, value in options.items())


def cases():
    """A function for each case's figures, by its name."""
    found = {}
    for source in SOURCES:
        first = sum(source.encode())
        for turn in range(GPUS_FOR_EACH_SOURCE):
            gpu = GPUS[(first + turn * GPUS_FOR_EACH_SOURCE) % len(GPUS)]
            found[f"{source} on {gpu}"] = partial(_predict, source, gpu, {})
        for options in WHAT_IFS.get(source, ()):
            found[f"{source} on A100 {_words(options)}"] = partial(_predict, source, "A100", options)
    for name, variants in JOB_CHANGES.items():
        for changes in variants:
            found[f"estimate {name} {_words(changes)}".strip()] = partial(_estimate, name, changes)
        found[f"search {name}"] = partial(_search, name)
    return found
