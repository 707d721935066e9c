"""The `%%distributed` magic. Registering it imports neither TensorFlow nor the workers' code."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from glue_ray_magics.cluster.kernel import distributed_errors
from glue_ray_magics.common import surroundings
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import SettingError

if TYPE_CHECKING:
    from glue_ray_magics.train.driver.runner import Runner

USAGE = (
    "%%distributed [--workers N] [--min-workers N] [--cpus N] [--gpus N] [--checkpoint PATH] "
    "[--max-restarts N] [--no-check] [--no-scope] [--restart] [--stop]"
)
_LEAST = {"--workers": 1, "--min-workers": 1, "--cpus": 1, "--max-restarts": 0}
_SWITCHES = ("--no-check", "--no-scope", "--restart", "--stop")
_STOPPED = "The workers are stopped, and start again with the next %%distributed cell."
_WORD = re.compile(r"[\s=]*([^\s=#]*)")
# As in the other magics, a # with no space before it is part of the value.
_PATH = re.compile(r"""(?:\s*=\s*|\s+)(?:"([^"]*)"|'([^']*)'|([^\s"'#=]\S*))(?=\s|$)""")
_ONLY_STOP = re.compile(r"\s*%%distributed\s.*--stop\b")


@dataclass
class Options:
    workers: int | None = None
    cpus: int | None = None
    gpus: float | None = None
    no_check: bool = False
    no_scope: bool = False
    restart: bool = False
    max_restarts: int = 3
    checkpoint: str | None = None
    stop: bool = False
    min_workers: int | None = None


def parse_options(line: str) -> Options:
    options = Options()
    word, rest = _take_word(line)
    while word:
        value: object = True
        if word in _LEAST:
            text, rest = _take_word(rest)
            value = _number(word, text)
        elif word == "--gpus":
            text, rest = _take_word(rest)
            value = _gpus(text)
        elif word == "--checkpoint":
            value, rest = _take_path(rest)
        elif word not in _SWITCHES:
            raise SettingError(f"%%distributed does not know {redact(word)!r}. Usage: {USAGE}")
        setattr(options, word[2:].replace("-", "_"), value)
        word, rest = _take_word(rest)
    if options.workers and (options.min_workers or 0) > options.workers:
        raise SettingError(
            f"--min-workers {options.min_workers} is more than --workers {options.workers}."
        )
    return options


def _take_word(text: str) -> tuple[str, str]:
    """The next word, which is empty at a comment or the line's end, and what follows it."""
    found = _WORD.match(text)
    assert found is not None
    return found[1], text[found.end() :]


def _take_path(text: str) -> tuple[str, str]:
    found = _PATH.match(text)
    path = found and (found[1] or found[2] or found[3])
    if not (found and path and path.strip()) or (found[3] and path.startswith("--")):
        raise SettingError(
            "--checkpoint needs a folder or an s3:// URL, as in --checkpoint runs/first. "
            "Put a path with spaces between a pair of quotes."
        )
    return path, text[found.end() :]


def _number(option: str, text: str) -> int:
    least = _LEAST[option]
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) < least:
        raise SettingError(f"{option} needs a whole number of at least {least}, not {text!r}.")
    return int(text)


def _gpus(text: str) -> float:
    if re.fullmatch(r"[0-9]{1,6}(\.0*)?|0?\.[0-9]{1,4}", text):
        gpus = float(text)
        if gpus.is_integer():
            return int(gpus)
        if gpus >= 0.01:
            return gpus
    raise SettingError(
        f"--gpus needs a whole number, or a share of one GPU from 0.01 to 0.9999, not {text!r}."
    )


class _Magic:
    """The session's one runner, behind the magic."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._runner: Runner | None = None

    def distributed(self, line: str, cell: str) -> Any:
        """Run the cell on every worker, and share its training among them.

        %%distributed [--workers N] [--min-workers N] [--cpus N] [--gpus N] [--checkpoint PATH]
                      [--max-restarts N] [--no-check] [--no-scope] [--restart] [--stop]

        `strategy`, `rank`, `world_size` and `shard(data)` are defined there. What the cell reads
        is sent from the session; what it assigns or trains comes back from rank 0.
        """
        from glue_ray_magics.train.driver.placement import Shape
        from glue_ray_magics.train.driver.runner import Runner

        options = parse_options(line)
        if self._runner is None:
            self._runner = Runner(self._shell.user_ns, self._shell.user_ns_hidden)
        if options.stop and not cell.strip():
            return self._runner.stop(_STOPPED)
        if options.restart:
            self._runner.stop("Restarting the workers.")
        above = distributed_errors.lines_above(self._shell, cell)
        source = "\n" * above + self._shell.transform_cell(cell)
        shape = Shape(options.workers, options.cpus, options.gpus, options.min_workers)
        try:
            return self._runner.run(
                source,
                shape,
                scope=not options.no_scope,
                checks=not options.no_check,
                max_restarts=options.max_restarts,
                checkpoint=options.checkpoint,
            )
        except KeyboardInterrupt:
            raise distributed_errors.interrupt_at(self._runner.stopped_at) from None
        finally:
            if options.stop:
                self._runner.stop(_STOPPED)


def _let_stop_stand_alone(lines: list[str]) -> list[str]:
    """IPython refuses a cell magic with no line below it."""
    return (
        [lines[0].rstrip() + "\n", "\n"]
        if len(lines) == 1 and _ONLY_STOP.match(lines[0])
        else lines
    )


def _hint_at_mixed_keras(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if error is not None and "tf_keras" in sys.modules:
        from glue_ray_magics.keras_state import keras_mix

        if keras_mix.mixes_keras_versions(error):
            print(keras_mix.HINT, file=sys.stderr)


def register(shell: Any, number_of_workers: int, min_workers: int | None = None) -> None:
    # In the environment, where TFTrainer and TFEstimator find it too.
    os.environ["GLUE_RAY_NODE_LIMIT"] = str(number_of_workers)
    os.environ["GLUE_RAY_NODE_FLOOR"] = str(min_workers or 1)
    here = surroundings.here()
    here.lead()
    shell.events.register("pre_execute", here.modules.expect_reloads)
    shell.events.register("post_execute", here.modules.note_imports)
    shell.register_magic_function(_Magic(shell).distributed, "cell", "distributed")
    distributed_errors.register(shell, _Magic.distributed.__code__)
    shell.input_transformers_cleanup.append(_let_stop_stand_alone)
    shell.events.register("post_run_cell", _hint_at_mixed_keras)
