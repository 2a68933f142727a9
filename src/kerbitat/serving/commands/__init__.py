"""The command that starts one replica of a deployment.

Limits are spelled out even where they are the engine's defaults, since those move with the release and the GPU.
"""

from collections.abc import Callable, Iterator

from kerbitat.serving.commands import sglang, trtllm, vllm
from kerbitat.serving.deployment import Deployment
from kerbitat.serving.job import NO_NAME
from kerbitat.serving.results import Launch

_LAUNCHES: dict[str, Callable[[Deployment], Launch]] = {
    "vllm": vllm.launch_of,
    "sglang": sglang.launch_of,
    "trtllm": trtllm.launch_of,
}


def launch_of(deployment: Deployment) -> Launch:
    launch = _LAUNCHES[deployment.job.serving.engine](deployment)
    launch.notes.extend(_notes_for_any_engine(deployment, launch.version))
    return launch


def _notes_for_any_engine(deployment: Deployment, version: str) -> Iterator[str]:
    job = deployment.job
    layout = deployment.layout
    if job.model_name == NO_NAME:
        yield f"Replace {NO_NAME} with the checkpoint's hub id or folder."
    if layout.replicas > 1:
        yield f"This is one replica of {layout.replicas:,}. Give each its own GPUs and port, behind a load balancer."
    if job.serving.engine_version not in ("latest", version):
        yield f"These are the flags of {job.serving.rules.title} {version}. The job's engine_version may lack some."
