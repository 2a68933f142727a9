"""From spec sheets to what GPUs sustain.

    sustained rate = peak × min(1, (watts for each unit of that peak)^a / power factor) / rate factor

Power grows faster than the clock, so the share of its peak that a unit keeps goes as a root: a is fitted, between 0
and 1. Each factor is the product of one for all GPUs, one for each group that the GPU is in, and its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kerbitat.cost.model.groups import GROUPS, KERNEL_GROUPS, groups_of, kernel_groups_of
from kerbitat.cost.model.network import NETWORKS
from kerbitat.cost.model.roofline import Supply
from kerbitat.cost.model.smooth import Array, Parameters, sigmoid, soft_min
from kerbitat.gpus import CALIBRATION_TERMS, Gpu, architecture
from kerbitat.ops import LIBRARY_FAMILIES
from kerbitat.precision import PRECISIONS

FACTORS = (*CALIBRATION_TERMS, "vector_power", "tensor_power", "sm_power")
PRECISION_INDEX = {precision: index for index, precision in enumerate(PRECISIONS.values())}

# The parameters "power.*" have a value for each of these units.
_VECTOR_UNITS, _TENSOR_CORES, _WHOLE_SMS = range(3)
# These have an entry for each precision.
_UNIT = [_TENSOR_CORES if one.on_tensor_cores else _VECTOR_UNITS for one in PRECISION_INDEX]
_RATE_FACTOR = [FACTORS.index(one.calibration_term) for one in PRECISION_INDEX]
_POWER_FACTOR = [FACTORS.index("tensor_power" if one.on_tensor_cores else "vector_power") for one in PRECISION_INDEX]
_ENERGY_PER_FLOP = np.array([one.energy_per_flop for one in PRECISION_INDEX])

_POWER_LIMIT_SHARPNESS = 6.0  # chosen
_REFERENCE_PROCESS_NM = 5

# Where a GPU stands among others: two kinds by their number, and then five rates as logarithms.
TRAITS = ("architecture", "board", "sm", "vector", "half", "power", "dram")
KIND_TRAITS = slice(0, 2)
RATE_TRAITS = slice(2, None)
_REACH = 0.4  # chosen: how far along a rate one GPU's measurements still speak for another
# [TRAITS, FACTORS] A factor varies only with the rate that it corrects, so that a better GPU is never slower.
_VARIES_WITH = np.array([[trait == factor.rpartition("_")[2] for factor in FACTORS] for trait in TRAITS])


class Sheets(NamedTuple):
    """The specifications of G GPUs. Rates are for a microsecond."""

    log_peak_flops: Array  # [G, precisions]
    log_watts_per_tflops: Array  # [G, precisions]
    log_sm_flops: Array  # [G, precisions] of one SM, at the architecture's full rate
    sms: Array
    log_clock: Array
    log_watts_per_sm_ghz: Array
    log_process: Array  # beside the reference
    log_bandwidth: Array
    log_l2_bytes: Array
    groups: Array  # [G, GROUPS], 1 where the GPU belongs


def sheets_of(gpus: Sequence[Gpu]) -> Sheets:
    def column(field: str) -> Array:
        return np.array([getattr(gpu, field) for gpu in gpus], dtype=float)

    watts = column("tdp_w")
    sms = column("sms")
    mhz = column("boost_mhz")
    # A rule never asks for a precision that the GPU lacks, but the table needs a number there.
    tflops = np.array([[gpu.peak_tflops(one) or gpu.fp32_tflops for one in PRECISION_INDEX] for gpu in gpus])
    architectures = [architecture(gpu.compute_capability) for gpu in gpus]
    flops_by_unit = np.array([(one.fp32_flops_per_cycle, one.half_flops_per_cycle) for one in architectures])
    sm_flops_per_cycle = flops_by_unit[:, _UNIT] / _ENERGY_PER_FLOP

    return Sheets(
        log_peak_flops=np.log(tflops * 1e6),
        log_watts_per_tflops=np.log(watts[:, None] / (tflops * _ENERGY_PER_FLOP)),
        log_sm_flops=np.log(sm_flops_per_cycle * mhz[:, None]),
        sms=sms,
        log_clock=np.log(mhz),
        log_watts_per_sm_ghz=np.log(watts / (sms * mhz / 1e3)),
        log_process=np.log([one.process_nm / _REFERENCE_PROCESS_NM for one in architectures]),
        log_bandwidth=np.log(column("bandwidth_gb_s") * 1e3),
        log_l2_bytes=np.log(column("l2_mb") * 2**20),
        groups=np.array([[group in own for group in GROUPS] for own in map(groups_of, gpus)], dtype=float),
    )


def traits_of(gpus: Sequence[Gpu]) -> Array:
    """[G, TRAITS]"""
    kinds = [(KERNEL_GROUPS.index(kernel_groups_of(gpu)[-1]), GROUPS.index(groups_of(gpu)[-1])) for gpu in gpus]
    rates = [
        (gpu.sms * gpu.boost_mhz, gpu.fp32_tflops, gpu.fp16_tflops or gpu.fp32_tflops, gpu.tdp_w, gpu.bandwidth_gb_s)
        for gpu in gpus
    ]
    return np.column_stack([kinds, np.log(rates)])


def likeness(these: Array, those: Array) -> Array:
    """[these, those, FACTORS] From their traits: how far one GPU's own factors hold for another, from 1 down to 0."""
    differences = these[:, None] - those
    is_same_kind = (differences[..., KIND_TRAITS] == 0).all(-1, keepdims=True)
    return is_same_kind * np.exp(-0.5 * (differences / _REACH) ** 2 @ _VARIES_WITH)


