"""`glue-ray migrate`: points notebooks at the `glue_ray` kernel, and lists what will not run."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glue_ray_magics.cli.migrate_checks import CellChecker
from glue_ray_magics.cli.migrate_findings import Coverage, Finding
from glue_ray_magics.cli.migrate_names import ray_version
from glue_ray_magics.link.errors import GlueRayError

_KERNELSPEC = {"display_name": "Glue Ray", "language": "python", "name": "glue_ray"}
_NEVER_CHECKED = "arguments, methods of objects, and whether packages install"


class NotebookError(GlueRayError):
    """A file that cannot be migrated."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "notebooks",
        metavar="NOTEBOOK",
        nargs="+",
        type=Path,
        help="a notebook, a folder of notebooks, or a job's .py script",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="change nothing, and exit with 1 if anything will not run",
    )


def run(arguments: argparse.Namespace) -> int:
    """Exit with 2 if a file could not be migrated; the others are still done."""
    status = 0
    for given in arguments.notebooks:
        paths = _notebooks_in(given) if given.is_dir() else [given]
        if not paths:
            message = "this folder holds no .ipynb file. To check a .py script, name it."
            print(f"{given}: {message}", file=sys.stderr)
            status = 2
        for path in paths:
            try:
                if path.suffix.lower() == ".py":
                    problems = _check_script(path)
                else:
                    problems = _migrate(path, check_only=arguments.check)
            except NotebookError as error:
                print(f"{path}: {error}", file=sys.stderr)
                status = 2
            else:
                status = max(status, int(arguments.check and problems > 0))
    return status


def _notebooks_in(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith(".") for part in path.relative_to(folder).parts)

    found = folder.rglob("*.[iI][pP][yY][nN][bB]")
    return sorted(path for path in found if not is_hidden(path))


def _migrate(path: Path, *, check_only: bool) -> int:
    """Report on one notebook, and return how many things in it will not run."""
    text, notebook = _read(path)
    metadata = notebook.setdefault("metadata", {})
    kernelspec = metadata.get("kernelspec")
    kernelspec = kernelspec if isinstance(kernelspec, dict) else {}
    language = str(kernelspec.get("language") or "python")
    if not language.lower().startswith(("python", "pyspark")):
        raise NotebookError(f"this is a {language} notebook, and the glue_ray kernel runs Python.")

    checker = CellChecker()
    findings = []
    with _beside(path):
        for number, cell in enumerate(notebook["cells"], 1):
            if cell.get("cell_type") == "code":
                found = checker.check(_source(number, cell))
                findings += [(f"cell {number}, ", finding) for finding in found]
            elif cell.get("cell_type") not in ("markdown", "raw"):
                checker.coverage.skip(f"cell {number}, whose type Jupyter does not know")
    before = kernelspec.get("display_name") or kernelspec.get("name") or "no kernel"
    if kernelspec.get("name") == _KERNELSPEC["name"]:
        print(f"{path}: already uses the glue_ray kernel")
    elif check_only:
        print(f"{path}: would use the glue_ray kernel (now: {before})")
    else:
        metadata["kernelspec"] = _KERNELSPEC
        # Glue's kernel names its language "Python_Glue_Session", which tools do not know.
        if isinstance(metadata.get("language_info"), dict):
            metadata["language_info"]["name"] = "python"
        _write(path, _with_metadata(text, metadata))
        print(f"{path}: now uses the glue_ray kernel (was: {before})")
    return _report(findings, checker.coverage)


