"""Decides whether a call to one of Ray Train's trainers is old-style, and so runs on Train V1."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from glue_ray_magics.legacy import configs, notice
from glue_ray_magics.legacy.adapting import load

_OLD_STYLE_CLASSES = {
    "DataParallelTrainer": "trainers:DataParallelTrainer",
    "TensorflowTrainer": "trainers:TensorflowTrainer",
    "TorchTrainer": "trainers:TorchTrainer",
    "XGBoostTrainer": "xgboost_trainer:XGBoostTrainer",
}

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# A trainer with no config at all looks like today's, until it is handed to a Tuner.
_v2_arguments: weakref.WeakKeyDictionary[Any, _Arguments] = weakref.WeakKeyDictionary()


def new_trainer(
    original: Callable[..., Any], cls: type, /, *args: object, **kwargs: object
) -> object:
    old_argument = _old_argument(kwargs)
    if old_argument and _is_rays_own(cls):
        notice.note_use(f"{cls.__name__}({old_argument})")
        old_class = load(_OLD_STYLE_CLASSES[cls.__name__])
        if issubclass(old_class, cls):
            # Python calls __init__ on what we return only in this case.
            return original(old_class, *args, **kwargs)
        return old_class(*args, **kwargs)
    if original is not object.__new__:
        return original(cls, *args, **kwargs)
    if any(map(configs.is_old_config, kwargs.values())):
        raise TypeError(
            f"{cls.__name__} was given a config from ray.air, which a subclass of one of Ray's "
            "trainers cannot take. Use the configs of ray.train, or Ray's own class."
        )
    trainer: object = object.__new__(cls)
    if _is_rays_own(cls):
        _v2_arguments[trainer] = (args, kwargs)
    return trainer


def for_tuner(trainable: object) -> object:
    """The old-style form of a Train V2 trainer, which no Tuner takes; anything else as it is."""
    if not _is_rays_own(type(trainable)) or trainable not in _v2_arguments:
        return trainable
    args, kwargs = _v2_arguments[trainable]
    if kwargs.get("scaling_config") or kwargs.get("run_config"):
        return trainable
    return load(_OLD_STYLE_CLASSES[type(trainable).__name__])(*args, **kwargs)


def restore(original: Callable[..., Any], cls: type, /, *args: object, **kwargs: object) -> object:
    """`Trainer.restore` and `Trainer.can_restore`, which Train V2 refuses."""
    if not _is_rays_own(cls) or not configs.v2_is_default():
        return original(cls, *args, **kwargs)
    notice.note_use(f"{cls.__name__}.{original.__name__}")
    return getattr(load(_OLD_STYLE_CLASSES[cls.__name__]), original.__name__)(*args, **kwargs)


def _is_rays_own(cls: type) -> bool:
    return cls.__module__.startswith("ray.") and cls.__name__ in _OLD_STYLE_CLASSES


def _old_argument(kwargs: dict[str, Any]) -> str | None:
    if "preprocessor" in kwargs:
        return "preprocessor="
    for name in ("scaling_config", "run_config"):
        if isinstance(kwargs.get(name), dict) or configs.is_old_config(kwargs.get(name)):
            return f"{name}= from ray.air"
    if isinstance(kwargs.get("dataset_config"), dict):
        return "dataset_config= as a dict"
    # Where Train V1 is the default, today's code has these arguments too.
    if configs.v2_is_default() or notice.in_use():
        for name in ("resume_from_checkpoint", "label_column"):
            if kwargs.get(name) is not None:
                return f"{name}="
    return None
