"""The `%%distributed` magic. Registering it imports neither TensorFlow nor the workers' code."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from glue_ray_magics.common import surroundings
from glue_ray_magics.link.errors import SettingError

if TYPE_CHECKING:
    from glue_ray_magics.train.driver.runner import Runner

USAGE = "%%distributed [--workers N] [--cpus N] [--gpus N] [--no-check] [--no-scope] [--restart]"
_LEAST = {"--workers": 1, "--cpus": 1, "--gpus": 0, "--max-restarts": 0}


@dataclass
class Options:
    workers: int | None = None
    cpus: int | None = None
    gpus: int | None = None
    no_check: bool = False
    no_scope: bool = False
    restart: bool = False
    max_restarts: int = 3
    checkpoint: str | None = None


def parse_options(line: str) -> Options:
    options = Options()
    words = line.partition("#")[0].replace("=", " ").split()
    while words:
        word = words.pop(0)
        value: Any = True
        if word in _LEAST:
            text = words.pop(0) if words else ""
            if (
                not (text.isascii() and text.isdigit() and len(text) < 7)
                or int(text) < _LEAST[word]
            ):
                raise SettingError(
                    f"{word} needs a whole number of at least {_LEAST[word]}, not {text!r}."
                )
            value = int(text)
        elif word == "--checkpoint" and words:
            value = words.pop(0)
        elif word not in ("--no-check", "--no-scope", "--restart"):
            raise SettingError(f"%%distributed does not know {word!r}. Usage: {USAGE}")
        setattr(options, word[2:].replace("-", "_"), value)
    return options


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._runner: Runner | None = None

    def distributed(self, line: str, cell: str) -> Any:
        """Run the cell on every worker, and share its training among them.

        %%distributed [--workers N] [--cpus N] [--gpus N] [--no-check] [--no-scope] [--restart]

        `strategy`, `rank`, `world_size` and `shard(data)` are defined there. What the cell reads
        is sent from the session; what it assigns or trains comes back from rank 0.
        """
        from glue_ray_magics.train.driver.placement import Shape
        from glue_ray_magics.train.driver.runner import Runner

        options = parse_options(line)
        if self._runner is None:
            self._runner = Runner(self._shell.user_ns, self._shell.user_ns_hidden)
        if options.restart:
            self._runner.stop("Restarting the workers.")
        # The line of the magic is line 1, as in the editor.
        source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + self._shell.transform_cell(cell)
        shape = Shape(options.workers, options.cpus, options.gpus)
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
            raise KeyboardInterrupt from None  # without the frames that were waiting


def _hint_at_mixed_keras(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if error is not None and "tf_keras" in sys.modules:
        from glue_ray_magics.keras_state import keras_mix

        if keras_mix.mixes_keras_versions(error):
            print(keras_mix.HINT, file=sys.stderr)


def register(shell: Any, number_of_workers: int) -> None:
    # In the environment, where TFTrainer and TFEstimator find it too.
    os.environ["GLUE_RAY_NODE_LIMIT"] = str(number_of_workers)
    here = surroundings.here()
    here.lead()
    shell.events.register("pre_execute", here.modules.expect_reloads)
    shell.events.register("post_execute", here.modules.note_imports)
    shell.register_magic_function(_Magic(shell).distributed, "cell", "distributed")
    shell.events.register("post_run_cell", _hint_at_mixed_keras)
