"""The command that starts one replica of a deployment."""

from kerbitat.serving.deployment import Deployment
from kerbitat.serving.results import Launch


def launch_of(deployment: Deployment) -> Launch:
    return Launch(version="", command=[], files={}, notes=[])
