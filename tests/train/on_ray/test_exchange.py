"""What a step sends to the other ranks, and when."""

import pytest

from tests.train.on_ray import kinds
from tests.train.on_ray.comparing import assert_same_result

# Notes each sum in `events`, on the workers. `look` says what to add to the note of a wait.
SPY = """
from glue_ray_magics.train.core.links import Links
from unittest import mock
events, sent = [], []
def spied(look=lambda: None):
    start, add, gather = Links.start_sum, Links.sum_with_tally, Links.gather_all
    def start_sum(links, *given):
        events.append("start")
        wait = start(links, *given)
        return lambda: (events.append(("wait", look())), wait())[1]
    def sum_with_tally(links, *given):
        events.append("sum")
        return add(links, *given)
    def gather_all(links, purpose, value):
        events.append(purpose)
        sent.append(links.sent_bytes)
        return gather(links, purpose, value)
    return mock.patch.multiple(
        Links, start_sum=start_sum, sum_with_tally=sum_with_tally, gather_all=gather_all
    )
"""
# Its two large kernels close a bucket each, and the first layer's weights make a third.
WIDE = """
layers = [keras.layers.Dense(750, "tanh"), {}, keras.layers.Dense(750, "tanh")]
layers += [keras.layers.Dense(750, "tanh"), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,)), *layers])
del layers
model.compile(keras.optimizers.SGD(1e-4, momentum=0.5), "mse", metrics=["mae"])
"""
FIT = "history = model.fit(x, y, batch_size=16, shuffle=False, verbose=0)\n"


@pytest.fixture
def through_sockets(shell):
    shell.run("%%distributed\nos.environ['GLUE_RAY_SHARED_MEMORY'] = '0'")
    yield
    shell.run("%%distributed\ndel os.environ['GLUE_RAY_SHARED_MEMORY']")


def spy_on(shell, cell, look=""):
    indented = "".join(f"    {line}\n" for line in cell.splitlines())
    outcome = shell.run(f"%%distributed\n{SPY}with spied({look}):\n{indented}")
    assert "alone" not in outcome.err
    return shell["events"]


def test_buckets_give_one_processs_result(either_keras, through_sockets):
    assert_same_result(either_keras, WIDE.format("keras.layers.BatchNormalization()") + FIT)


def test_buckets_leave_during_the_backward_pass_and_are_applied_as_they_come(
    shell, through_sockets
):
    marker = """
@tf.custom_gradient
def marked(rows):
    def backward(upstream):
        note = lambda values: (events.append("backward"), values)[1]
        return tf.reshape(tf.numpy_function(note, [upstream], tf.float32, False), (-1, 750))
    return tf.identity(rows), backward
"""
    cell = marker + WIDE.format("keras.layers.Activation(marked)") + FIT
    events = spy_on(shell, cell, look="lambda: float(model.layers[-1].bias[0])")
    *before, (_, first), (_, second), (_, third) = events[-7:]
    assert before == ["start", "start", "backward", "start"]
    assert first != second == third  # The last layer is in the first bucket.


def test_metrics_travel_with_the_gradients(either_keras):
    compiled = '"adam", "mse", metrics=["mae", keras.metrics.RootMeanSquaredError()]'
    cell = kinds.DENSE.format("") + f"model.compile({compiled})\n" + FIT
    events = spy_on(either_keras, f"{cell}events.clear()\n{FIT}")
    assert events == ["fit", *["sum"] * 4]


def test_an_embeddings_gradient_travels_as_the_rows_that_were_used(either_keras, through_sockets):
    cell = """
layers = [keras.layers.Embedding(50_000, 16), keras.layers.Flatten(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("sgd", "mse")
model.fit((abs(x) * 9000).astype(int), y, batch_size=16, verbose=0)
"""
    spy_on(either_keras, cell)
    before, after = either_keras["sent"][-2:]
    rows = 8 * 4 * 16 * 4  # bytes: this rank's rows, their words, a word's numbers
    assert rows < after - before < 2 * rows


@pytest.mark.parametrize(
    "either_keras", [pytest.param("keras2", marks=pytest.mark.soak), "keras3"], indirect=True
)
def test_jit_compile_compiles_and_gives_one_processs_result(either_keras):
    # Under XLA, Keras 2's dropout does not follow its seed in one process either.
    middle = "keras.layers.Dropout(0.5), " * (either_keras["keras"].__name__ == "keras")
    cell = kinds.dense('"adam", "mse", jit_compile=True', middle).replace("=21", "=16")
    assert_same_result(either_keras, cell)
    either_keras.run("""
        %%distributed
        from tensorflow.python.eager import context
        model.compile("sgd", "mse", jit_compile=True)
        context.enable_run_metadata()
        model.fit(x, y, verbose=0)
        graphs = context.export_run_metadata().function_graphs
        context.disable_run_metadata()
        plans = [{n.op for part in each.partition_graphs for n in part.node} for each in graphs]
        del graphs, context
    """)
    (plan,) = {frozenset(plan) for plan in either_keras["plans"] if "PyFunc" in plan}
    assert "_XlaRun" in plan
    assert not any("MatMul" in operation for operation in plan)


COMPILED_LOOP = (
    kinds.DENSE.format("")
    + """
optimizer, seeds = keras.optimizers.Adam(0.05), tf.Variable([1, 2])
@tf.function(jit_compile=True)
def step(rows, labels, scale=1.0):
    with tf.GradientTape() as tape:
        rows *= tf.random.stateless_uniform(tf.shape(rows), seeds.assign_add([1, 0]))
        loss = scale * tf.reduce_mean((model(rows)[:, 0] - labels) ** 2)
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
data = x.astype("float32"), y.astype("float32")
batches = zip(*(np.split(each, [21, 42, 63]) for each in data))
for rows, labels in shard(data, batch_size=21) if "shard" in globals() else batches:
    step(rows, labels, scale=0.5)
del batches
"""
)
COMPILED_STEP = kinds.DIVIDED["a step with its own mean"].replace(
    "    def train_step", "    @tf.function(jit_compile=True)\n    def train_step"
)


@pytest.mark.soak
def test_so_does_a_compiled_function_of_ones_own(shell):
    assert_same_result(shell, COMPILED_LOOP, says="averaged over")
    assert_same_result(shell, COMPILED_STEP)


def test_steps_per_execution_calls_callbacks_as_one_process_does(either_keras):
    noting = """
seen = []
note = lambda step, logs: seen.append([step, logs["loss"]])
noting = keras.callbacks.LambdaCallback()
noting.on_train_batch_end = note
"""
    fit = kinds.dense('"sgd", "mse", steps_per_execution=3', more=", callbacks=[noting]")
    assert_same_result(either_keras, noting + fit.replace("=21", "=8") + 'extra = {"seen": seen}')
    assert len(either_keras["seen"]) == 6


def test_row_numbers_that_are_read_ahead_outlast_a_validation(either_keras):
    more = ", steps_per_epoch=5, validation_data=(x[:40], y[:40])"
    cell = kinds.dense(more=more).replace("=21", "=4").replace("epochs=2", "epochs=3")
    assert_same_result(either_keras, cell)
