"""Which ranks of a job are dry-run, in what order, and how their profiles become one.

Rank 0 stands for all the ranks with which it only shares collectives. Those that it sends to or receives from are other
stages of a pipeline, and are run too. A rank that needs a value from one that has not run yet is started again later.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from kerbitat.capture.dry.ranks import AwaitedRank, Mail, Ranks
from kerbitat.errors import CaptureError
from kerbitat.ops.builtin.collectives import RECEIVE, messages_of
from kerbitat.record import Call, Profile

_MOST_RUNS = 512  # chosen: 16 ranks with 8 stages each, which tell one another their shapes both ways, take 256


class RankRun(NamedTuple):
    outcome: Profile | int  # or else the rank that it waits for
    mail: Mail


def run_of(record: Callable[[Ranks], Profile], ranks: Ranks) -> RankRun:
    try:
        return RankRun(record(ranks), ranks.mail)
    except AwaitedRank as awaited:
        return RankRun(awaited.rank, ranks.mail)


def record_job(run_rank: Callable[[Ranks], RankRun], job: Ranks) -> Profile:
    mail = Mail()
    profiles: dict[int, Profile] = {}
    pending = [0]  # the next one last
    stops = set()
    for _ in range(_MOST_RUNS):
        rank = pending.pop()
        outcome, mail = run_rank(replace(job, rank=rank, mail=mail.without(rank)))
        if isinstance(outcome, Profile):
            if _is_like_the_first(outcome, profiles):
                return profiles[0]
            profiles[rank] = outcome
            mail.ended.add(rank)
            pending[:0] = sorted(_peers(outcome) - {*profiles, *pending}, reverse=True)
        else:
            stop = rank, outcome, sum(map(len, mail.messages.values()))
            sender = outcome if stop in stops else _likely_sender(mail, rank, outcome)
            if (stop, sender) in stops:
                raise CaptureError(f"Rank {rank} waits for a message from rank {outcome}, which waits in its turn.")
            stops |= {stop, (stop, sender)}
            pending = [*(other for other in pending if other != sender), rank, sender]
        if not pending:
            return _joined(profiles)
    raise CaptureError(
        f"The ranks were started {_MOST_RUNS} times, and still wait for one another. Dry-run the code on fewer GPUs."
    )


def _likely_sender(mail: Mail, rank: int, awaited: int) -> int:
    """Whoever has just been sent a message can most likely go on, and so the awaited one comes nearer."""
    last = next(reversed(mail.messages), None)
    if last and last.sender == rank and len(last.receivers) == 1 and last.receivers[0] not in mail.ended:
        return last.receivers[0]
    return awaited


def _peers(profile: Profile) -> set[int]:
    return {message.peer for message in messages_of(profile)}


def _work(profile: Profile) -> list[Call]:
    return [profile.calls[op.call] for op in profile.ops]


def _is_like_the_first(profile: Profile, others: dict[int, Profile]) -> bool:
    """In a ring, as of context parallelism, all ranks do the same at the same time."""
    return list(others) == [0] and _work(profile) == _work(others[0])


def _joined(profiles: dict[int, Profile]) -> Profile:
    """The step is that of the stage at which the pipeline drains: the first in training, and otherwise the last."""
    first = profiles[0]
    stages = [profile for _, profile in sorted(profiles.items()) if _peers(profile)]
    if len(stages) < 2:
        return first
    main = next((stage for stage in stages if messages_of(stage)[-1].name == RECEIVE), stages[0])
    joined = structs.replace(
        main,
        batch=first.batch,
        tokens=first.tokens,
        ranks_per_batch=first.ranks_per_batch * len(stages),
        peers=[stage for stage in stages if stage is not main],
        warnings=[],
        notices=[],
    )
    notices = {notice.text: notice for stage in stages for notice in stage.all_notices()}
    joined.warn(*notices.values())
    return joined
