"""The ways into the cost model. A GPU that was calibrated for an earlier model is first fitted again."""

from collections.abc import Sequence

from kerbitat.cost.calibration import up_to_date
from kerbitat.cost.costs import Costs, Ints
from kerbitat.cost.from_kernels import WhatIf, cost_from_kernels
from kerbitat.cost.from_shapes import cost_from_shapes
from kerbitat.gpus import Gpu
from kerbitat.record import Call, Profile, Settings

_DEFAULT_SETTINGS = Settings()


def price_calls(calls: Sequence[Call], gpus: Sequence[Gpu], settings: Settings = _DEFAULT_SETTINGS) -> Costs:
    """One item for each call, from its shapes alone."""
    return cost_from_shapes(calls, list(map(up_to_date, gpus)), settings)


def price_kernels(
    profile: Profile, kernels: Sequence[int] | Ints, source: Gpu, gpus: Sequence[Gpu], what_if: WhatIf | None = None
) -> Costs:
    """One item for each of the profile's `kernels`. On the source GPU, that is its measured time."""
    return cost_from_kernels(profile, kernels, up_to_date(source), list(map(up_to_date, gpus)), what_if)
