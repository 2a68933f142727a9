"""What `os.scandir` returns for a folder of the overlay. Each entry asks the redirected `os` about itself."""

import os
from typing import Any, Self


class Entry:
    """Like `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, folder: Any, name: Any, by_descriptor: bool) -> None:
        self._whole_path = os.path.join(folder, name)
        self.name = name
        self.path = name if by_descriptor else self._whole_path

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole_path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole_path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole_path) and (follow_symlinks or not self.is_symlink())


class Listing:
    def __init__(self, folder: Any, names: list[Any], by_descriptor: bool) -> None:
        self._entries = (Entry(folder, name, by_descriptor) for name in names)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()
