"""What cells do to variables, the path, the folder and modules holds in tasks and on workers."""

import pytest

pytestmark = [pytest.mark.not_on("memory"), pytest.mark.soak_on("jobs")]

# A folder that a cell makes is only on the head, and pods share no disk.
ON_ONE_DISK = pytest.mark.not_on("kubernetes")

SECRET = "pw-0f3a9c-not-for-logs"
SEARCH_RAYS_FILES = f"""
def mentions_secret():
    import psutil
    logs = pathlib.Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    texts = [file.read_bytes() for file in logs.rglob("*") if file.is_file()]
    texts.append(str([psutil.Process().cmdline(), ray.get_runtime_context().runtime_env]).encode())
    return len(texts) > 1, any({SECRET[::-1]!r}[::-1].encode() in text for text in texts)
"""


@pytest.fixture
def session(session):
    """In a new folder `place`, with a module in `place/lib`. All is put back afterwards."""
    session.run("""
import pathlib, shutil, sys, tempfile
first_state = os.getcwd(), dict(os.environ), list(sys.path)
place = os.path.realpath(tempfile.mkdtemp())
os.chdir(place)
os.mkdir("lib")
def write_module(name, value):
    pathlib.Path(place, "lib", f"{name}.py").write_text(f"def value():\\n    return {value!r}")
sys.path.insert(0, f"{place}/lib")
def in_task(function, **options):
    return ray.get(ray.remote(function).options(**options).remote())
""")
    yield session
    session.run("""
os.chdir(first_state[0])
os.environ.clear()
os.environ.update(first_state[1])
sys.path[:] = first_state[2]
shutil.rmtree(place)
""")


def test_tasks_and_their_tasks_follow_the_session(session):
    session.run(f"%env WORD={SECRET}\n%env RAY_OF_THIS_NODE=1\n{SEARCH_RAYS_FILES}")
    seen = session.evaluate(
        "in_task(outer)",
        """
write_module("on_the_path", "lib")
pathlib.Path("in_the_folder.py").write_text("value = 'folder'")
def look():
    import in_the_folder, on_the_path
    variables = os.getenv("WORD"), os.getenv("RAY_OF_THIS_NODE")
    return *variables, os.getcwd() == place, on_the_path.value(), in_the_folder.value
def outer():
    return look(), in_task(look, runtime_env={"env_vars": {"WORD": "own"}}), mentions_secret()
""",
    )
    rest = (None, True, "lib", "folder")
    assert seen == ((SECRET, *rest), ("own", *rest), (True, False))


@pytest.mark.full
@ON_ONE_DISK
def test_ray_data_follows_a_change_within_a_cell(session):
    session.run("""
os.mkdir("sub")
%cd -q sub
os.environ["FACTOR"] = "3"
rows = ray.data.range(2, override_num_blocks=1)
rows.map(lambda row: {"id": row["id"] * int(os.environ["FACTOR"])}).write_csv("out")
""")
    written = session.evaluate(
        "[file.read_text() for file in pathlib.Path(place).glob('sub/out/*')]"
    )
    assert [text.split()[1:] for text in written] == [["0", "3"]]


@pytest.mark.full
@ON_ONE_DISK
def test_reloaded_modules_reach_tasks_and_training_workers(session):
    session.run("%load_ext autoreload\n%autoreload 2\nwrite_module('edited', 1)\nimport edited")
    both = "%%distributed\nedited.value(), in_task(edited.value), os.getenv('LASTS')"
    try:
        session.run("%%distributed\nos.environ['LASTS'] = 'yes'")
        assert session.evaluate("in_task(lambda: edited.value())") == 1
        assert session.run(both).value == "(1, 1, 'yes')"
        session.run("write_module('edited', 2)")
        assert session.evaluate("in_task(lambda: edited.value())") == 2
        result = session.run(both)
        assert result.value == "(2, 2, 'yes')"
        assert "The code of edited has changed, so the workers restart" in result.stderr
        assert "restart" not in session.run(both).text
    finally:
        session.run("%autoreload 0")


def test_closing_a_pool_prints_nothing(session):
    result = session.run("""
import multiprocessing, time
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.apply_async(time.sleep, [60])
    print(pool.map(abs, [-1]))
""")
    assert (result.stdout, result.stderr) == ("[1]\n", "")
