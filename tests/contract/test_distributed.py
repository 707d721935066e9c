"""`%%distributed` through a real kernel."""

import pytest

# tests/backends/jobs/test_namespaces.py trains on a job's session.
pytestmark = [pytest.mark.not_on("memory"), pytest.mark.soak_on("jobs")]

TRAIN = """%%distributed
model = tf.keras.Sequential([tf.keras.layers.Dense(8, "relu"), tf.keras.layers.Dense(1)])
model.compile("adam", "mse")
history = model.fit(x, y, batch_size=128, epochs=5)
"""


@pytest.fixture
def data(session):
    session.run(
        "import numpy as np, tensorflow as tf\n"
        "x = np.random.default_rng(0).normal(size=(1024, 4)); y = x.sum(axis=1)"
    )
    return session


def test_a_cell_trains_on_two_nodes_under_one_panel(data):
    result = data.run(
        TRAIN + "print(ray.get_runtime_context().get_node_id(), model.get_weights()[1].tolist())"
    )
    chief, other = (line.removeprefix("[rank 1] ") for line in result.stdout.splitlines()[-2:])
    assert chief.split()[0] != other.split()[0]
    assert chief.split()[1:] == other.split()[1:]
    assert result.stderr == ""

    (panel,) = result.displays
    assert panel["text/plain"].startswith("Epoch 5/5 - step 8/8 - ")
    assert "samples/s" in panel["text/plain"]
    assert "rank 1: done" in panel["text/plain"]
    assert 'alt="loss by epoch"' in panel["text/html"]

    losses = data.evaluate("history.history['loss']")
    assert losses[-1] < losses[0]
    assert data.evaluate("model.predict(x, verbose=0).shape") == (1024, 1)


def test_a_model_is_pulled_and_pushed_with_its_optimizer(data):
    data.run("""%%distributed
class Net(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.out = tf.keras.layers.Dense(1)
    def call(self, x):
        return self.out(x)
net = Net()
net.compile("adam", "mse")
net.fit(x, y, batch_size=128, verbose=0)
""")
    there = data.evaluate("net.get_weights()[0].tolist()")
    data.run("%pull net x y")
    here = data.run("%%local\nprint(net.get_weights()[0].tolist())").stdout
    assert here.strip() == str(there)
    data.run("%%local\nnet.fit(x, y, batch_size=128, verbose=0)")
    data.run("%push net")
    assert data.evaluate("int(net.optimizer.iterations)") == 16


@pytest.mark.full
def test_pulling_a_trainers_model_brings_no_ray_to_the_notebook(data):
    data.run("""
from glue_ray_magics.train import TFTrainer
def line(config):
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model
trainer = TFTrainer(line, lambda config: ((x, y), None), {"batch_size": 256})
trainer.train()
trained = trainer.get_model()
trainer.shutdown()
""")
    assert not data.run("%pull trained").stderr
    look = "%%local\nimport sys\nprint(int(trained.optimizer.iterations), 'ray' in sys.modules)"
    assert data.run(look).stdout == "4 False\n"


def test_plots_and_values_show_once(session):
    result = session.run(
        "%%distributed\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()\nrank + 7"
    )
    assert result.value == "7"
    assert ["image/png" in display for display in result.displays] == [True]


@pytest.mark.parametrize(
    ("code", "value"), [("'é'; 7 ;  # quiet", None), ("max(\n7, 8);", None), ("1; 7  # ;", "7")]
)
def test_a_last_semicolon_hides_the_value(session, code, value):
    assert session.run(f"%%distributed\n{code}").value == value


def test_an_error_shows_the_ranks_own_line(session):
    result = session.fail(
        "%%distributed\nimport time\ntime.sleep(0.1 * (1 - rank))\n1 / (1 - rank)"
    )
    assert result.evalue == "ZeroDivisionError on rank 1: division by zero"
    assert "line 4" in result.traceback
    assert "1 / (1 - rank)" in result.traceback
    assert result.traceback.count("File ") == 1


def test_an_interrupt_leaves_the_model_and_its_history(data):
    running = data.start(TRAIN.replace("epochs=5", "epochs=10**6"))
    data.wait_for(lambda: "by epoch" in running.text, result=running)
    assert " left" in running.text
    data.interrupt()
    assert data.finish(running).ename == "KeyboardInterrupt"
    assert "interrupted" in running.displays[0]["text/plain"]
    steps = data.evaluate("int(model.optimizer.iterations)")
    assert 0 <= steps - 8 * data.evaluate("len(model.history.epoch)") <= 8
    assert data.run("%%distributed\nint(model.optimizer.iterations)").value == str(steps)


@pytest.mark.full
def test_another_shape_restarts_the_group_and_names_what_is_lost(session):
    session.run("%%distributed\nkept, stream = 1, (n for n in [])")
    assert "restart" not in session.run("%%distributed --workers 2\npass").text
    result = session.run(
        "%%distributed --workers 1 --cpus 2\nworld_size, kept, os.environ['TF_NUM_INTRAOP_THREADS']"
    )
    assert result.value == "(1, 1, '2')"
    assert "stream" in result.stderr
    assert session.fail("%%distributed --gpus 64\npass").ename == "ResourceError"
