"""A simulated cluster, in which the code runs as one rank. No socket is opened and no process is started.

Every other rank is taken to hold the same values as this one.
"""

from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.distributed.collectives import Collectives
from kerbitat.capture.dry.distributed.groups import Groups
from kerbitat.capture.dry.distributed.launchers import install_launchers
from kerbitat.capture.dry.distributed.wrappers import install_wrappers
from kerbitat.capture.dry.ranks import Ranks
from kerbitat.capture.patches import Patches


def install_cluster(run: Dispatcher, patches: Patches, ranks: Ranks) -> None:
    groups = Groups(run, ranks)
    groups.install(patches)
    Collectives(run, groups).install()
    install_launchers(patches, ranks)
    install_wrappers(run, patches)
