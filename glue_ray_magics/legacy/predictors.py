"""Predictors: a model from a checkpoint, with its preprocessor, applied to one batch at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from glue_ray_magics.legacy import batches
from glue_ray_magics.legacy.model_checkpoints import (
    TensorflowCheckpoint,
    TorchCheckpoint,
    XGBoostCheckpoint,
)

if TYPE_CHECKING:
    import torch
    import xgboost
    from numpy.typing import NDArray
    from ray.data import Preprocessor
    from tensorflow import keras

    from glue_ray_magics.legacy.batches import Batch
    from glue_ray_magics.legacy.checkpoint import Checkpoint


class Predictor:
    """A subclass has `from_checkpoint`, and `_predict_pandas` or `_predict_numpy`."""

    def __init__(self, preprocessor: Preprocessor | None = None) -> None:
        self._preprocessor = preprocessor

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> Predictor:
        raise NotImplementedError(f"{cls.__name__} must define from_checkpoint.")

    @classmethod
    def from_pandas_udf(cls, pandas_udf: Callable[..., pd.DataFrame]) -> Predictor:
        return FunctionPredictor(pandas_udf)

    @classmethod
    def preferred_batch_format(cls) -> str:
        """What a subclass that has both methods is given."""
        return "pandas"

    @classmethod
    def batch_format(cls) -> str:
        has_pandas = cls._predict_pandas is not Predictor._predict_pandas
        has_numpy = cls._predict_numpy is not Predictor._predict_numpy
        if has_pandas == has_numpy:
            return cls.preferred_batch_format()
        return "pandas" if has_pandas else "numpy"

    def get_preprocessor(self) -> Preprocessor | None:
        return self._preprocessor

    def set_preprocessor(self, preprocessor: Preprocessor | None) -> None:
        self._preprocessor = preprocessor

    def predict(self, data: Batch, **kwargs: Any) -> Batch:
        """Predictions for a batch: a DataFrame for a DataFrame, else arrays."""
        if not isinstance(data, (pd.DataFrame, np.ndarray, Mapping)):
            raise TypeError(
                f"predict takes a DataFrame, an array or a dict of arrays, not "
                f"{type(data).__name__}. For a Dataset, use BatchPredictor."
            )
        convert = batches.to_pandas if isinstance(data, pd.DataFrame) else batches.to_numpy
        if self._preprocessor is not None:
            # Some of Ray's preprocessors write into the frame that they are given.
            given = data.copy() if isinstance(data, pd.DataFrame) else data
            data = self._preprocessor.transform_batch(given)
        if self.batch_format() == "pandas":
            return convert(self._predict_pandas(batches.to_pandas(data), **kwargs))
        return convert(self._predict_numpy(batches.to_numpy(data), **kwargs))

    def _predict_pandas(self, data: pd.DataFrame, **kwargs: Any) -> pd.DataFrame:
        raise NotImplementedError(
            f"{type(self).__name__} must define _predict_pandas or _predict_numpy."
        )

    def _predict_numpy(self, data: Batch, **kwargs: Any) -> Batch:
        raise NotImplementedError


class FunctionPredictor(Predictor):
    """What `from_pandas_udf` makes: the user's function is the model."""

    def __init__(self, function: Callable[..., pd.DataFrame]) -> None:
        super().__init__()
        self._function = function

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> Predictor:
        return cls(checkpoint.to_dict()["function"])

    def _predict_pandas(self, data: pd.DataFrame, **kwargs: Any) -> pd.DataFrame:
        return self._function(data, **kwargs)


class _TensorPredictor(Predictor):
    """A batch of one column reaches the model as a tensor, and one of several as a dict."""

    _scalar_outputs = False

    def call_model(self, inputs: Any) -> Any:
        """Override this for a model whose output is not a tensor or a dict of them."""
        raise NotImplementedError

    def predict(self, data: Batch, dtype: Any = None, **kwargs: Any) -> Batch:
        return super().predict(data, dtype=dtype, **kwargs)

    def _predict_numpy(self, data: Batch, dtype: Any = None, **kwargs: Any) -> Batch:
        if not isinstance(data, Mapping):
            data = {batches.TENSOR_COLUMN: data}
        dtypes = dtype if isinstance(dtype, Mapping) else dict.fromkeys(data, dtype)
        tensors = {name: self._to_tensor(data[name], dtypes.get(name)) for name in data}
        output = self.call_model(next(iter(tensors.values())) if len(tensors) == 1 else tensors)
        outputs = output if isinstance(output, Mapping) else {"predictions": output}
        return {name: self._to_column(tensor) for name, tensor in outputs.items()}

    def _to_column(self, tensor: Any) -> NDArray[Any]:
        if not hasattr(tensor, "shape"):
            raise ValueError(
                f"The model returned a {type(tensor).__name__}, not a tensor or a dict of tensors. "
                f"Subclass {type(self).__name__} and convert it in call_model."
            )
        array = np.asarray(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor)
        return array[:, 0] if self._scalar_outputs and array.shape[1:] == (1,) else array

    def _to_tensor(self, array: NDArray[Any], dtype: Any) -> Any:
        raise NotImplementedError


