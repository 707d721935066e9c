"""Old programs through the real kernel, in one two-node session."""

import importlib.util
import json
import sys
from pathlib import Path

import boto3
import numpy as np
import pandas as pd
import pytest
from moto.server import ThreadedMotoServer

from tests.support.notebook import Notebook, wait_until

HERE = Path(__file__).parent
BUCKET = "air-example-data"
NOTICE = "Old Ray names are in use"

pytestmark = pytest.mark.full

IMPORTS = """
import os, pathlib, time
import pandas as pd
import ray.train
from ray import air, tune
from ray.air import session
from ray.train.data_parallel_trainer import DataParallelTrainer
"""

TODAYS_TRAINER = """
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer as TodaysTrainer

def todays_loop():
    with tempfile.TemporaryDirectory() as folder:
        metrics = {"workers": ray.train.get_context().get_world_size()}
        ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(folder))

import tempfile
todays = TodaysTrainer(todays_loop, scaling_config=ray.train.ScalingConfig(num_workers=1)).fit()
"""


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    client = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        region_name="us-east-1",
        aws_access_key_id="test",
        aws_secret_access_key="test",
    )
    client.create_bucket(Bucket=BUCKET, ACL="public-read")
    yield client
    server.stop()


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, s3):
    environment = {
        # Results go to ~/ray_results unless a program says otherwise.
        "HOME": tmp_path_factory.mktemp("home"),
        "TMPDIR": tmp_path_factory.mktemp("tmp"),
        "AWS_ENDPOINT_URL": s3.meta.endpoint_url,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with Notebook(tmp_path_factory.mktemp("legacy"), environment) as notebook:
        notebook.run("%number_of_workers 2\nimport ray")
        yield notebook


def assert_same(now, then, where="values"):
    if isinstance(then, dict):
        assert sorted(now) == sorted(then), where
        for key in then:
            assert_same(now[key], then[key], f"{where}[{key!r}]")
    elif isinstance(then, list):
        assert isinstance(now, list), f"{where}: {now} is not like {then}"
        assert len(now) == len(then), f"{where}: {now} is not like {then}"
        for index, pair in enumerate(zip(now, then)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(then, 1e-4) if isinstance(then, float) else then), where


def assert_todays_trainer_is_stock(kernel):
    output = kernel.run(TODAYS_TRAINER).text
    kinds = "[todays.metrics['workers'], type(todays) is ray.train.Result, type(todays.checkpoint)"
    assert kernel.evaluate(f"{kinds} is ray.train.Checkpoint]") == [1, True, True]
    return output


@pytest.mark.soak
def test_todays_trainer_then_old_names_then_todays_again(kernel):
    """This comes first, since the notice comes once in a session."""
    assert NOTICE not in assert_todays_trainer_is_stock(kernel)
    only_in_a_trial = kernel.run(
        "from ray import tune\n_ = tune.run(lambda _: tune.report(loss=1))"
    )
    assert only_in_a_trial.text.count(NOTICE) == 1
    old = kernel.run(f"""{IMPORTS}
def loop():
    session.report({{"rank": ray.train.get_context().get_world_rank()}})
result = DataParallelTrainer(loop, scaling_config=air.ScalingConfig(num_workers=1)).fit()
print(result.metrics["rank"], result.metrics["training_iteration"])
""")
    assert old.stdout == "0 1\n"
    assert len(old.text.splitlines()) <= 4, old.text
    assert_todays_trainer_is_stock(kernel)


@pytest.mark.parametrize(
    ("program", "needs"),
    [
        ("checkpoints", "ray"),
        ("data", "ray"),
        pytest.param("tune_functions", "ray", marks=pytest.mark.soak),
        ("train_session", "ray"),
        pytest.param("tune_trainer", "ray", marks=pytest.mark.soak),
        ("train_tensorflow", "tensorflow"),
        pytest.param("train_tensorflow_2_0", "tensorflow", marks=pytest.mark.soak),
        pytest.param("tune_keras", "tensorflow", marks=pytest.mark.soak),
        pytest.param("train_torch", "torch", marks=pytest.mark.soak),
        pytest.param("train_xgboost", "xgboost", marks=pytest.mark.soak),
    ],
)
def test_a_program_gives_what_it_gave_on_old_ray(kernel, program, needs):
    skip_without(needs)
    kernel.run((HERE / "programs" / f"{program}.py").read_text(encoding="utf-8"))
    values = json.loads(kernel.evaluate("json.dumps(main())", "import json"))
    assert_same(values, json.loads((HERE / "recorded" / f"{program}.json").read_text())["values"])


def skip_without(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


@pytest.mark.soak
def test_trials_are_one_table_and_nothing_is_cleared(kernel):
    result = kernel.run(f"""{IMPORTS}
def objective(config):
    if config["x"] == "<b>":
        raise KeyError("no such x")
    for step in range(2):
        time.sleep(0.6)
        tune.report(loss=config["x"] / (step + 1))
print("before")
grid = tune.Tuner(
    objective,
    param_space={{"x": tune.grid_search([3, "<b>"])}},
    tune_config=tune.TuneConfig(metric="loss", mode="min"),
).fit()
""")
    assert result.stdout.startswith("before\n")
    assert not result.of_type("clear_output")
    assert result.of_type("update_display_data")
    (table,) = result.displays
    assert "2 trials: 1 terminated, 1 error. Best loss: 1.5" in table["text/plain"]
    assert "KeyError: 'no such x'" in table["text/plain"]
    assert "<td>&lt;b&gt;</td>" in table["text/html"]


@pytest.mark.soak
def test_a_workers_exception_shows_in_full(kernel):
    result = kernel.fail(f"""{IMPORTS}
def faulty_loop():
    return 1 / 0
DataParallelTrainer(faulty_loop, scaling_config=air.ScalingConfig(num_workers=1)).fit()
""")
    assert result.ename == "TrainingFailedError"
    assert result.evalue == "Training failed: ZeroDivisionError: division by zero"
    assert "in faulty_loop" in result.traceback


def test_a_function_that_wants_a_dataframe_gets_numpys_types(kernel):
    kernel.run("""
import pandas as pd
data = ray.data.from_items([{"a": 1, "b": 2.0}])
old = data.map_batches(lambda df: pd.DataFrame({"kind": [str(df.values.dtype)]}))
todays = data.map_batches(lambda batch: {"kind": [type(batch).__name__]})
""")
    assert kernel.evaluate("old.take() + todays.take()") == [{"kind": "float64"}, {"kind": "dict"}]


@pytest.mark.soak
def test_a_failed_run_is_restored_and_workers_have_their_own_folders(kernel):
    kernel.fail(f"""{IMPORTS}
def fails_once():
    resumed = session.get_checkpoint()
    metrics = {{"folder": os.path.basename(os.getcwd()), "resumed": resumed is not None}}
    session.report(metrics, checkpoint=air.Checkpoint.from_dict({{"step": 1}}))
    assert resumed
DataParallelTrainer(
    fails_once,
    # One of today's configs may stand beside an old one.
    scaling_config=ray.train.ScalingConfig(num_workers=1),
    run_config=air.RunConfig("run", local_dir="restorable"),
).fit()
""")
    kernel.run("result = DataParallelTrainer.restore(os.path.abspath('restorable/run')).fit()")
    shown = "[result.metrics[name] for name in ('folder', 'resumed', 'training_iteration')]"
    assert kernel.evaluate(shown) == ["rank_0", True, 2]


@pytest.mark.soak
def test_an_interrupt_frees_the_cluster(kernel):
    running = kernel.start(f"""{IMPORTS}
def endless():
    print("training", flush=True)
    time.sleep(600)
DataParallelTrainer(endless, scaling_config=air.ScalingConfig(num_workers=1)).fit()
""")
    kernel.wait_for(lambda: "training" in running.stdout, result=running)
    kernel.interrupt()
    assert kernel.finish(running, 60).ename == "KeyboardInterrupt"
    all_free = "ray.available_resources()['CPU'] == ray.cluster_resources()['CPU']"
    wait_until(lambda: kernel.evaluate(all_free), what="the release of the trainer's CPUs")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.soak
def test_checkpoints_reach_a_folder_that_workers_do_not_see(kernel):
    # Trials work in folders of their own, so this path leads to the results only on the driver.
    kernel.run(f"""{IMPORTS}
def fails_once():
    resumed = session.get_checkpoint()
    step = resumed.to_dict()["step"] + 1 if resumed else 0
    seen = os.path.exists("/proc/self/cwd/unshared")
    session.report({{"seen": seen}}, checkpoint=air.Checkpoint.from_dict({{"step": step}}))
    assert resumed
result = DataParallelTrainer(
    fails_once,
    scaling_config=air.ScalingConfig(num_workers=1),
    run_config=air.RunConfig(
        local_dir="/proc/self/cwd/unshared", failure_config=air.FailureConfig(max_failures=1)
    ),
).fit()
""")
    assert kernel.evaluate("[result.metrics['seen'], result.checkpoint.to_dict()['step']]") == [
        False,
        1,
    ]
    assert len(list(kernel.cwd.glob("unshared/*/*/checkpoint_*/dict_checkpoint.pkl"))) == 2


@pytest.mark.soak
def test_streamed_data_and_results_on_s3(kernel, s3):
    kernel.run(f"""{IMPORTS}
from ray.data.preprocessors import BatchMapper
def epochs():
    for epoch in session.get_dataset_shard("train").iter_epochs(2):
        values = pd.concat(epoch.iter_batches())["value"]
        state = {{"rows": len(values), "negative": bool(values.max() < 0)}}
        session.report({{}}, checkpoint=air.Checkpoint.from_dict(state))
negate = BatchMapper(lambda df: -df - 1, "pandas")
streamed = air.DatasetConfig(
    use_stream_api=True, global_shuffle=True, per_epoch_preprocessor=negate
)
result = DataParallelTrainer(
    epochs,
    scaling_config=air.ScalingConfig(num_workers=2),
    datasets={{"train": ray.data.range_table(20, parallelism=2)}},
    dataset_config={{"train": streamed}},
    run_config=air.RunConfig("run", sync_config=tune.SyncConfig(upload_dir="s3://{BUCKET}/out")),
).fit()
state = air.Checkpoint.from_uri(result.checkpoint.uri).to_dict()
""")
    summary = "[result.metrics['training_iteration'], state['rows'], state['negative']]"
    assert kernel.evaluate(summary) == [2, 10, True]
    keys = [
        each["Key"] for each in s3.list_objects_v2(Bucket=BUCKET, Prefix="out/run/")["Contents"]
    ]
    assert sum(key.endswith("dict_checkpoint.pkl") for key in keys) == 2


@pytest.mark.soak
def test_batch_prediction_is_parallel_and_in_order(kernel):
    kernel.run(f"""{IMPORTS}
from ray.data.preprocessors import Concatenator
from ray.train.batch_predictor import BatchPredictor
def slow_sum(df):
    time.sleep(1 if df["concat_out"][0][0] == 0 else 0.3)
    return pd.DataFrame({{"sum": df["concat_out"].map(sum), "pid": os.getpid()}})
predictor = BatchPredictor.from_pandas_udf(slow_sum)
predictor.set_preprocessor(Concatenator())
rows = [pd.DataFrame({{"a": [a], "b": [10], "name": [str(a)]}}) for a in range(12)]
# As in Ray 2.0, these columns are chosen before the preprocessor joins them.
scored = predictor.predict(
    ray.data.from_pandas(rows), feature_columns=["a", "b"], keep_columns=["name"],
    batch_size=1, min_scoring_workers=2,
).to_pandas()
""")
    assert kernel.evaluate("scored['sum'].tolist()") == list(range(10, 22))
    assert kernel.evaluate("scored['name'].tolist()") == list(map(str, range(12)))
    assert kernel.evaluate("scored['pid'].nunique()") >= 2


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_the_air_starter_runs_unedited(kernel, s3, shared):
    rows = (shared / "data" / "breast_cancer.csv").read_bytes()
    s3.put_object(Bucket=BUCKET, Key="breast_cancer.csv", Body=rows, ACL="public-read")
    output = kernel.run((shared / "acceptance" / "air_tf_starter.py").read_text(), timeout=1400)
    assert len(output.text.splitlines()) < 100, output.text
    assert "AsGraphDefInternal" not in output.text
    assert kernel.evaluate("result.metrics['training_iteration']") == 50
    rates = kernel.evaluate("[each.config['train_loop_config']['lr'] for each in result_grid]")
    assert len(set(rates)) == 3
    predictions = kernel.evaluate(
        "[float(r['predictions']) for r in predicted_probabilities.take_all()]"
    )
    weights = kernel.evaluate("[w.tolist() for w in best_result.checkpoint.to_dict()['model']]")

    frame = pd.read_csv(shared / "data" / "breast_cancer.csv").drop(columns="target")
    scaled = ["mean radius", "mean texture"]
    train, expected = frame[:398][scaled], frame[398:].copy()
    expected[scaled] = (expected[scaled] - train.mean()) / train.std(ddof=0)
    expected = expected.to_numpy()
    for layer in range(3):
        expected = expected @ np.array(weights[2 * layer]) + weights[2 * layer + 1]
        expected = np.maximum(expected, 0) if layer < 2 else expected[:, 0]
    assert len(predictions) == 171
    np.testing.assert_allclose(predictions, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.soak
def test_ten_xgboost_workers_fit_on_two_nodes(kernel):
    skip_without("xgboost")
    kernel.run(f"""{IMPORTS}
from ray.train.xgboost import XGBoostTrainer
frame = pd.DataFrame({{"x": range(100), "y": [0] * 50 + [1] * 50}})
result = XGBoostTrainer(
    scaling_config=air.ScalingConfig(num_workers=10),
    label_column="y",
    params={{"objective": "binary:logistic", "eval_metric": "error"}},
    datasets={{"train": ray.data.from_pandas(frame)}},
    num_boost_round=3,
).fit()
""")
    assert kernel.evaluate("float(result.metrics['train-error'])") == 0
    assert kernel.evaluate("result.checkpoint.get_model().num_boosted_rounds()") == 3


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Ray's example exits on this Python")
@pytest.mark.soak
def test_rays_current_examples_are_stock_after_old_trainers(kernel, s3):
    frame = pd.DataFrame(np.random.default_rng(0).random((64, 101)))
    frame.columns = [*(f"x{index:03d}" for index in range(100)), "y"]
    s3.put_object(
        Bucket=BUCKET, Key="regression.csv", Body=frame.to_csv(index=False), ACL="public-read"
    )
    kernel.run("""
import os, ray.train
from ray import tune
from ray.train.examples.tf.tensorflow_regression_example import train_tensorflow_regression
from ray.tune.examples.custom_func_checkpointing import train_func
trained = train_tensorflow_regression(num_workers=2)
tuned = tune.Tuner(
    train_func,
    param_space={"width": 1, "height": 1},
    run_config=tune.RunConfig(stop={"training_iteration": 2}),
).fit()[0]
""")
    assert kernel.evaluate("type(trained) is ray.train.Result")
    assert "model.keras" in kernel.evaluate("os.listdir(trained.checkpoint.path)")
    assert kernel.evaluate("type(tuned.checkpoint) is tune.Checkpoint")
    assert kernel.evaluate("os.listdir(tuned.checkpoint.path)") == ["checkpoint.json"]