def _check_script(path: Path) -> int:
    try:
        with tokenize.open(path) as file:
            text = file.read()
    except OSError as error:
        raise NotebookError(f"cannot read it: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError):
        raise NotebookError("Python cannot read its encoding. Save the file as UTF-8.") from None
    checker = CellChecker()
    with _beside(path):
        findings = [("", finding) for finding in checker.check_script(text)]
    print(f"{path}: a script, left as it is. In a notebook, run it with %glue_ray and then %run")
    return _report(findings, checker.coverage)


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[None]:
    """The files that a notebook names are relative to its own folder."""
    before = os.getcwd()
    os.chdir(path.parent)
    try:
        yield
    finally:
        os.chdir(before)


def _report(findings: list[tuple[str, Finding]], coverage: Coverage) -> int:
    for cell, finding in findings:
        verdict = "will not run" if finding.stops else "check"
        print(f"  {cell}line {finding.line}: {verdict}: {finding.message}")
    if coverage.old_names:
        print(f"  old Ray names that still work: {', '.join(coverage.old_names)}")
    checked = "syntax, settings, which packages are here"
    if count := len(coverage.ray_names):
        checked += f", {count} Ray name{'s' * (count > 1)} against Ray {ray_version()}"
    print(f"  checked{'' if findings else ', with nothing found'}: {checked}")
    libraries = ", ".join(sorted(coverage.libraries))
    unchecked = [*coverage.unchecked, *([f"the names in {libraries}"] if libraries else [])]
    print(f"  not checked: {'; '.join([*unchecked, _NEVER_CHECKED])}")
    return sum(finding.stops for _, finding in findings)


def _read(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        notebook = json.loads(text)
    except OSError as error:
        raise NotebookError(f"cannot read it: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise NotebookError(f"byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise NotebookError("not a notebook: its JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        if path.suffix.lower() != ".ipynb":
            raise NotebookError(
                "neither a notebook, nor a script whose name ends in .py."
            ) from None
        if not error.doc.strip():
            raise NotebookError("not a notebook: the file is empty.") from None
        raise NotebookError(
            f"not a notebook: its JSON breaks at line {error.lineno}, column {error.colno} "
            f"({error.msg})."
        ) from None
    if isinstance(notebook, dict) and "worksheets" in notebook:
        raise NotebookError(
            "this is notebook format 3. Upgrade it with: jupyter nbconvert --to notebook --inplace"
        )
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise NotebookError("not a notebook: it has no list of cells.")
    if not isinstance(notebook.get("metadata", {}), dict):
        raise NotebookError("not a notebook: its metadata is not an object.")
    return text, notebook


def _source(number: int, cell: dict[str, Any]) -> str:
    source = cell.get("source") or ""
    if not isinstance(source, (str, list)) or not all(isinstance(line, str) for line in source):
        raise NotebookError(f"not a notebook: the source of cell {number} is not text.")
    return "".join(source)


def _with_metadata(text: str, metadata: dict[str, Any]) -> str:
    """The notebook's text with new metadata, and every other character as it was."""
    decoder = json.JSONDecoder()
    between = re.compile(r"[\s{:,]*?(?=\")")
    colon = re.compile(r"\s*:\s*")
    indent = re.match(r"\s*\{(?:[ \t]*(\r?\n)([ \t]*))?", text)
    newline, step = (indent[1], indent[2]) if indent else (None, None)
    written = json.dumps(metadata, indent=step, ensure_ascii=text.isascii())
    written = written.replace("\n", f"{newline}{step}")

    position, span = 0, None
    while gap := between.match(text, position):
        key, position = decoder.raw_decode(text, gap.end())
        start = colon.match(text, position).end()  # type: ignore[union-attr]
        _, position = decoder.raw_decode(text, start)
        if key == "metadata":
            span = (start, position)
    if span is None:
        return (
            f'{text[:position]},{newline or ""}{step or ""}"metadata": {written}{text[position:]}'
        )
    return text[: span[0]] + written + text[span[1] :]


def _write(path: Path, text: str) -> None:
    """Replace the file in one step, so that a full disk cannot leave half a notebook."""
    target = path.resolve()
    if not os.access(target, os.W_OK):
        raise NotebookError("it is read-only. Make it writable, or migrate a copy.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".migrate-") as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(text.encode(errors="backslashreplace"))
            shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise NotebookError(f"cannot write it: {error.strerror}. It is unchanged.") from None