class TensorflowPredictor(_TensorPredictor):
    """Applies a Keras model. Users call it, or give its class to `BatchPredictor`."""

    def __init__(
        self,
        model_definition: Callable[[], Any] | None = None,
        preprocessor: Preprocessor | None = None,
        model_weights: list[Any] | None = None,
        use_gpu: bool = False,
        *,
        model: keras.Model | None = None,
    ) -> None:
        """Takes `model`, as in Ray 2.4, or its builder and weights, as in Ray 2.0."""
        super().__init__(preprocessor)
        if model is None:
            if model_definition is None:
                raise TypeError("TensorflowPredictor needs `model`, or use its from_checkpoint.")
            model = model_definition()
        if model_weights is not None:
            model.set_weights(model_weights)
        self._model = model
        self.use_gpu = use_gpu

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        model_definition: keras.Model | Callable[[], keras.Model] | None = None,
        use_gpu: bool = False,
    ) -> TensorflowPredictor:
        saved = TensorflowCheckpoint.from_checkpoint(checkpoint)
        model, preprocessor = saved.get_model(model_definition), saved.get_preprocessor()
        predictor = cls(model=model, preprocessor=preprocessor, use_gpu=use_gpu)
        predictor._scalar_outputs = saved.has_scalar_outputs
        return predictor

    def call_model(self, inputs: Any) -> Any:
        import tensorflow as tf

        with tf.device("GPU:0") if self.use_gpu else contextlib.nullcontext():
            return self._model(inputs)

    def _to_tensor(self, array: NDArray[Any], dtype: Any) -> Any:
        import tensorflow as tf

        return tf.convert_to_tensor(array, dtype=dtype)


class TorchPredictor(_TensorPredictor):
    """Applies a PyTorch module. Users call it, or give its class to `BatchPredictor`."""

    def __init__(
        self,
        model: torch.nn.Module,
        preprocessor: Preprocessor | None = None,
        use_gpu: bool = False,
    ) -> None:
        super().__init__(preprocessor)
        self.use_gpu = use_gpu
        self.device = "cuda" if use_gpu else "cpu"
        self.model = model.eval().to(self.device)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, model: torch.nn.Module | None = None, use_gpu: bool = False
    ) -> TorchPredictor:
        saved = TorchCheckpoint.from_checkpoint(checkpoint)
        return cls(saved.get_model(model), saved.get_preprocessor(), use_gpu)

    def call_model(self, inputs: Any) -> Any:
        import torch

        with torch.no_grad():
            return self.model(inputs)

    def _to_tensor(self, array: NDArray[Any], dtype: torch.dtype | None) -> torch.Tensor:
        import torch

        return torch.tensor(array, dtype=dtype, device=self.device)


class XGBoostPredictor(Predictor):
    """Applies a booster. Users call it, or give its class to `BatchPredictor`."""

    def __init__(self, model: xgboost.Booster, preprocessor: Preprocessor | None = None) -> None:
        super().__init__(preprocessor)
        self.model = model

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> XGBoostPredictor:
        saved = XGBoostCheckpoint.from_checkpoint(checkpoint)
        return cls(saved.get_model(), saved.get_preprocessor())

    def predict(
        self, data: Batch, feature_columns: list[Any] | None = None, **kwargs: Any
    ) -> Batch:
        return super().predict(data, feature_columns=feature_columns, **kwargs)

    def _predict_pandas(
        self,
        data: pd.DataFrame,
        feature_columns: list[Any] | None = None,
        dmatrix_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> pd.DataFrame:
        import xgboost

        if len(data.columns) == 1 and len(data) and np.ndim(data.iloc[0, 0]):
            array = np.stack(data.iloc[:, 0].tolist())
            features = array[:, feature_columns] if feature_columns else array
        else:
            features = data[feature_columns] if feature_columns else data
        output = self.model.predict(xgboost.DMatrix(features, **dmatrix_kwargs or {}), **kwargs)
        if output.ndim == 1 or output.shape[1] == 1:
            return pd.DataFrame({"predictions": output.reshape(-1)})
        return pd.DataFrame(output).add_prefix("predictions_")
