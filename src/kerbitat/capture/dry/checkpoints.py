"""Reading checkpoints with no GPU, and never leaving one of weights that have no values.

Where the guard holds a file back, the script gets a checkpoint of shapes, which it can load again. Elsewhere nothing is
saved.
"""

import io
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from kerbitat.capture.dry import private
from kerbitat.capture.dry.devices import place_named
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.storages import CPU, Place
from kerbitat.capture.dry.weights import entries_for, header_only
from kerbitat.capture.guard import Guard
from kerbitat.capture.patches import Patches
from kerbitat.errors import CaptureError
from kerbitat.notices import NoticeKind, Weight

_NOT_SAVED = NoticeKind(
    "checkpoint_not_saved", Weight.REMARK, "nothing was saved, because the tensors of a dry run have no values."
)


def _lacks_values(run: Dispatcher, contents: Any) -> bool:
    places = set()

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, torch.Tensor):
                return None
            places.add(run.ledger.place(item))
            return 0

    try:
        Finder(io.BytesIO()).dump(contents.state_dict() if isinstance(contents, torch.nn.Module) else contents)
    except (pickle.PicklingError, TypeError, AttributeError):  # The caller's own pickler may manage it.
        return True
    return bool(places & {Place.GPU, Place.HOST})


class _Saving:
    def __init__(self, run: Dispatcher, guard: Guard | None) -> None:
        self._run, self._guard = run, guard

    def _may_save_shapes(self, target: Any) -> bool:
        """`target` is a path, an open file or a buffer."""
        guard = self._guard
        path = target if isinstance(target, str | bytes | PathLike) else getattr(target, "name", None)
        is_named = isinstance(path, str | bytes | PathLike)
        if guard is None or not guard.workspace.is_on or (is_named and not guard.holds_back(path)):
            self._run.tape.note(_NOT_SAVED())
            return False
        guard.note_guess()
        return True

    def torch_save(self, original: Any, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not _lacks_values(self._run, obj):
            original(obj, f, *args, **kwargs)
        elif self._may_save_shapes(f):
            with private.no_modes():  # They are then meta tensors, which PyTorch saves without data.
                original(obj, f, *args, **kwargs)

    def save_file(self, original: Any, /, tensors: Any, filename: Any, metadata: Any = None, **more: Any) -> None:
        if not _lacks_values(self._run, tensors):
            original(tensors, filename, metadata, **more)
        elif self._may_save_shapes(filename):
            Path(filename).write_bytes(header_only(entries_for(tensors), metadata))

    def save_pretrained(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It deletes older shards before it writes."""
        folder = args[0] if args else kwargs.get("save_directory", kwargs.get("path"))
        if not _lacks_values(self._run, model) or self._may_save_shapes(folder):
            return original(model, *args, **kwargs)
        return None

    def serialize(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """It would read from an address that holds nothing."""
        if _lacks_values(self._run, tensors):
            raise CaptureError("The code saves weights, which have no values in a dry run. Skip that line for it.")
        return original(tensors, *args, **kwargs)


def _load_shape(run: Dispatcher, original: Any, /, *args: Any) -> torch.Tensor:
    with private.no_modes():
        tensor = original(*args)
        run.ledger.add(tensor, Place.HOST)
    return tensor


def _load(run: Dispatcher, original: Any, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The file is mapped and not read, so that its weights take no memory."""
    place = place_named(map_location) if isinstance(map_location, str | torch.device) else None
    if place is Place.META:
        return original(f, map_location, *args, **kwargs)
    if kwargs.get("mmap") is None and isinstance(f, str | PathLike) and zipfile.is_zipfile(f):
        kwargs["mmap"] = True
    with Patches() as patches:
        private.wrap_meta_loading(patches, partial(_load_shape, run))
        contents = original(f, CPU, *args, **kwargs)
    if place is not Place.GPU:
        return contents
    return private.tree_map_only((torch.Tensor, torch.nn.Module), lambda item: item.cuda(), contents)


def install_checkpoints(run: Dispatcher, patches: Patches, guard: Guard | None) -> None:
    """With no `guard`, no checkpoint of shapes is ever written."""
    saving = _Saving(run, guard)
    wrapped: set[type] = set()

    def wrap_class(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The classes that have a `save_pretrained` may not be imported yet."""
        if type(module) not in wrapped:
            wrapped.add(type(module))
            patches.wrap(type(module), "save_pretrained", saving.save_pretrained)
        return original(module, *args, **kwargs)

    def wrap_safetensors(module: Any) -> None:
        patches.wrap(module, "save_file", saving.save_file)
        for name in ("_flatten", "_flatten_as_ptr"):  # for a `save_file` that was kept from before the dry run
            patches.wrap(module, name, saving.serialize)
        patches.follow_aliases()

    patches.wrap(torch.nn.Module, "__init__", wrap_class)
    private.wrap_module_conversion(patches, wrap_class)
    patches.wrap(torch, "save", saving.torch_save)
    patches.wrap(torch, "load", partial(_load, run))
    patches.when_imported("safetensors.torch", wrap_safetensors)
