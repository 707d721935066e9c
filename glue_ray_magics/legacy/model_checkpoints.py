"""The checkpoints of Keras, PyTorch and XGBoost models. Each imports its framework only for use.

Today's Ray has classes of the same names, which save whole models as files. They keep that
meaning outside an old-style run, gain the removed methods, and what they save opens here.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glue_ray_magics.legacy import checkpoint_files as files
from glue_ray_magics.legacy import notice, storage
from glue_ray_magics.legacy.checkpoint import Checkpoint

if TYPE_CHECKING:
    import ray.train
    import torch
    import xgboost
    from ray.data import Preprocessor
    from tensorflow import keras

MODEL_KEY = "model"


class TensorflowCheckpoint(Checkpoint):
    """Ray 2.4's: a Keras model's weights, or the files that it was saved as."""

    kind = "TensorflowCheckpoint"

    @classmethod
    def from_model(
        cls, model: keras.Model, *, preprocessor: Preprocessor | None = None
    ) -> Checkpoint:
        """Keep the weights alone: saving a whole model would need every worker to join in."""
        return cls.from_dict({MODEL_KEY: model.get_weights(), files.PREPROCESSOR_KEY: preprocessor})

    @classmethod
    def from_saved_model(
        cls, dir_path: str, *, preprocessor: Preprocessor | None = None
    ) -> Checkpoint:
        return cls.from_directory(dir_path).with_preprocessor(preprocessor)

    @classmethod
    def from_h5(cls, file_path: str, *, preprocessor: Preprocessor | None = None) -> Checkpoint:
        if not os.path.isfile(file_path) or Path(file_path).suffix != ".h5":
            raise ValueError(f"from_h5 takes the path of an .h5 file, which {file_path} is not.")
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(file_path, folder)
            return cls.from_saved_model(folder, preprocessor=preprocessor).in_memory()

    @classmethod
    def from_ray_2_0_model(cls, model: keras.Model) -> Checkpoint:
        """For callers that only Ray 2.0 had, whose predictors gave one output as a number."""
        data = {MODEL_KEY: model.get_weights(), files.METADATA_KEY: {"scalar_outputs": True}}
        return cls.from_dict(data)

    @property
    def has_scalar_outputs(self) -> bool:
        return bool(self._description.get("scalar_outputs"))

    def get_model(self, model: Any = None, model_definition: Any = None) -> keras.Model:
        """The saved model. One saved as weights needs `model`: a Keras model, or its builder."""
        from tensorflow import keras

        model = model if model is not None else model_definition
        if model is not None and not isinstance(model, keras.Model):
            model = model()
        weights = self.to_dict().get(MODEL_KEY)
        if weights is not None:
            if model is None:
                raise ValueError(
                    "This checkpoint holds only weights. Pass the function that builds the model: "
                    "get_model(build_model), or model_definition=build_model for a predictor."
                )
            model.set_weights(weights)
            return model
        with self.as_directory() as folder:
            path = _find(folder, "Keras", "saved_model.pb", "*.keras", "*.h5")
            if path.suffix == ".keras" and model is not None and model.built:
                model.load_weights(str(path))
                return model
            return keras.models.load_model(folder if path.suffix == ".pb" else str(path))


class TorchCheckpoint(Checkpoint):
    """Ray 2.4's: a PyTorch module, or its state dict."""

    kind = "TorchCheckpoint"

    @classmethod
    def from_state_dict(
        cls, state_dict: dict[str, Any], *, preprocessor: Preprocessor | None = None
    ) -> Checkpoint:
        # DistributedDataParallel puts "module." before each name.
        state = {
            name.removeprefix("module."): value.cpu() if hasattr(value, "cpu") else value
            for name, value in state_dict.items()
        }
        return cls.from_dict({MODEL_KEY: state, files.PREPROCESSOR_KEY: preprocessor})

    @classmethod
    def from_model(
        cls, model: torch.nn.Module, *, preprocessor: Preprocessor | None = None
    ) -> Checkpoint:
        from torch.nn.parallel import DistributedDataParallel

        if isinstance(model, DistributedDataParallel):
            model = model.module
        return cls.from_dict({MODEL_KEY: model, files.PREPROCESSOR_KEY: preprocessor})

    def get_model(self, model: torch.nn.Module | None = None) -> torch.nn.Module:
        """The saved module. One saved as a state dict is loaded into `model`."""
        import torch

        saved = self.to_dict().get(MODEL_KEY)
        if saved is None:
            with self.as_directory() as folder:
                path = _find(folder, "PyTorch", "model.pt")
                saved = torch.load(path, map_location="cpu", weights_only=False)
        if isinstance(saved, torch.nn.Module):
            return saved
        if model is None:
            raise ValueError(
                "This checkpoint holds only a state dict. Pass the module to load it into: "
                "get_model(module), or model=module for a predictor."
            )
        if not any(name.startswith("module.") for name in model.state_dict()):
            saved = {name.removeprefix("module."): value for name, value in saved.items()}
        model.load_state_dict(saved)
        return model


