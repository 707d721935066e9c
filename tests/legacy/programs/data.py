"""Preprocessors, and Dataset's old methods and defaults."""

import numpy as np
import pandas as pd
import ray
from ray.data import ActorPoolStrategy, Preprocessor
from ray.data.preprocessors import BatchMapper, Chain, Concatenator, StandardScaler


class Centre(Preprocessor):
    def __init__(self, column):
        self.column = column

    def _fit(self, dataset):
        self.stats_ = {"mean": dataset.mean(self.column)}
        return self

    def _transform_pandas(self, df):
        return df.assign(**{self.column: df[self.column] - self.stats_["mean"]})


class AddOne:
    def __call__(self, df: pd.DataFrame):
        df["a"] += 1
        return df


def double_b(df):
    df["b"] *= 2
    return df


def rows(dataset):
    listed = [{k: np.asarray(v).tolist() for k, v in row.items()} for row in dataset.take_all()]
    return sorted(listed, key=lambda row: str(sorted(row.items())))


def main():
    values = {}
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0, 6.0], "b": [4, 3, 2, 1], "label": [0, 1, 0, 1]})
    data = ray.data.from_pandas(frame)

    chain = Chain(
        StandardScaler(["a"]),
        BatchMapper(double_b, batch_format="pandas"),
        Concatenator(exclude=["label"], dtype=np.float32),
    )
    values["chain"] = rows(chain.fit_transform(data))
    batch = chain.transform_batch(frame.drop(columns="label"))
    values["chain on a batch"] = [list(batch), np.stack(batch["concat_out"]).tolist()]
    values["dtype"] = str(batch["concat_out"][0].dtype)
    values["include"] = rows(Concatenator("x", include=["b", "a"]).transform(data))
    values["everything"] = rows(Concatenator().transform(data))
    negate = BatchMapper(lambda arrays: {"a": -arrays["a"]}, batch_format="numpy")
    values["numpy mapper"] = rows(negate.transform(data))
    values["own preprocessor"] = rows(Centre("a").fit_transform(data))

    values["frame by default"] = rows(data.map_batches(lambda df: df.drop(columns=["a", "b"])))
    values["actors"] = rows(data.map_batches(AddOne, compute="actors"))
    values["pool"] = rows(data.map(lambda row: {"a": row["a"]}, compute=ActorPoolStrategy(1, 2)))

    table = ray.data.range_table(6, parallelism=2)
    values["range_table"] = [rows(table), table.num_blocks()]
    values["executed"] = table.fully_executed().is_fully_executed()
    sizes = table.iter_batches(batch_size=4, prefetch_blocks=0, batch_format="pandas")
    values["prefetch_blocks"] = [len(batch) for batch in sizes]
    pipeline = table.repeat(2).map_batches(lambda df: df * 10)
    values["epochs"] = [
        sorted(pd.concat(epoch.iter_batches(batch_size=4))["value"].tolist())
        for epoch in pipeline.iter_epochs()
    ]
    values["window"] = rows(table.window(blocks_per_window=1))
    return values
