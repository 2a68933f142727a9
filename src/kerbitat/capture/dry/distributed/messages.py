"""Whole numbers that one rank hands to others: shapes, seeds and pickled objects."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from kerbitat.capture.dry.ranks import AwaitedRank, Message, Ranks, Route
from kerbitat.capture.dry.values import Values
from kerbitat.capture.patches import Patches

_EXACT_MESSAGES = 16  # chosen: on each route. Later ones that have not been sent yet are taken to repeat.
_MOST_BYTES = 2**20


class Messages:
    """Its `pass_on` runs with the dry run's modes off."""

    def __init__(self, values: Values, ranks: Ranks) -> None:
        self._values, self._ranks = values, ranks
        self._received: Counter[Route] = Counter()
        self._awaits_objects = False

    def install(self, patches: Patches) -> None:
        for module in (dist, c10d):
            patches.wrap(module, "broadcast_object_list", self._broadcast_objects)

    def _broadcast_objects(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A rank that has objects already is taken to have the same as their sender, unless that has run."""
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        group, objects = given.get("group"), given["object_list"]
        members = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        sender = members[given["group_src"]] if given.get("group_src") is not None else given.get("src") or 0
        route = Route(sender, members)
        has_objects = all(one is not None for one in objects)
        if sender != self._ranks.rank and has_objects and route not in self._ranks.mail.messages:
            original(objects, self._ranks.rank, group, given.get("device"))
            return
        self._awaits_objects = True
        try:
            original(*args, **kwargs)
        finally:
            self._awaits_objects = False

    def pass_on(self, route: Route, tensor: Tensor) -> bool:
        """Sends or fills the tensor. Returns whether it now holds the sender's values."""
        if tensor.is_floating_point() or tensor.is_complex() or not 0 < tensor.nbytes <= _MOST_BYTES:
            return False
        if route.sender == self._ranks.rank:
            self._ranks.mail.send(route, self._bytes_of(tensor))
            return True
        message = self._next(route, tensor.nbytes)
        if message is None or len(message) != tensor.nbytes or not self._values.can_hold(tensor):
            return False
        numbers = torch.frombuffer(bytearray(message), dtype=tensor.dtype)
        self._values.assign(tensor, numbers.view(tensor.shape), guessed=False)
        return True

    def _bytes_of(self, tensor: Tensor) -> Message:
        if not self._values.is_known(tensor):
            return None
        numbers = self._values.real(tensor).flatten().clone()
        return bytes(numbers.view(torch.uint8).tolist())

    def _next(self, route: Route, nbytes: int) -> Message:
        mail = self._ranks.mail
        sent = mail.messages.get(route, [])
        position = self._received[route]
        self._received[route] += 1
        if position < len(sent):
            return sent[position]
        is_needed = len(route.receivers) == 1 or self._awaits_objects
        if not is_needed:
            return None
        if route.sender not in mail.ended and position < _EXACT_MESSAGES:
            raise AwaitedRank(route.sender)
        return next((message for message in reversed(sent) if message and len(message) == nbytes), None)