class XGBoostCheckpoint(Checkpoint):
    """Ray 2.4's: a booster, in XGBoost's own format."""

    kind = "XGBoostCheckpoint"

    @classmethod
    def from_model(
        cls, booster: xgboost.Booster, *, preprocessor: Preprocessor | None = None
    ) -> Checkpoint:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, MODEL_KEY).write_bytes(booster.save_raw("ubj"))
            return cls.from_directory(folder).with_preprocessor(preprocessor).in_memory()

    def get_model(self) -> xgboost.Booster:
        import xgboost

        with self.as_directory() as folder:
            path = _find(folder, "XGBoost", "model.ubj", "model.json", MODEL_KEY)
            saved = path.read_bytes()
        try:
            return xgboost.Booster(model_file=bytearray(saved))
        except xgboost.core.XGBoostError:
            if not saved.startswith(b"binf"):
                raise
            raise ValueError(
                f"This model is in XGBoost's old binary format, which {xgboost.__version__} does "
                'not read. Load it with xgboost<3 and save it again, as "model.ubj".'
            ) from None


CLASSES: dict[str, Any] = {
    cls.kind: cls for cls in (TensorflowCheckpoint, TorchCheckpoint, XGBoostCheckpoint)
}


def _find(folder: str, framework: str, *patterns: str) -> Path:
    for pattern in patterns:
        for path in sorted(Path(folder).glob(pattern)):
            return path
    raise ValueError(
        f"This checkpoint holds no {framework} model: it has no {MODEL_KEY!r} key and none of "
        f"{', '.join(patterns)}. Save the model with the checkpoint class's from_model."
    )


# What follows is joined to today's classes by `patches` and `names`.


def _ours(todays_class: type) -> Any:
    return next(CLASSES[base.__name__] for base in todays_class.__mro__ if base.__name__ in CLASSES)


def _removed_factory(name: str) -> Callable[..., Any]:
    def factory(
        original: None, cls: type, /, *args: object, **kwargs: object
    ) -> ray.train.Checkpoint:
        notice.note_use(f"{cls.__name__}.{name}")
        return getattr(_ours(cls), name)(*args, **kwargs)

    return factory


def _changed_factory(name: str) -> Callable[..., Any]:
    def factory(
        original: Callable[..., Any], cls: type, /, *args: object, **kwargs: object
    ) -> ray.train.Checkpoint:
        if storage.in_old_style_run():
            return getattr(_ours(cls), name)(*args, **kwargs)
        return original(cls, *args, **kwargs)

    return factory


from_checkpoint = _removed_factory("from_checkpoint")
from_dict = _removed_factory("from_dict")
from_bytes = _removed_factory("from_bytes")
from_uri = _removed_factory("from_uri")
from_model = _changed_factory("from_model")
from_h5 = _changed_factory("from_h5")
from_saved_model = _changed_factory("from_saved_model")
from_state_dict = _changed_factory("from_state_dict")


def from_directory(
    original: Callable[..., Any], cls: type, /, path: str | os.PathLike[str]
) -> ray.train.Checkpoint:
    if files.is_air_checkpoint(os.fspath(path)):
        return _ours(cls).from_directory(path)
    return original(cls, path)


def get_model(
    original: Callable[..., Any], self: ray.train.Checkpoint, /, *args: object, **kwargs: object
) -> Any:
    if not args and not kwargs:
        return original(self)
    notice.note_use("TensorflowCheckpoint.get_model(model)")
    return _ours(type(self)).from_checkpoint(self).get_model(*args, **kwargs)


def to_dict(self: ray.train.Checkpoint) -> dict[str, Any]:
    return Checkpoint.adopt(self).to_dict()


def to_bytes(self: ray.train.Checkpoint) -> bytes:
    return Checkpoint.adopt(self).to_bytes()


def to_uri(self: ray.train.Checkpoint, uri: str) -> str:
    return Checkpoint.adopt(self).to_uri(uri)
