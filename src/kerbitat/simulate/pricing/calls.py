"""The cost of nodes that are known by their ops' shapes."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from kerbitat.cost import price_calls
from kerbitat.cost.costs import FALLBACK, Costs
from kerbitat.gpus import Gpu
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.record import Settings
from kerbitat.simulate.graph import Node

_NO_RULE = NoticeKind(
    "no_cost_rule",
    Weight.MAJOR,
    "{op} ({where}) has no cost rule: it is priced as one pass over its inputs and outputs, which is too little if it "
    "does much arithmetic. kerbitat.register_cost can price it.",
)


def cost_of_calls(nodes: list[Node], gpus: list[Gpu], settings: Settings) -> Costs:
    costs = price_calls([node.call for node in nodes if node.call], gpus, settings)
    guessed = [nodes[position] for position in np.flatnonzero(costs.basis == FALLBACK).tolist()]
    about_guesses = _about_ops_without_rules(guessed)
    return replace(costs, notices=[[*own, *about_guesses] for own in costs.notices])


def _about_ops_without_rules(nodes: list[Node]) -> list[Notice]:
    lines_by_op = defaultdict(list)
    for node in nodes:
        if node.call:
            lines_by_op[node.call.name].append(node.line)
    notices = []
    for op, lines in lines_by_op.items():
        calls = f"{len(lines)} calls" if len(lines) > 1 else "1 call"
        where = f"{calls}, at {lines[0]}" if lines[0] else calls
        notices.append(_NO_RULE(op=op, where=where, calls=len(lines), line=lines[0]))
    return notices
