"""The user's Keras callbacks, for a model in a strategy's scope.

Most run on every rank, so that all change the learning rate and stop alike. Those that write files
run on rank 0.
"""

from __future__ import annotations

from typing import Any

from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.keras import callbacks
from glue_ray_magics.train.worker.host import Host


class Callbacks(callbacks.Destinations):
    """A context manager whose `hooks` is the `CallbackList` for this rank."""

    def __init__(self, host: Host, keras: Any, model: Any, given: Any, **params: Any) -> None:
        given = callbacks.checked(given, keras)
        if any("BackupAndRestore" in ancestry(callback) for callback in given):
            raise TrainingError(
                "BackupAndRestore does not work in a cell that uses `strategy` or tf.distribute. "
                "Leave those out: %%distributed shares the model without them."
            )
        self.watch_batches = any(callbacks.watches_batches(each, keras) for each in given)
        self.any_given = bool(given)
        mine = [
            callback
            for callback in given
            if "ProgbarLogger" not in ancestry(callback)
            and (host.rank.is_chief or not callbacks.writes_files(callback))
        ]
        super().__init__(host.files, mine)
        self.history = keras.callbacks.History()
        self.hooks = keras.callbacks.CallbackList([*mine, self.history], model=model, **params)

    def __enter__(self) -> Callbacks:
        return self
