"""Recording a script as the commands do: in a process of its own, and guarded."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from kerbitat.capture import dry, live, this_host
from kerbitat.capture.dry.job import RankRun, record_job, run_of
from kerbitat.capture.dry.ranks import Ranks
from kerbitat.capture.guard import Protection
from kerbitat.capture.process import Channel, run_apart
from kerbitat.capture.script import Script
from kerbitat.errors import InputError, KerbitatError, ReplayError
from kerbitat.record import Profile

Say = Callable[[str], None]


def profile_apart(
    script: Script,
    protection: Protection,
    say: Say,
    on_profile: Callable[[Profile], None] = lambda _: None,
    **options: Any,
) -> Profile:
    """`profile_script`, with its options. If `on_profile` refuses the profile, the script is still left to end."""
    script.check()
    refusals: list[KerbitatError] = []

    def receive(message: str | Profile) -> None:
        if isinstance(message, str):
            say(message)
            return
        try:
            on_profile(message)
        except KerbitatError as refusal:
            refusals.append(refusal)
            if options.get("keep_running"):
                say(f"{refusal} {script.name} goes on.")

    profile = run_apart(partial(_profile, script, options), script.name, protection, receive)
    this_host.remember(profile.host)
    if refusals:
        raise refusals[0]
    return profile


def record_apart(
    script: Script,
    protection: Protection,
    say: Say,
    *,
    must_be_dry: bool,
    by: Any,
    watch: int | str | None,
    quick_compile: bool = False,
) -> Profile:
    """A live profile if this machine has a GPU, or else a dry run."""
    script.check()
    task = partial(_profile_or_dry_run, script, must_be_dry, by, watch, quick_compile)
    try:
        profile = run_apart(partial(task, True), script.name, protection, say)
    except ReplayError:
        say(f"Running {script.name} again, with every pass of its model run in full.")
        profile = run_apart(partial(task, False), script.name, protection, say)
    if profile.origin == "live":
        this_host.remember(profile.host)
    return profile


def record_job_apart(
    script: Script, protection: Protection, say: Say, job: Ranks, by: Any, watch: int | str | None, quick_compile: bool
) -> Profile:
    """The dry run of a distributed script. Raises NotDistributedError for any other."""
    script.check()

    def run_rank(ranks: Ranks) -> RankRun:
        say(f"Dry-running {script.name} as rank {ranks.rank:,} of {ranks.world_size:,}.")
        task = partial(_dry_run_rank, script, by, watch, quick_compile, ranks)
        return run_apart(task, script.name, protection, say)

    return record_job(run_rank, job)


def _dry_run_rank(
    script: Script, by: Any, watch: int | str | None, quick_compile: bool, ranks: Ranks, channel: Channel
) -> RankRun:
    options: dict[str, Any] = {"watch": watch, "guard": channel.guard, "replays": False, "quick_compile": quick_compile}
    return run_of(lambda ranks: dry.dry_run_script(script, by, ranks=ranks, **options), ranks)


def _profile(script: Script, options: dict[str, Any], channel: Channel) -> Profile:
    return live.profile_script(script, guard=channel.guard, on_profile=channel.send, say=channel.send, **options)


def _profile_or_dry_run(
    script: Script,
    must_be_dry: bool,
    by: Any,
    watch: int | str | None,
    quick_compile: bool,
    replays: bool,
    channel: Channel,
) -> Profile:
    reason = None if must_be_dry else live.why_no_gpu()
    if not must_be_dry and reason is None:
        if watch is not None or quick_compile:
            flag = "--quick-compile" if quick_compile else "--watch"
            raise InputError(f"{flag} is for a dry run, and this machine has a GPU. Add --dry, or leave it out.")
        channel.guard.start()  # To predict is not to run the job, even if all of it is recorded.
        return live.profile_script(script, by=by, guard=channel.guard, say=channel.send)
    if replays and find_spec("torch"):  # or else the dry run refuses
        channel.send(f"Dry-running {script.name}" + ("." if must_be_dry else f", because {reason}."))
    return dry.dry_run_script(
        script, by, watch=watch, guard=channel.guard, replays=replays, quick_compile=quick_compile
    )
