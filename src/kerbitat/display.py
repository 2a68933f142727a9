"""Lets results show themselves in a notebook, without knowing how: the package's top level sets the renderer."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
Renderer = Callable[[object], str | None]

_renderer: Renderer | None = None


def set_renderer(renderer: Renderer) -> None:
    global _renderer
    _renderer = renderer


def repr_html(result: object) -> str | None:
    """Assign this to a result type's `_repr_html_`."""
    return _renderer(result) if _renderer else None


class Results(list[T]):
    """A plain list, which a notebook shows as one report."""

    _repr_html_ = repr_html
