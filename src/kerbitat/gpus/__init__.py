"""The catalogue of GPUs, their names, occupancy and prices, and the GPUs that users add."""

from kerbitat.gpus.architecture import architecture
from kerbitat.gpus.built_in import shipped
from kerbitat.gpus.launches import Occupancy, occupancy, waves
from kerbitat.gpus.lookup import catalogue, current, find
from kerbitat.gpus.prices import Price, price_table, read_prices
from kerbitat.gpus.recognition import identify
from kerbitat.gpus.spec import CALIBRATION_TERMS, Gpu

__all__ = [
    "CALIBRATION_TERMS", "Gpu", "Occupancy", "Price", "architecture", "catalogue", "current", "find", "identify",
    "occupancy", "price_table", "read_prices", "shipped", "waves",
]  # fmt: skip
