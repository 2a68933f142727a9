"""The overlaps that take effect. One that a layout asks for and cannot have is not priced, and gets no setting."""

from kerbitat.cluster.step.layout_arrays import LayoutArrays
from kerbitat.cluster.step.rows import Mask


def overlaps_tp(layouts: LayoutArrays) -> Mask:
    return (layouts.tp_overlap > 0) & (layouts.tp > 1) & layouts.tp_can_overlap


def overlaps_ep(layouts: LayoutArrays) -> Mask:
    return (layouts.ep_overlap > 0) & layouts.ep_can_overlap
