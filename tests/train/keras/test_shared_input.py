"""Loading on every rank gives the batches of one process. The ranks are threads here."""

import collections
import contextlib
import random
import sys
import textwrap
import threading
import types

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

from glue_ray_magics.train.core.rank import Rank
from glue_ray_magics.train.data import shared_reader
from glue_ray_magics.train.data.loading import Answer
from glue_ray_magics.train.keras import pipelines, sequences
from glue_ray_magics.train.keras.shared_input import SharedInput

pytestmark = pytest.mark.no_ray

IMPORTS = "import random, threading, time, numpy as np, tensorflow as tf\n"


class Group:
    """Three ranks. Each has a namespace in which `source` has run, and left `data`."""

    def __init__(self, source, keras=keras3):
        peers = [lambda key, value, to=to: self.deliver(to, key, value) for to in range(3)]
        self.ranks = [Rank(slot, peers) for slot in range(3)]
        self.delivered = collections.Counter()  # batches, by the slot that loaded them
        self.silent = set()
        self._source, self._keras = IMPORTS + textwrap.dedent(source), keras
        self.names = [self.run_source(rank) for rank in (2, 1, 0)][::-1]

    def run_source(self, rank):
        self._keras.utils.set_random_seed(1)
        names = {"__name__": "__main__", "keras": self._keras, "rank": rank}
        exec(self._source, names)
        return names

    def deliver(self, to, key, value):
        if isinstance(value, Answer):
            if value.slot in self.silent:
                return
            self.delivered[value.slot] += len(value.batches)
        self.ranks[to].mailbox.put(key, value)

    @contextlib.contextmanager
    def sharing(self):
        with contextlib.ExitStack() as stack:
            self.inputs = [SharedInput(r, n) for r, n in zip(self.ranks, self.names)]
            for each in self.inputs:
                stack.callback(each.close)
            shared = [i.share("train", n["data"]) for i, n in zip(self.inputs, self.names)]
            yield shared[0]
            self.inputs[0].mention_obstacle()

    @property
    def said(self):
        return " ".join(event.text for event in self.ranks[0].outbox.poll({}, 0))


@pytest.fixture(autouse=True)
def eager_to_share(monkeypatch):
    """However quick the loading is, and however busy the machine."""
    monkeypatch.setattr(shared_reader.SharedReader, "_is_slow", True)
    monkeypatch.setattr(shared_reader, "_JOB_SECONDS", 0)
    monkeypatch.setattr(shared_reader, "_OVERHEAD", 1e9)
    monkeypatch.setattr(shared_reader, "_SLOWEST_MARK", 1e9)
    monkeypatch.setattr(shared_reader, "PATIENCE_SECONDS", 20)
    invite = shared_reader.SharedReader._invite

    def invite_and_wait(reader, sharing):
        # Otherwise rank 0 may finish a short pass before the others are ready.
        invite(reader, sharing)
        while sharing.digest is not None and reader._sharing is sharing:
            heard = {*sharing.ready, *sharing.unable, *reader._refused, *reader._rank.lost}
            if heard >= sharing.offered:
                break
            reader._read_answers(sharing, sharing.ticket, 0.1)

    monkeypatch.setattr(shared_reader.SharedReader, "_invite", invite_and_wait)


def sequence(body, setup="", more=""):
    return f"""
{setup}
class Rows(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.order, self.calls, self.lock = np.arange(96), 0, threading.Lock()
        self.random = np.random.default_rng(0)
    def __len__(self):
        return 24
    def __getitem__(self, n):
        with self.lock:
            x = self.order[4 * n : 4 * n + 4, None] * 1.0
        {body}
        return x, x
    def on_epoch_end(self):
        np.random.shuffle(self.order)
        {more}
data = Rows()
"""


