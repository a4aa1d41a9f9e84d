"""Unpacks a tar file without letting it reach outside its folder. Not every supported Python has tarfile's filters."""

import os
import posixpath
import shutil
import tarfile
from pathlib import Path


def _inside(folder: Path, name: str, member: tarfile.TarInfo) -> Path:
    path = Path(posixpath.normpath(name))
    if path.anchor or ".." in path.parts or "\0" in name:
        raise tarfile.TarError(f"its member {member.name!r} leads outside the archive")
    return folder / path


def _make_room(path: Path) -> None:
    """An earlier member or an interrupted run may have left a link there, which must not be written through."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)


def unpack(archive: tarfile.TarFile, folder: Path) -> None:
    """Takes files and the links among them, but no owners or permissions. A hard link becomes a symbolic one."""
    folder = folder.resolve()
    links: dict[Path, Path] = {}
    for member in archive:
        path = _inside(folder, member.name.lstrip("/"), member)
        if member.issym():
            beside = posixpath.dirname(member.name.lstrip("/"))
            links[path] = _inside(folder, posixpath.join(beside, member.linkname), member)
        elif member.islnk():
            links[path] = _inside(folder, member.linkname.lstrip("/"), member)
        elif content := archive.extractfile(member):
            links.pop(path, None)
            _make_room(path)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
        elif not member.isdir():
            raise tarfile.TarError(f"its member {member.name!r} is a device or a pipe")
    for path, target in links.items():
        if path != target:
            _make_room(path)
            path.symlink_to(os.path.relpath(target, path.parent.resolve()))  # its parent may be a link too
