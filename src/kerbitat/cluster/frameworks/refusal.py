"""What a framework's rule says about many layouts."""

from typing import NamedTuple

from kerbitat.cluster.step.rows import Mask


class Refusal(NamedTuple):
    key: str  # the one key of the layout that the user should change
    applies: Mask  # [N]
    reason: str  # names the framework, and says what to do instead
