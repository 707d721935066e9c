"""The subcommands of `glue-ray`, and their arguments."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict

from glue_ray_magics import __version__
from glue_ray_magics.backends import backend_for
from glue_ray_magics.cli import kernelspec, migrate
from glue_ray_magics.cli.output import collect_output, print_output
from glue_ray_magics.link.errors import GlueRayError, describe_error
from glue_ray_magics.link.history_calls import CellState
from glue_ray_magics.session import history, kept
from glue_ray_magics.session.backend import Backend
from glue_ray_magics.session.listing import HEADINGS, listing_rows, text_table
from glue_ray_magics.session.observer import Observer
from glue_ray_magics.session.session import find_session
from glue_ray_magics.settings.settings import Settings

Command = Callable[[argparse.Namespace], int]


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, so that an ASCII locale cannot make a name or a log line an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except GlueRayError as error:
        if getattr(options, "json", False):
            print(json.dumps({"error": describe_error(error)}))
        print(f"glue-ray: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would fail again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="glue-ray", description="Manage Ray notebook sessions.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Command, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    for name, run, summary in (
        ("sessions", _sessions, "list running and recently ended sessions"),
        ("logs", _logs, "show a session's logs"),
        ("output", _output, "show a recent cell's output; exits with 1 if that cell failed"),
        ("stop", _stop, "end a session"),
        ("doctor", _doctor, "check that a session could start, and say what to fix"),
    ):
        command = add(name, run, summary)
        if name in ("logs", "stop"):
            command.add_argument("id", help="the session's id, or the start of it")
        elif name == "output":
            _add_output_arguments(command)
        command.add_argument("--cluster", help="local, kubernetes, glue or a URL, as for %%cluster")
        command.add_argument("--json", action="store_true", help="print JSON")
    add("manifest", _manifest, "print the RayJob that a session on Kubernetes would get")
    kernelspec.add_arguments(add("install-kernel", kernelspec.run, "register the glue_ray kernel"))
    summary = "point notebooks at the glue_ray kernel, and check them or job scripts"
    migrate.add_arguments(add("migrate", migrate.run, summary))
    return parser


def _add_output_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "id", nargs="?", help="the start of the session's id, if there are several"
    )
    command.add_argument("-f", "--follow", action="store_true", help="go on until the cell ends")
    choice = command.add_mutually_exclusive_group()
    choice.add_argument("--cell", type=int, metavar="N", help="this cell instead of the latest")
    choice.add_argument("--list", action="store_true", help="list the cells with their numbers")


def _backend(options: argparse.Namespace) -> Backend:
    settings = Settings()
    if options.cluster:
        settings.assign("cluster", options.cluster)
    return backend_for(settings)


def _print(options: argparse.Namespace, data: object, text: str) -> None:
    print(json.dumps(data, indent=2) if options.json else text)


def _sessions(options: argparse.Namespace) -> int:
    backend = _backend(options)
    sessions = backend.list_sessions()
    table = text_table([HEADINGS, *listing_rows(sessions)])
    text = table if sessions else f"There are no sessions on {backend.place}."
    _print(options, [asdict(each) for each in sessions], text)
    return 0


def _logs(options: argparse.Namespace) -> int:
    backend = _backend(options)
    session_id = find_session(backend, options.id, running=False)
    logs = backend.logs(session_id)
    _print(options, {"session_id": session_id, "logs": logs}, logs.rstrip("\n"))
    return 0


def _output(options: argparse.Namespace) -> int:
    backend = _backend(options)
    if options.id is None:
        session_id = kept.only_session(backend, "`glue-ray output`", kept_only=False)
    else:
        session_id = find_session(backend, options.id, running=True)
    with Observer(backend, session_id, 60 * Settings()["reconnect_timeout"]) as agent:
        if options.list:
            cells = history.recent_cells(agent)
            _print(options, cells, text_table(history.cell_rows(cells)))
            return 0
        number = history.chosen_cell(agent, options.cell)
        pages = history.read_output(agent, number, follow=lambda: options.follow)
        if options.json:
            cell, outputs = collect_output(pages)
            _print(options, {"session_id": session_id, "cell": cell, "outputs": outputs}, "")
        else:
            print(f"Session {session_id} on {backend.place}", file=sys.stderr)
            cell = print_output(pages)
    return int(cell["state"] in (CellState.FAILED, CellState.INTERRUPTED))


def _stop(options: argparse.Namespace) -> int:
    backend = _backend(options)
    session_id = find_session(backend, options.id, running=True)
    notes = backend.stop(session_id)
    kept.forget(backend.place, session_id)
    text = "\n".join([f"Stopped session {session_id}.", *notes])
    _print(options, {"session_id": session_id, "notes": notes}, text)
    return 0


def _manifest(options: argparse.Namespace) -> int:
    from glue_ray_magics.backends.kubernetes.preview import manifest_text

    print(manifest_text(Settings()), end="")
    return 0


def _doctor(options: argparse.Namespace) -> int:
    findings = [*_backend(options).diagnose(), kernelspec.diagnose()]
    rows = [("ok" if each.ok else "FIX", each.check, each.detail) for each in findings]
    _print(options, [asdict(each) for each in findings], text_table(rows))
    return 0 if all(each.ok for each in findings) else 1
