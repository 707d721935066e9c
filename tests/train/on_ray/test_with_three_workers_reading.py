"""Three workers load each kind of input, and train on each row once per epoch."""

import collections

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from tests.train.on_ray.comparing import assert_same_result
from tests.train.on_ray.test_results import SPY

pytestmark = pytest.mark.full

THREE = "--workers 3"
ROWS = 203
INPUTS = f"""
ids = np.arange({ROWS}.0)[:, None]
table = pd.DataFrame({{"id": ids[:, 0], "y": 1.0}})
def sleepy(rows):
    time.sleep(0.002 * len(rows))
    return rows
def slow(row):
    return (tf.ensure_shape(tf.numpy_function(sleepy, [row], row.dtype), [1]),) * 2
def decoded(png):
    return (tf.image.resize(tf.io.decode_png(png, 1), (1, 1), "nearest")[0, 0],) * 2
class Rows(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.order = np.arange(len(ids))
    def __len__(self):
        return 21
    def __getitem__(self, n):
        return (sleepy(ids[self.order[10 * n : 10 * n + 10]]),) * 2
    def on_epoch_end(self):
        np.random.shuffle(self.order)
def images():
    found = keras.utils.image_dataset_from_directory(
        "images", color_mode="grayscale", batch_size=10, image_size=(1, 1)
    )
    return found.map(lambda image, label: (image[:, 0, 0], label))
"""
# Rank 0 does not wait for the others to be ready, so the fit goes on until they have all loaded.
WATCH = """
from unittest import mock
from glue_ray_magics.train.data.loading import Loader
def do(loader, job, stock=Loader._do, name=f"loaded/{rank}"):
    open(name, "w").close()
    return stock(loader, job)
def stop(epoch, logs):
    spy.stop_training = epoch > 0 and len(os.listdir("loaded")) >= helpers
until = keras.callbacks.LambdaCallback(on_epoch_end=stop)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    (folder / "images" / "one").mkdir(parents=True)
    (folder / "table").mkdir()
    for part, rows in enumerate(np.array_split(np.arange(ROWS), 4)):
        pd.DataFrame({"id": rows, "y": 1.0}).to_parquet(folder / "table" / f"{part}.parquet")
        with tf.io.TFRecordWriter(str(folder / f"{part}.tfrecord")) as writer:
            for row in rows:
                path = folder / "images" / "one" / f"{row}.png"
                Image.fromarray(np.full((400, 400), row, "uint8")).save(path)
                writer.write(path.read_bytes())
    return folder


KINDS = {
    "a Sequence": ("Rows()", "keras2", 2),
    "a PyDataset": ("Rows()", "keras3", 2),
    "a mapped pipeline": (
        "tf.data.Dataset.from_tensor_slices(ids).shuffle(99).map(slow).batch(10)",
        "keras2",
        2,
    ),
    "TFRecord files": (
        "tf.data.Dataset.list_files('*.tfrecord').interleave(tf.data.TFRecordDataset)"
        ".map(decoded).batch(10)",
        "keras3",
        2,
    ),
    "a folder of images": ("images()", "keras2", 2),
    "Keras 3's folder of images": ("images()", "keras3", 2),
    "Parquet": ("shard(os.path.abspath('table'), label='y', batch_size=10)", "keras2", 0),
    "a Ray dataset": (
        "shard(ray.data.from_pandas([table[:7], table[7:]]), label='y', batch_size=10)",
        "keras3",
        0,
    ),
    "arrays": ("ids, ids, 10", "keras2", 0),
    "a generator": (
        "((ids[n : n + 10],) * 2 for _ in range(9) for n in range(0, len(ids), 10)), "
        "steps_per_epoch=21",
        "keras2",
        0,
    ),
}


@pytest.mark.parametrize(
    ("data", "either_keras", "helpers"), KINDS.values(), ids=KINDS, indirect=["either_keras"]
)
def test_no_row_is_missed_or_doubled(either_keras, data, helpers, files, tmp_path):
    shell = either_keras
    for path in files.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "loaded").mkdir()
    shell.run(f"{INPUTS}\nhelpers = {helpers}")
    shell.run(
        f"%%distributed {THREE}\n{SPY}{WATCH}with mock.patch.object(Loader, '_do', do):\n"
        f"    spy.fit({data}, epochs=40, callbacks=[mark, until], verbose=0)"
    )
    epochs = collections.defaultdict(list)
    for seen in shell.on_ranks("seen", THREE):
        assert any(seen)
        for position, row in enumerate(seen):
            if row is not None:
                epochs[seen[:position].count(None)].append(row)
    assert 2 <= len(epochs) < 40
    assert all(sorted(rows) == list(range(ROWS)) for rows in epochs.values())


FIT = """
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.1), "mae")
history = model.fit({0}, validation_data={0}, epochs=2, verbose=0)
extra = {{"next": np.random.random()}}
"""


@pytest.mark.parametrize(
    ("data", "either_keras"),
    [
        ("Rows()", "keras2"),
        ("tf.data.Dataset.from_tensor_slices(ids).shuffle(99).map(slow).batch(10)", "keras3"),
    ],
    indirect=["either_keras"],
)
def test_a_seeded_fit_gives_one_processs_result(either_keras, data):
    assert_same_result(either_keras, FIT.format(data), setup=INPUTS, options=THREE)
