"""The ways people type the magics, through a real kernel.

Sessions run on the stand-in for Glue, which starts at once and records what it is asked for.
"""

import pytest

from tests.backends.glue.standin import running_glue
from tests.support.notebook import Notebook

pytestmark = pytest.mark.no_ray

MODULES = "additional_python_modules"


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    with running_glue(folder) as aws, Notebook(folder, {**aws, "REGION": None}) as notebook:
        yield notebook, aws.glue


@pytest.fixture
def notebook(_shared):
    notebook, glue = _shared
    yield notebook
    unset = ("number_of_workers", "min_workers", "worker_type", "idle_timeout", "--mode", MODULES)
    notebook.run(f"%stop_session\n%%configure\n{dict.fromkeys(unset)}")
    glue.reset()


@pytest.fixture
def glue(_shared):
    return _shared[1]


def shown(notebook, name):
    return notebook.run(f"%{name}").stdout.removeprefix(f"{name}: ").rpartition(" (from")[0]


@pytest.mark.parametrize(
    ("cells", "name", "value"),
    [
        (["%number_of_workers 3\n%glue_ray", "%min_workers 1"], "number_of_workers", "3"),
        (["# small run\n\n%idle_timeout 9", "# only this"], "idle_timeout", "9"),
        (["%idle_timeout 9  # short"], "idle_timeout", "9"),
        ([f"%{MODULES} attrs", f"%{MODULES} #toolz"], MODULES, "none"),
        (["%worker_type \u00a0\t\u201cg.1x\u201d \r\n"], "worker_type", "G.1X"),
        ([f'%{MODULES} ["toolz", attrs,]'], MODULES, "toolz, attrs"),
        ([f"%{MODULES} pandas>=1,<3,ray[data,train]"], MODULES, "pandas>=1,<3, ray[data,train]"),
        ([f"%{MODULES} a,s3://b/k.whl,./k.whl"], MODULES, "a, s3://b/k.whl, ./k.whl"),
        (["%session_id_prefix trial-"], "session_id_prefix", "trial-"),
        (['%%configure -f\n{"min_workers": 1,  # one\n "--mode": true,}'], "min_workers", "1"),
        (["%stop_session\n%delete_session\n%number_of_workers 3"], "number_of_workers", "3"),
        (["n = 4", "%number_of_workers {n}"], "number_of_workers", "4"),
        (["n = 5", "%number_of_workers $n"], "number_of_workers", "5"),
        (["n = 6", '%%configure\n{"number_of_workers": n}'], "number_of_workers", "6"),
        (["%load_ext dotenv\n%dotenv\n%idle_timeout $MINUTES"], "idle_timeout", "7"),
    ],
)
def test_settings_apply_and_start_nothing(notebook, glue, cells, name, value):
    (notebook.cwd / ".env").write_text("MINUTES=7\n")
    for cell in cells:
        notebook.run(cell)
    assert shown(notebook, name) == value
    assert glue.calls == []


def test_settings_then_code(notebook, glue):
    notebook.run('%idle_timeout 9\n%%configure\n{"--mode": "a"}')
    failed = notebook.fail("%number_of_workers 3\n\nimport os\nraise KeyError(os.environ['mode'])")
    assert (failed.ename, failed.evalue) == ("KeyError", "'a'")
    assert '"<statement>", line 4' in failed.traceback
    (request,) = glue.requests("CreateSession")
    assert (request["NumberOfWorkers"], request["IdleTimeout"]) == (3, 9)


def test_parts_run_in_order_and_strings_stay_text(notebook, glue):
    assert notebook.run('print("""\n%stop_session\n""")').stdout == "\n%stop_session\n\n"
    assert len(glue.running()) == 1
    assert notebook.run("print(1)\n%stop_session").stdout.startswith("1\nStopped session")
    assert glue.running() == []


def test_a_setting_while_a_session_runs_is_kept_for_the_next(notebook, glue):
    notebook.run("pass")
    assert "kept for the next" in notebook.run("%number_of_workers 4").stderr
    notebook.run("%stop_session\npass")
    assert [each["NumberOfWorkers"] for each in glue.requests("CreateSession")] == [2, 4]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("%number_of_workers many", ["%number_of_workers", "'many'", "whole number"]),
        ("%number_of_workers 0", ["'0'", "from 1"]),
        ("%number_of_workers 2.5", ["'2.5'", "whole number"]),
        ("%object_memory_worker 120", ["'120'", "1 to 100"]),
        ("%iam_role <role-here>", ["%iam_role", "<role-here>", "ARN"]),
        ("%region ${REGION}", ["%region", "${REGION}", "us-east-1"]),
        ("%min_workers 5", ["%min_workers 5", "%number_of_workers 3"]),
        (f"%{MODULES} -e .", [f"%{MODULES}", "-e is an option"]),
        ('%%configure\n{"a": }', ["%%configure", "line 1, column"]),
        ('%%configure\n{"number_of_workers": unknown}', ["unknown is no variable"]),
        ("%number_of_worker 2", ["Did you mean %number_of_workers?"]),
        ("%etl", ["runs Ray sessions"]),
        ("%streaming", ["runs Ray sessions"]),
        ("%%sql", ["runs Ray sessions"]),
    ],
)
def test_a_refusal_stops_the_cell_and_keeps_earlier_settings(notebook, glue, line, words):
    below = "" if line.startswith("%%configure") else "\nprint('went on')"
    failed = notebook.fail(f"%number_of_workers 3\n{line}{below}")
    assert failed.ename == "SettingError"
    assert [word for word in words if word not in failed.evalue] == []
    assert shown(notebook, "number_of_workers") == "3"
    assert glue.calls == []


def test_help_is_shown_as_markdown_and_text(notebook):
    (help_page,) = notebook.run("%help").displays
    assert "`%number_of_workers N`" in help_page["text/markdown"]
    assert "%number_of_workers N" in help_page["text/plain"]
    assert (
        "most Ray nodes"
        in notebook.run("%number_of_workers?").reply["payload"][0]["data"]["text/plain"]
    )
