"""What the code did, above the level of ops: passes through models, optimizer steps and batches drawn.

Each event has its place on the tape, which is the number of ops that came before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kerbitat.capture import batches
from kerbitat.capture.loading import Loader
from kerbitat.notices import Notice


class Input(NamedTuple):
    """The size of a pass's first input. Zero where it does not tell."""

    batch: int = 0
    tokens: int = 0
    length: int = 0


@dataclass(slots=True)
class Pass:
    """One call of an outermost module that has weights."""

    model: int
    tag: int  # one bit, which marks the storages that follow from this pass's results
    first_op: int
    end_op: int
    input: Input
    has_grad: bool
    is_training: bool  # the module's own mode
    trainable: int | None  # the id of its first weight that takes gradients
    micro_batch: int  # A backward pass ends one, and so does a send.
    continues: bool  # it was fed from the pass before, by the same model, as in generation
    is_traceable: bool = True  # its results were found, and so were tagged


class OptimizerStep(NamedTuple):
    optimizer: int
    end_op: int


class Draw(NamedTuple):
    loader: Loader
    position: int


@dataclass
class History:
    passes: list[Pass] = field(default_factory=list)
    optimizer_steps: list[OptimizerStep] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    backwards: int = 0
    sends: int = 0  # to another stage of a pipeline
    learned_from: int = 0  # the tags of the passes whose results have reached a loss
    optimized: set[int] = field(default_factory=set)  # the ids of the weights that optimizers hold
    has_optimizer: bool = False
    listener: Callable[[Pass | OptimizerStep], None] = lambda _: None

    def add(self, event: Pass | OptimizerStep) -> None:
        if isinstance(event, Pass):
            self.passes.append(event)
        else:
            self.optimizer_steps.append(event)
        self.listener(event)

    def between(self, first_op: int, end_op: int) -> list[Pass | OptimizerStep]:
        passes = [one for one in self.passes if first_op <= one.first_op and one.end_op <= end_op]
        return [*passes, *(step for step in self.optimizer_steps if first_op < step.end_op <= end_op)]

    def repeat(self, events: Sequence[Pass | OptimizerStep], shift: int) -> None:
        """Add the events again, so many ops later, as a CUDA graph's replay does."""
        for event in events:
            if isinstance(event, Pass):
                self.add(replace(event, first_op=event.first_op + shift, end_op=event.end_op + shift))
            else:
                self.add(OptimizerStep(event.optimizer, event.end_op + shift))

    def cut_at(self, end_op: int) -> None:
        """Forget what happened later, as the script unwound."""
        self.passes = [one for one in self.passes if one.end_op <= end_op]
        self.optimizer_steps = [step for step in self.optimizer_steps if step.end_op <= end_op]

    def teaches(self, one: Pass) -> bool:
        """Whether the pass is part of training."""
        return bool(self.learned_from & one.tag) or (one.has_grad and not one.is_traceable)


class Batch(NamedTuple):
    """The inputs of a step's first model, added up over its micro-batches."""

    samples: int
    tokens: int
    micro_batches: int

    def notices(self) -> list[Notice]:
        return batches.accumulated(self.samples, self.micro_batches)


def batch_of(passes: Sequence[Pass]) -> Batch:
    sized = [one for one in passes if one.input.batch]
    sized = [one for one in sized if one.has_grad and one.trainable is not None] or sized
    once_for_each = {one.micro_batch: one for one in reversed(sized) if one.model == sized[0].model}
    counted = list(once_for_each.values())
    return Batch(
        samples=sum(one.input.batch for one in counted),
        tokens=sum(one.input.tokens for one in counted),
        micro_batches=len(counted),
    )


def training_lengths(passes: Sequence[Pass]) -> set[int]:
    """Generation's lengths differ by design, and are left out."""
    return {one.input.length for one in passes if one.has_grad and one.input.length}
