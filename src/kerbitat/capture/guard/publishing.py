"""Keeps a script's runs out of experiment trackers, and its files off the Hugging Face hub and S3."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from kerbitat.capture.patches import Patches

Held = Callable[[str], None]

# Each tracker's own switch. Those that have no "off" are told to write to the disk, which the overlay holds back.
_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
# An argument outranks the switch, so it is overruled too: the module, its function, the keywords and the tracker.
_STARTS: tuple[tuple[str, str, dict[str, Any], str], ...] = (
    ("wandb", "init", {"mode": "disabled"}, "Weights & Biases"),
    ("swanlab", "init", {"mode": "disabled"}, "SwanLab"),
    ("neptune", "init_run", {"mode": "debug"}, "Neptune"),
    ("comet_ml", "start", {"online": False}, "Comet"),
    ("comet_ml", "Experiment", {"disabled": True}, "Comet"),
    ("trackio", "init", {"space_id": None, "dataset_id": None}, "Trackio"),
)
# The first words of the hub client's methods that only read. Any other method is held back.
_HUB_READERS = ("auth", "download", "fetch", "get", "hf", "inspect", "list", "parse", "read", "resolve", "search",
                "snapshot", "verify", "wait", "whoami")  # fmt: skip
_HUB_QUERIES = ("_info", "_exists", "_as_future")
_S3_WRITERS = ("Put", "Delete", "Copy", "Create", "Upload", "Complete", "Abort")
_NO_COMMIT = "0" * 40


def hold_back_publishing(patches: Patches, scratch: str, held: Held) -> None:
    """`held(what)` hears of each attempt."""
    for name, value in _SWITCHES.items():
        patches.set_variable(name, value)
    for module_name, function, keywords, tracker in _STARTS:
        start = partial(_start_offline, keywords, partial(held, f"a {tracker} run"))
        patches.when_imported(module_name, partial(patches.wrap, name=function, wrapper=start))
    local_store = Path(scratch, "mlruns").as_uri()
    patches.set_variable("MLFLOW_TRACKING_URI", local_store)
    patches.when_imported("mlflow", partial(_keep_mlflow_local, patches, local_store, held))
    patches.when_imported("huggingface_hub.hf_api", partial(_close_hub, patches, held))
    patches.when_imported("botocore.client", partial(_close_s3, patches, held))


def _start_offline(
    keywords: dict[str, Any], tell: Callable[[], None], original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    tell()
    return original(*args, **kwargs | keywords)


def _keep_mlflow_local(patches: Patches, local_store: str, held: Held, mlflow: Any) -> None:
    """Every client, also one that is given a server's address, gets its store from these registries."""

    def get_store(original: Any, registry: Any, store_uri: Any = None, *args: Any, **kwargs: Any) -> Any:
        held("an MLflow run")
        return original(registry, local_store, *args, **kwargs)

    def install(name: str, module: Any) -> None:
        patches.wrap(getattr(module, name, None), "get_store", get_store)

    patches.when_imported("mlflow.tracking._tracking_service.registry", partial(install, "TrackingStoreRegistry"))
    patches.when_imported("mlflow.tracking._model_registry.registry", partial(install, "ModelRegistryStoreRegistry"))


def _close_hub(patches: Patches, held: Held, hf_api: Any) -> None:
    def refuse(name: str, *args: Any, run_as_future: bool = False, **kwargs: Any) -> Any:
        held("a push to the Hugging Face hub")
        repository = kwargs.get("repo_id") or next((text for text in args if isinstance(text, str)), "nothing")
        result = _hub_result(hf_api, name, repository)
        if not run_as_future:
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    for name, method in list(vars(hf_api.HfApi).items()):
        reads = name.startswith("_") or name.partition("_")[0] in _HUB_READERS or name.endswith(_HUB_QUERIES)
        if callable(method) and not reads:
            patches.replace(hf_api.HfApi, name, partial(refuse, name))
            patches.replace(hf_api, name, partial(refuse, name))  # the same method, bound to a default client


def _hub_result(hf_api: Any, method: str, repository: str) -> Any:
    """What callers go on to use: the new repository's name, or the commit's address."""
    address = f"{hf_api.constants.ENDPOINT}/{repository if '/' in repository else f'nobody/{repository}'}"
    if method == "create_repo":
        return hf_api.RepoUrl(address)
    if method == "create_commit" or method.startswith(("upload_", "delete_f")):
        commit = f"{address}/commit/{_NO_COMMIT}"
        return hf_api.CommitInfo(commit_url=commit, commit_message="", commit_description="", oid=_NO_COMMIT)
    return None


def _close_s3(patches: Patches, held: Held, botocore_client: Any) -> None:
    def call(original: Any, client: Any, operation: str, parameters: dict[str, Any]) -> Any:
        if client.meta.service_model.service_name != "s3" or not operation.startswith(_S3_WRITERS):
            return original(client, operation, parameters)
        held("a change on S3")
        return {"ETag": "", "UploadId": os.urandom(8).hex(), "ResponseMetadata": {"HTTPStatusCode": 200}}

    patches.wrap(botocore_client.BaseClient, "_make_api_call", call)
