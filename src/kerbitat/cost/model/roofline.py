"""The time of a part on a GPU: a roofline with four terms.

    math    = max(FLOPs / sustained FLOP rate,  ceil(tiles / SMs) × FLOPs of a tile / FLOP rate of one SM)
    sm      = cycles × max(1 / sustained cycle rate of all SMs,  1 / (blocks × clock))
    dram    = (bytes × share that misses L2  +  reread bytes × share of the working set that spills) / bandwidth
    latency = launches × the latency of one × (reference clock / clock)^0.7
    time    = repeats × (((f × math)^p + (f × sm)^p + dram^p)^(1/p) + latency)

Each max is a smooth one, and p is fitted for each network. f is the GPU's factor for the op's family. What a part asks
for is its `Demand`, and what a GPU sustains its `Supply`. Every specification enters in a way that cannot make a
better GPU slower.

The last axis of each array runs over parts. A `Supply` may have one for GPUs before it, and the terms then have it too.
`xp` is numpy in a prediction and torch in a fit, so that both run this one code.

Times are in microseconds, and a name that starts with `log_` holds a natural logarithm. The constants are chosen, and
the parameters are fitted around them: changing one needs a refit.
"""

from collections.abc import Callable, Sequence
from math import log
from typing import Any, NamedTuple

from kerbitat.cost.model.network import Corrections
from kerbitat.cost.model.smooth import TINY, Array, sigmoid, soft_max, soft_min

# Where each quantity starts, when its correction is zero.
_START_FLOP_OVERHEAD = 1.15  # issued FLOPs over counted ones
_START_LAUNCH_LATENCY_US = 1.5
_START_LOG_REREAD_SHARE = -2.0  # A seventh of the bytes may be read again.
_LOG_LARGEST_WORKING_SET = 17.0  # 24 MB: a kernel goes through a larger tensor piece by piece

_MOST_WAVE_OVERHEAD = 1.1  # on a tile's FLOPs. The correction picks a factor between 0 and this.
_LOG_NOTHING = -30.0  # stands for the logarithm of zero
_REFERENCE_MHZ = 1800.0
_LATENCY_CLOCK_EXPONENT = 0.7  # Some of a launch's latency is DRAM's, which does not follow the SMs' clock.
_WAVES_SHARPNESS = 12.0  # The greater a sharpness, the nearer a smooth max or min is to a plain one.
_IDLE_SMS_SHARPNESS = 2.0
_MISS_STEEPNESS = 2.5  # how quickly L2 stops helping as the bytes outgrow it
_SPILL_STEEPNESS = 1.5


class Counts(NamedTuple):
    """A part's first guesses: its numeric fields, as arrays over parts."""

    nbytes: Array
    cycles: Array
    blocks: Array
    flops: Array
    tiles: Array
    tile_flops: Array
    launches: Array
    repeats: Array
    bytes_measured: Array  # 1 or 0
    fixed_cycles: Array


class Limits(NamedTuple):
    """The columns of the parameter "limits", for each part's network."""

    least_flop_share: Array  # of the counted FLOPs: Winograd's convolution does fewer than the direct count
    least_byte_share: Array
    log_extra_sharpness: Array  # p = 1 + e^this


class Demand(NamedTuple):
    """What a part asks of any GPU of one architecture."""

    log_flops: Array
    log_tile_flops: Array
    tiles: Array
    log_cycles: Array
    log_blocks: Array
    log_bytes: Array
    cold_share: Array  # of those bytes, which L2 never holds: weights and saved activations, say
    log_reread_bytes: Array  # which come from DRAM again unless the working set fits in L2
    log_working_set_bytes: Array
    log_latency_us: Array
    launches: Array  # in all of its repeats. The other fields are those of one.
    repeats: Array
    sharpness: Array  # p


class Supply(NamedTuple):
    """What a GPU sustains in a microsecond, for the precision and the family of each part."""

    log_flops: Array
    log_sm_flops: Array  # of one SM
    sms: Array
    log_cycles: Array  # of all SMs
    log_clock: Array
    log_bandwidth: Array
    log_l2_bytes: Array
    log_latency_factor: Array
    log_family_factor: Array  # on the math and sm terms


class Terms(NamedTuple):
    math: Array
    sm: Array
    dram: Array
    latency: Array