def _log_sustained(log_peak: Array, log_watts: Array, log_power_factor: Array, exponent: Array, xp: Any) -> Array:
    log_allowed_share = sigmoid(exponent, xp) * log_watts - log_power_factor
    return log_peak + soft_min(0.0 * log_watts, log_allowed_share, _POWER_LIMIT_SHARPNESS, xp)


def supply_of(
    parameters: Parameters, sheets: Sheets, own_factors: Array, gpu: Array, precision: Array, network: Array, xp: Any
) -> Supply:
    """`own_factors` is [G, FACTORS], in logarithms. The three indices after it broadcast together."""
    log_factors = parameters["factors.all"] + sheets.groups @ parameters["factors.groups"] + own_factors

    def log_factor(name: str) -> Array:
        return log_factors[:, FACTORS.index(name)]

    exponents = parameters["power.exponent"]
    log_process_cost = parameters["power.process"] * sheets.log_process[:, None]  # An older process gets less per watt.
    log_flops = _log_sustained(
        sheets.log_peak_flops,
        sheets.log_watts_per_tflops - log_process_cost[:, _UNIT],
        log_factors[:, _POWER_FACTOR],
        exponents[_UNIT],
        xp,
    )
    log_cycles = _log_sustained(
        xp.log(sheets.sms) + sheets.log_clock,
        sheets.log_watts_per_sm_ghz - log_process_cost[:, _WHOLE_SMS],
        log_factor("sm_power"),
        exponents[_WHOLE_SMS],
        xp,
    )

    is_library = network < len(LIBRARY_FAMILIES)
    by_network = log_factors[:, [FACTORS.index(name) if name in LIBRARY_FAMILIES else 0 for name in NETWORKS]]
    return Supply(
        log_flops=(log_flops - log_factors[:, _RATE_FACTOR])[gpu, precision],
        log_sm_flops=sheets.log_sm_flops[gpu, precision],
        sms=sheets.sms[gpu],
        log_cycles=(log_cycles - log_factor("sm"))[gpu],
        log_clock=sheets.log_clock[gpu],
        log_bandwidth=(sheets.log_bandwidth - log_factor("dram"))[gpu],
        log_l2_bytes=(sheets.log_l2_bytes + parameters["l2.usable"])[gpu],
        log_latency_factor=log_factor("latency")[gpu],
        log_family_factor=by_network[gpu, network] * is_library,
    )
