"""The training libraries that `%%distributed` knows."""

from __future__ import annotations

from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.keras.framework import KerasFramework
from glue_ray_magics.train.torch.framework import TorchFramework

FRAMEWORKS: tuple[Framework, ...] = (KerasFramework(), TorchFramework())
