"""Refusing a specification that no GPU could have, which is mostly a figure in the wrong unit."""

from kerbitat.errors import InputError
from kerbitat.gpus import names
from kerbitat.gpus.spec import CALIBRATION_TERMS, Gpu

# For each field: what it means, and its least and greatest value.
FIELDS: dict[str, tuple[str, float, float]] = {
    "sms": ("streaming multiprocessors", 1, 4096),
    "boost_mhz": ("the boost clock in MHz", 100, 10_000),
    "memory_gb": ("memory in GB", 1, 8192),
    "memory_bytes": ("the total memory that CUDA reports", 2**28, 2**44),
    "bandwidth_gb_s": ("memory bandwidth in GB/s", 25, 500_000),
    "l2_mb": ("L2 cache in MB", 0.1, 4096),
    "tdp_w": ("the power limit in W", 5, 20_000),
    "fp32_tflops": ("fp32 TFLOP/s without tensor cores", 0.1, 5000),
    "fp64_tflops": ("fp64 TFLOP/s without tensor cores", 0.001, 5000),
    "fp64_tensor_tflops": ("fp64 TFLOP/s of the tensor cores", 0, 10_000),
    "tf32_tflops": ("dense TF32 TFLOP/s of the tensor cores", 0, 100_000),
    "fp16_tflops": ("dense fp16 TFLOP/s of the tensor cores, with fp32 accumulation", 0, 100_000),
    "bf16_tflops": ("dense bf16 TFLOP/s of the tensor cores", 0, 100_000),
    "fp8_tflops": ("dense FP8 TFLOP/s of the tensor cores", 0, 200_000),
    "nvlink_gb_s": ("NVLink GB/s in each direction", 0, 100_000),
    "pcie_gen": ("the PCIe generation", 1, 10),
    "gpus_per_node": ("the GPUs in the machine that it is usually sold in", 1, 1024),
    "nvlink_domain": ("the GPUs on one NVLink fabric, where that spans several machines", 0, 4096),
}
_LONGEST_NAME = 100
_MOST_ALIASES = 50


def check_field(field: str, value: float, path: object) -> None:
    meaning, least, greatest = FIELDS[field]
    if not least <= value <= greatest:
        raise InputError(f"{path}: {field} = {value}, but it is {meaning}, from {least:,} to {greatest:,}. Correct it.")


def check(gpu: Gpu, path: object) -> None:
    for name in (gpu.name, *gpu.aliases):
        if not names.key(name) or len(name) > _LONGEST_NAME or not name.isprintable():
            raise InputError(f"{path}: {name[:40]!r} is no name. Give a model, in up to {_LONGEST_NAME} characters.")
    if len(gpu.aliases) > _MOST_ALIASES:
        raise InputError(f"{path} gives {len(gpu.aliases)} aliases. Keep up to {_MOST_ALIASES}.")
    major, minor = gpu.compute_capability
    if not (5 <= major < 50 and 0 <= minor < 10):
        raise InputError(f"{path}: compute_capability is {major}.{minor}. Give one from 5.0 on, such as 9.0.")
    if gpu.link != "pcie" and not gpu.nvlink_gb_s:
        raise InputError(f'{path}: link = "{gpu.link}" needs NVLink. Give nvlink_gb_s, or link = "pcie".')
    for field in FIELDS:
        check_field(field, getattr(gpu, field), path)
    for term, factor in gpu.calibration:
        if term in CALIBRATION_TERMS and not 0.01 <= factor <= 100:
            raise InputError(f"{path}: the factor of {term} is {factor}. Run `kerbitat calibrate` again.")