def demand_of(counts: Counts, learned: Corrections, limits: Limits, xp: Any) -> Demand:
    # Issued over counted FLOPs = least + (start - least) × e^correction, so it never falls below the least.
    spare_flop_share = _START_FLOP_OVERHEAD - limits.least_flop_share
    log_flop_overhead = xp.log(limits.least_flop_share + spare_flop_share * xp.exp(learned.math))
    log_wave_overhead = xp.log(_MOST_WAVE_OVERHEAD * sigmoid(learned.waves, xp))

    # The same for bytes, except where a counter has measured them: those are all there is, and all come from DRAM.
    is_measured = counts.bytes_measured
    byte_overhead = limits.least_byte_share + (1 - limits.least_byte_share) * xp.exp(learned.dram)
    log_bytes = xp.log(counts.nbytes + TINY) + (1 - is_measured) * xp.log(byte_overhead)
    log_usual_working_set = soft_min(log_bytes, _LOG_LARGEST_WORKING_SET + 0.0 * log_bytes, 1.0, xp)

    return Demand(
        log_flops=xp.log(counts.flops + TINY) + log_flop_overhead,
        log_tile_flops=xp.log(counts.tile_flops + TINY) + log_flop_overhead + log_wave_overhead,
        tiles=counts.tiles,
        log_cycles=xp.log(counts.cycles * xp.exp(learned.sm) + counts.fixed_cycles + TINY),
        log_blocks=xp.log(counts.blocks + 1.0) + learned.blocks,
        log_bytes=log_bytes,
        cold_share=is_measured + (1 - is_measured) * sigmoid(learned.cold, xp),
        log_reread_bytes=log_bytes + learned.reread + _START_LOG_REREAD_SHARE + _LOG_NOTHING * is_measured,
        log_working_set_bytes=log_usual_working_set + learned.working_set,
        log_latency_us=xp.log(_START_LAUNCH_LATENCY_US * counts.launches) + learned.latency,
        launches=counts.launches * counts.repeats * xp.exp(learned.launches),
        repeats=counts.repeats,
        sharpness=1 + xp.exp(limits.log_extra_sharpness),
    )


def log_terms_of(demand: Demand, supply: Supply, xp: Any) -> Terms:
    # The last wave of tiles takes as long as a full one.
    log_waves = xp.log(xp.ceil(demand.tiles / supply.sms) + TINY)
    log_waves_us = log_waves + demand.log_tile_flops - supply.log_sm_flops
    log_math_us = soft_max(demand.log_flops - supply.log_flops, log_waves_us, _WAVES_SHARPNESS, xp)

    # Too few blocks leave SMs idle, and then only the clock counts.
    log_cycle_rate = soft_min(supply.log_cycles, demand.log_blocks + supply.log_clock, _IDLE_SMS_SHARPNESS, xp)
    log_sm_us = demand.log_cycles - log_cycle_rate

    outgrown_share = sigmoid(_MISS_STEEPNESS * (demand.log_bytes - supply.log_l2_bytes), xp)
    missed_share = demand.cold_share + (1 - demand.cold_share) * outgrown_share
    spilled_share = sigmoid(_SPILL_STEEPNESS * (demand.log_working_set_bytes - supply.log_l2_bytes), xp)
    log_dram_bytes = xp.logaddexp(
        demand.log_bytes + xp.log(missed_share + TINY), demand.log_reread_bytes + xp.log(spilled_share + TINY)
    )

    log_slow_clock = _LATENCY_CLOCK_EXPONENT * (log(_REFERENCE_MHZ) - supply.log_clock)
    return Terms(
        math=log_math_us + supply.log_family_factor,
        sm=log_sm_us + supply.log_family_factor,
        dram=log_dram_bytes - supply.log_bandwidth,
        latency=demand.log_latency_us + supply.log_latency_factor + log_slow_clock,
    )


def times_us(log_terms: Terms, demand: Demand, xp: Any) -> Terms:
    """The time that each term accounts for. Their sum is the part's time."""
    sharpness = demand.sharpness
    log_on_sms_us = soft_max(log_terms.math, log_terms.sm, sharpness, xp)
    log_busy_us = soft_max(log_on_sms_us, log_terms.dram, sharpness, xp)

    def share_of_busy_us(log_term: Array) -> Array:
        return xp.exp(log_busy_us + sharpness * (log_term - log_busy_us))

    return Terms(
        math=demand.repeats * share_of_busy_us(log_terms.math),
        sm=demand.repeats * share_of_busy_us(log_terms.sm),
        dram=demand.repeats * share_of_busy_us(log_terms.dram),
        latency=demand.repeats * xp.exp(log_terms.latency),
    )


class OpRooflines(NamedTuple):
    """The parts of several ops, on one GPU or more."""

    log_terms: Terms
    demand: Demand
    op_of_part: Array
    sum_by_op: Callable[[Array], Array]

    def times_us(self, xp: Any, log_factors: Sequence[Array] | None = None) -> Terms:
        """Of each op. `log_factors` scale each op's four terms first."""
        log_terms = self.log_terms
        if log_factors is not None:
            pairs = zip(log_terms, log_factors, strict=True)
            log_terms = Terms(*(term + factor[..., self.op_of_part] for term, factor in pairs))
        return Terms(*map(self.sum_by_op, times_us(log_terms, self.demand, xp)))
