"""Where libraries keep what they download and compile. A guarded script fills these as it usually would."""

import getpass
import os
import re
import tempfile


def _setting(default: str, *variables: str) -> str:
    value = next(filter(None, map(os.environ.get, variables)), default)
    return os.path.realpath(os.path.expandvars(os.path.expanduser(value)))


def _user_cache() -> str:
    return _setting("~/.cache", "XDG_CACHE_HOME")


def _hugging_face_home() -> str:
    return _setting(os.path.join(_user_cache(), "huggingface"), "HF_HOME")


def _torch_home() -> str:
    return _setting(os.path.join(_user_cache(), "torch"), "TORCH_HOME")


def datasets_cache() -> str:
    return _setting(os.path.join(_hugging_face_home(), "datasets"), "HF_DATASETS_CACHE")


def hub_cache() -> str:
    return _setting(os.path.join(_hugging_face_home(), "hub"), "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


def inductor_cache() -> str:
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):  # a container's user with no name
        user = f"uid_{os.getuid()}"
    return _setting(os.path.join(tempfile.gettempdir(), f"torchinductor_{user}"), "TORCHINDUCTOR_CACHE_DIR")


def library_caches() -> list[str]:
    """Folders that hold nothing of the user's own, and that a script writes to directly."""
    return [
        hub_cache(),
        datasets_cache(),
        _setting(os.path.join(_hugging_face_home(), "modules"), "HF_MODULES_CACHE"),
        _setting(os.path.join(_hugging_face_home(), "xet"), "HF_XET_CACHE"),
        os.path.join(_torch_home(), "hub"),
        _setting(os.path.join(_user_cache(), "torch", "kernels"), "PYTORCH_KERNEL_CACHE_PATH"),
        _setting(os.path.join(_user_cache(), "torch_extensions"), "TORCH_EXTENSIONS_DIR"),
        inductor_cache(),
        _setting(os.path.join(_setting("~", "TRITON_HOME"), ".triton", "cache"), "TRITON_CACHE_DIR"),
        _setting("~/.nv/ComputeCache", "CUDA_CACHE_PATH"),
    ]


def mixed_caches() -> list[str]:
    """Folders for downloads in which some programs also keep checkpoints. Only new files there become real."""
    return [_user_cache(), _hugging_face_home(), _torch_home(), _setting("~/nltk_data")]
