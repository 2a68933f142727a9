"""From spec sheets to what GPUs sustain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kerbitat.cost.architectures import GROUPS, KERNEL_GROUPS, groups_of, kernel_groups_of
from kerbitat.cost.physics import Array, Parameters, Supply, sustained
from kerbitat.gpus import architecture
from kerbitat.gpus.spec import CALIBRATION_TERMS, Gpu

FACTORS = (*CALIBRATION_TERMS, "vector_power", "tensor_power", "sm_power")
_DRAM, _SM, _LATENCY, _VECTOR_POWER, _TENSOR_POWER, _SM_POWER = map(
    FACTORS.index, ("dram", "sm", "latency", "vector_power", "tensor_power", "sm_power")
)
# Each of these has an entry for each of parts.PRECISIONS.
_RATE_FACTOR = [FACTORS.index(name) for name in ("vector", "tf32", "half", "half", "fp8", "vector")]
_POWER_FACTOR = [_VECTOR_POWER, *[_TENSOR_POWER] * 4, _VECTOR_POWER]
_UNIT = [0, 1, 1, 1, 1, 0]  # of the power law's constants: vector units, tensor cores, and a third for whole SMs
_ENERGY = np.array([1, 2, 1, 1, 0.5, 1])  # of a FLOP, beside one of the unit's usual precision
TRAITS = ("architecture", "board", "sm", "vector", "half", "power", "dram")
_REACH = 0.4  # how far along a trait, as a logarithm, one GPU's measurements still speak for another
LIBRARY_NETWORKS = ("gemm", "convolution", "attention", "rnn")
NETWORKS = (*LIBRARY_NETWORKS, "layout", "pointwise", "rows", "kernel")


class Sheets(NamedTuple):
    """Specifications of G GPUs, as logarithms of rates a microsecond."""

    peak: Array  # [G, precisions]
    watts_each: Array  # [G, precisions]
    sm_peak: Array  # [G, precisions]
    sms: Array  # plain
    clock: Array
    watts_each_sm: Array
    process: Array  # beside 5 nm
    bandwidth: Array
    l2: Array
    groups: Array  # [G, groups], 1 where the GPU belongs


def peak_tflops(gpu: Gpu) -> list[float]:
    """For each precision. A rule never asks for one that the GPU lacks, but the table needs a number there."""
    tensor = (gpu.tf32_tflops, gpu.fp16_tflops, gpu.bf16_tflops, gpu.fp8_tflops)
    return [
        gpu.fp32_tflops,
        *(peak or gpu.fp32_tflops for peak in tensor),
        max(gpu.fp64_tflops, gpu.fp64_tensor_tflops),
    ]


def sheets_of(gpus: Sequence[Gpu]) -> Sheets:
    def column(name: str) -> Array:
        return np.array([getattr(gpu, name) for gpu in gpus], dtype=float)

    tflops, watts, sms, mhz = (
        np.array([peak_tflops(g) for g in gpus]),
        column("tdp_w"),
        column("sms"),
        column("boost_mhz"),
    )
    rates = np.array(
        [(a.fp32_flops_per_cycle, a.half_flops_per_cycle) for a in (architecture(g.compute_capability) for g in gpus)]
    )
    per_cycle = rates[:, _UNIT] / _ENERGY
    return Sheets(
        peak=np.log(tflops * 1e6),
        watts_each=np.log(watts[:, None] / (tflops * _ENERGY)),
        sm_peak=np.log(per_cycle * mhz[:, None]),
        sms=sms,
        clock=np.log(mhz),
        watts_each_sm=np.log(watts / (sms * mhz / 1e3)),
        process=np.log([architecture(gpu.compute_capability).process_nm / 5 for gpu in gpus]),
        bandwidth=np.log(column("bandwidth_gb_s") * 1e3),
        l2=np.log(column("l2_mb") * 2**20),
        groups=np.array([[group in own for group in GROUPS] for own in map(groups_of, gpus)], dtype=float),
    )


def traits_of(gpus: Sequence[Gpu]) -> Array:
    """[G, TRAITS] Where each GPU stands among others: two kinds by number, then five rates as logarithms."""
    kinds = [(KERNEL_GROUPS.index(kernel_groups_of(gpu)[-1]), GROUPS.index(groups_of(gpu)[-1])) for gpu in gpus]
    rates = [
        (g.sms * g.boost_mhz, g.fp32_tflops, g.fp16_tflops or g.fp32_tflops, g.tdp_w, g.bandwidth_gb_s) for g in gpus
    ]
    return np.column_stack([kinds, np.log(rates)])


def likeness(these: Array, those: Array) -> Array:
    """[these, those, FACTORS] How far what was measured on one GPU holds for another of its kind, from 1 down to 0.

    A factor varies only with the rate that it corrects, and more slowly, so that a better GPU is never slower.
    """
    apart = these[:, None] - those
    along = np.array([[trait == factor.split("_")[-1] for factor in FACTORS] for trait in TRAITS])
    return (apart[..., :2] == 0).all(-1, keepdims=True) * np.exp(-0.5 * (apart / _REACH) ** 2 @ along)


def supply_of(
    parameters: Parameters, sheets: Sheets, own: Array, gpu: Array, precision: Array, network: Array, xp: Any
) -> Supply:
    """`own` [G, FACTORS] is what measuring each GPU has shown. The three indices broadcast together."""
    factors = parameters["factors.all"] + sheets.groups @ parameters["factors.groups"] + own
    exponents, hunger = parameters["power.exponent"], parameters["power.process"] * sheets.process[:, None]
    watts_each, watts_each_sm = sheets.watts_each - hunger[:, _UNIT], sheets.watts_each_sm - hunger[:, 2]
    flops = sustained(sheets.peak, watts_each, -factors[:, _POWER_FACTOR], exponents[_UNIT], xp)
    cycles = sustained(xp.log(sheets.sms) + sheets.clock, watts_each_sm, -factors[:, _SM_POWER], exponents[2], xp)
    family = factors[:, [FACTORS.index(name if name in LIBRARY_NETWORKS else "sm") for name in NETWORKS]]
    return Supply(
        flops=(flops - factors[:, _RATE_FACTOR])[gpu, precision],
        sm_flops=sheets.sm_peak[gpu, precision],
        sms=sheets.sms[gpu],
        cycles=(cycles - factors[:, _SM])[gpu],
        clock=sheets.clock[gpu],
        bandwidth=(sheets.bandwidth - factors[:, _DRAM])[gpu],
        l2=(sheets.l2 + parameters["l2.usable"])[gpu],
        latency=factors[gpu, _LATENCY],
        family=family[gpu, network] * (network < len(LIBRARY_NETWORKS)),
    )
