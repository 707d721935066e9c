"""Which files of a working folder belong to the session."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from glue_ray_magics.transfer.file_trees import STAGING_PREFIX

_NEVER_SENT = {".git", ".env", "__pycache__", ".ipynb_checkpoints", ".DS_Store"}
_NEVER_SENT_PREFIXES = (".env.", STAGING_PREFIX, ".glue-ray-copies")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


class _Rules(NamedTuple):
    """One .gitignore, and how to turn a name below the top folder into one below that file."""

    spec: GitIgnoreSpec
    cut: int = 0
    prefix: str = ""


def scan_folder(top: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file by its name below `top`. Links are followed, unless they lead in a circle."""
    top = top.resolve()
    return _scan(str(top), "", _rules_above(top), {str(top), *map(str, top.parents)})


def _scan(
    folder: str, prefix: str, rules: list[_Rules], above: set[str]
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except (FileNotFoundError, PermissionError):
        if prefix:
            return
        raise
    if prefix and _ENVIRONMENT_MARKS & entries.keys():
        return
    if ".gitignore" in entries:
        rules = [_Rules(_read_rules(Path(folder, ".gitignore")), cut=len(prefix)), *rules]
    for name, entry in entries.items():
        if name in _NEVER_SENT or name.startswith(_NEVER_SENT_PREFIXES):
            continue
        if entry.is_symlink() and not os.path.exists(entry):
            continue
        if entry.is_dir():
            real = os.path.realpath(entry) if entry.is_symlink() else entry.path
            if real not in above and not _is_ignored(f"{prefix}{name}/", rules):
                yield from _scan(real, f"{prefix}{name}/", rules, above | {real})
        elif entry.is_file() and not _is_ignored(prefix + name, rules):
            yield prefix + name, entry


def _is_ignored(name: str, rules: list[_Rules]) -> bool:
    """The nearest file that has a rule for the name decides."""
    for spec, cut, prefix in rules:
        verdict = spec.check_file(prefix + name[cut:]).include
        if verdict is not None:
            return verdict
    return False


def _rules_above(top: Path) -> list[_Rules]:
    """Those of the repository that the folder is in."""
    rules = []
    for folder in (top, *top.parents):
        is_root = os.path.exists(folder / ".git")
        prefix = "" if folder == top else f"{top.relative_to(folder)}/"
        files = [".gitignore"] * (folder != top) + [".git/info/exclude"] * is_root
        for spec in (_read_rules(folder / file) for file in files):
            # The user asked for this folder, even if the repository ignores all of it.
            if len(spec) and not (prefix and spec.match_file(prefix)):
                rules.append(_Rules(spec, prefix=prefix))
        if is_root:
            return rules
    return []


def _read_rules(file: Path) -> GitIgnoreSpec:
    try:
        data = file.read_bytes()
    except OSError:
        data = b""
    # `echo secret > .gitignore` in PowerShell writes UTF-16, and its author still means it.
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    valid = []
    for line in data.decode(encoding, "replace").splitlines():
        with contextlib.suppress(ValueError):  # git passes over a broken pattern too
            GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return GitIgnoreSpec.from_lines(valid)