def read_sequence(data, reader=None, each=lambda step: None):
    rows = []
    for _ in range(2):
        order = iter(range(len(data)))
        loaded = (
            sequences.batches_of(data, order, reader) if reader else map(data.__getitem__, order)
        )
        for batch in loaded:
            rows += batch[0][:, 0].tolist()
            each(len(rows) // 4)
        data.on_epoch_end()
    return rows


def assert_reads_alike(group, each=lambda step: None):
    alone = group.run_source(0)
    wanted = read_sequence(alone["data"]), np.random.random(), random.random()
    group.names[0] = group.run_source(0)
    with group.sharing() as data:
        reader = group.inputs[0]._reader("train", data, sequences.opener, sequences.AHEAD)
        assert (read_sequence(data, reader, each), np.random.random(), random.random()) == wanted
    assert data.calls == alone["data"].calls


@pytest.mark.parametrize("keras", [tf_keras, keras3], ids=["keras2", "keras3"])
def test_keras_gets_a_sequences_batches_in_its_own_order(keras):
    def fit(data):
        seen = []

        class Spy(keras.Sequential):
            def train_step(self, batch):
                seen.append(batch[0].numpy()[:, 0].tolist())
                return {}

        model = Spy([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(run_eagerly=True)
        keras.utils.set_random_seed(2)
        model.fit(data, epochs=2, verbose=0)
        return seen

    group = Group(sequence("pass"), keras)
    with group.sharing() as data:
        assert fit(data) == fit(group.run_source(0)["data"])
    assert min(group.delivered[1], group.delivered[2]) > 0


@pytest.mark.parametrize(
    "source",
    [
        sequence("x += shift", "shift = 0", "global shift; shift += 100"),
        sequence("x += table[n] + rank", "table = np.arange(1e5) + rank"),
        sequence("x += table[n]", "table = np.arange(1e5)", "np.random.shuffle(table)"),
        sequence("x += np.random.default_rng([7, n]).random()"),
    ],
    ids=["a global", "ranks differ", "a large array changes", "a seed for each batch"],
)
def test_the_others_load_from_rank_0s_state(source):
    group = Group(source)
    assert_reads_alike(group)
    assert min(group.delivered[1], group.delivered[2]) >= 10
    assert group.names[1]["data"].order.tolist() == list(range(96))
    assert not group.said


@pytest.mark.parametrize(
    ("body", "setup", "words"),
    [
        ("self.calls += 1", "", "changes its state"),
        ("x += np.random.random()", "", "draws random numbers"),
        ("x += random.random()", "", "draws random numbers"),
        ("x += self.random.random()", "", "changes its state"),
        ("seen.append(n); x += len(seen)", "seen = []", "changes its state"),
        ("x += next(numbers)", "numbers = (n for n in range(999))", "uses a generator"),
        ("x += shift.numpy()", "shift = tf.Variable(1.0)", "uses a ResourceVariable"),
        ("table[n + 1] += 1; x += table[n + 1]", "table = np.zeros(10**5)", "read-only"),
    ],
)
def test_rank_0_loads_what_depends_on_the_order_of_loading(body, setup, words):
    group = Group(sequence(body, setup))
    assert_reads_alike(group)
    assert not group.delivered.total()
    assert words in group.said


@pytest.mark.parametrize("batch", [10, 11, 12])
def test_also_if_only_one_batch_changes_something(batch):
    group = Group(sequence(f"if n == {batch}: self.calls += 1\n        x += self.calls"))
    assert_reads_alike(group)
    assert group.delivered.total()


def test_or_if_the_state_is_in_a_module_of_the_users(tmp_path, monkeypatch):
    module = types.ModuleType("tally")
    module.__file__ = str(tmp_path / "tally.py")
    monkeypatch.setitem(sys.modules, "tally", module)
    group = Group(sequence("tally.count += 1", "import tally; tally.count = 0"))
    assert_reads_alike(group)
    assert module.count == 48


def test_a_rank_whose_batch_differs_loads_nothing_and_is_named():
    group = Group(sequence("x += threading.current_thread().name != 'MainThread'"))
    assert_reads_alike(group)
    assert not group.delivered.total()
    assert "came out differently" in group.said


@pytest.mark.parametrize("fault", ["lost", "silent", "failing"])
def test_rank_0_loads_what_another_does_not_deliver(fault, monkeypatch):
    fails = "assert n % 5 != 4 or threading.current_thread().name == 'MainThread'"
    group = Group(sequence(fails if fault == "failing" else "pass"))

    def each(step):
        if step == 32 and fault != "failing":
            group.silent.add(1)
            monkeypatch.setattr(
                shared_reader, "PATIENCE_SECONDS", 0.1 if fault == "silent" else 1e9
            )
        if step == 32 and fault == "lost":
            threading.Timer(0.3, group.ranks[0].lost.add, [1]).start()

    assert_reads_alike(group, each)
    assert group.delivered[1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
        for n in range(100):
            path = folder / "images" / str(n % 2) / f"{n}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((2 + n % 3, 4), n, "uint8")).save(path)
            example = tf.train.Example()
            example.features.feature["png"].bytes_list.value.append(path.read_bytes())
            writer.write(example.SerializeToString())
    return folder


PARTS = """
columns = {"x": np.arange(100.0), "name": list(map(str, range(100)))}
rows = tf.data.Dataset.from_tensor_slices(columns)
def slow(row):
    return tf.numpy_function(lambda x: x * scale, [row["x"]], tf.float64), row["name"]
def eager(row):
    return tf.py_function(lambda x: x * scale, [row["x"]], tf.float64)
def parse(record):
    return tf.io.parse_single_example(record, {"png": tf.io.FixedLenFeature([], tf.string)})
scale, shift = 2, tf.Variable(1.0, dtype="float64")
records = tf.data.TFRecordDataset("rows.tfrecord").map(parse)
images = lambda: keras.utils.image_dataset_from_directory("images", batch_size=8, image_size=(3, 3))
"""


def read_pipeline(dataset, names):
    passes = []
    for _ in range(2):
        iter(dataset)  # Keras makes iterators that it never reads, and each moves a shuffle on.
        passes.append([[t.numpy().tolist() for t in tf.nest.flatten(each)] for each in dataset])
        names["scale"] += 1
        names["shift"].assign_add(1)
    return passes


def assert_same_elements(pipeline, keras=keras3):
    group = Group(f"{PARTS}data = {pipeline}", keras)
    alone = group.run_source(0)
    wanted = read_pipeline(alone["data"], alone), read_pipeline(alone["data"], alone)
    names = group.names[0] = group.run_source(0)
    with group.sharing() as data:
        assert data.element_spec == alone["data"].element_spec
        assert data.cardinality() == alone["data"].cardinality()
        assert read_pipeline(data, names) == wanted[0]
    # The user's pipeline goes on from there, with its shuffles and its cache.
    assert read_pipeline(names["data"], names) == wanted[1]
    return group


@pytest.mark.parametrize(
    ("pipeline", "keras"),
    [
        ("rows.shuffle(50).map(slow).batch(8).prefetch(2)", keras3),
        ("rows.map(eager, 3).cache().shuffle(20).batch(8).map(lambda x: x + shift)", keras3),
        ("rows.batch(7).map(slow).repeat().take(40)", keras3),
        ("records.map(lambda r: tf.io.decode_png(r['png']), -1).padded_batch(8)", keras3),
        ("images()", tf_keras),
        ("images().map(lambda x, y: (x + tf.random.uniform([]), y))", keras3),
        ("rows.map(lambda r: slow(r)[0] + tf.strings.to_number(tf.strings.regex_replace("
         "r['name'], '^.3$', 'x'), tf.float64)).ignore_errors().batch(8)", keras3),
    ],
)  # fmt: skip
def test_a_pipeline_gives_its_own_elements(pipeline, keras, files, monkeypatch):
    monkeypatch.chdir(files)
    group = assert_same_elements(pipeline, keras)
    assert group.delivered.total()


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [
        ("rows.map(lambda r: slow(r)[0] + tf.random.uniform([], dtype='float64'))", "seeded"),
        ("rows.map(lambda r: slow(r)[0] + shift)", "a variable"),
        ("tf.data.Dataset.from_generator(lambda: rows, output_signature=rows.element_spec)"
         ".map(slow)", "generator"),
        ("rows.map(lambda r: tf.numpy_function(np.random.normal, [r['x']], tf.float64)).take(90)",
         "draws random numbers"),
        ("rows.map(lambda r: r['x'] + 1)", ""),
    ],
)  # fmt: skip
def test_rank_0_runs_a_map_that_cannot_be_shared_or_is_cheap(pipeline, words, files, monkeypatch):
    monkeypatch.chdir(files)
    group = assert_same_elements(f"{pipeline}.batch(8)")
    assert not group.delivered.total()
    said = group.said
    assert words in said if words else not said


def test_a_pipeline_that_has_travelled_is_shared_too():
    group = Group(f"{PARTS.split('records =')[0]}data = rows.map(slow).batch(8)")
    sent = group.names[0]["data"]
    group.names[0]["data"] = pipelines.rebuild(pipelines.portable(sent), sent.element_spec)
    with group.sharing() as data:
        assert np.concatenate([x for x, _ in data]).tolist() == list(range(0, 200, 2))
    assert group.delivered.total()


def test_a_missing_file_gives_its_own_error(files):
    group = Group(f"""
        paths = [f"{files}/images/0/{{n}}.png" for n in [*range(0, 100, 2), 1]]
        data = tf.data.Dataset.from_tensor_slices(paths).map(tf.io.read_file).batch(5)
    """)
    batches = []
    with group.sharing() as data, pytest.raises(tf.errors.NotFoundError, match=r"0/1\.png"):
        batches.extend(data)
    assert len(batches) == 10
