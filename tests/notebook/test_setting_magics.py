"""The settings' magics as people type them, read by the cell reader and run without a kernel."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glue_ray_magics.link.errors import ClusterError, SettingError
from glue_ray_magics.notebook.cells.cell_reader import read_cell, split_arguments
from glue_ray_magics.notebook.magics import reference
from glue_ray_magics.notebook.magics.literal_body import read_literal
from glue_ray_magics.notebook.magics.setting_magics import refuse_unknown, setting_magics
from glue_ray_magics.settings.settings import Settings
from glue_ray_magics.settings.table import SETTINGS

pytestmark = pytest.mark.no_ray

ROLE = "arn:aws:iam::123456789012:role/Name"
MODULES = "additional_python_modules"


class Notebook:
    def __init__(self):
        self.namespace = {"n": 3, "packages": ["toolz", "pandas>=1,<3"], "config": {"n": 4}}
        self.changes = []
        self.settings = Settings({"AWS_CONFIG_FILE": "", "AWS_SHARED_CREDENTIALS_FILE": ""})
        self.line, self.cell = setting_magics(self.settings, self)

    def changed(self, names):
        self.changes.append(names)

    def run(self, text):
        for call in read_cell(text, self.line, self.cell):
            if call.body is None and call.name in self.line:
                self.line[call.name](call.argument)
            elif call.body is not None and call.name in self.cell:
                self.cell[call.name](call.argument, call.body)
            else:
                refuse_unknown(call.name, has_body=call.body is not None)

    def state(self):
        return {name: self.settings[name] for name in SETTINGS}, self.settings.arguments


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setenv("MY_REGION", "eu-west-1")
    monkeypatch.delenv("REGION", raising=False)
    return Notebook()


@pytest.mark.parametrize(
    ("cell", "name", "value"),
    [
        ("# small run\n\n%idle_timeout 9\n# done", "idle_timeout", 9),
        ("%idle_timeout 9  # it's short", "idle_timeout", 9),
        ("%idle_timeout\t.5\r\n", "idle_timeout", 0.5),
        ("\ufeff  %idle_timeout\u00a09\u200b", "idle_timeout", 9),
        ("%idle_timeout = 9", "idle_timeout", 9),
        ("%idle_timeout=9", "idle_timeout", 9),
        ("%session_id_prefix a#1", "session_id_prefix", "a#1"),
        ("%session_id_prefix '#1' # quoted", "session_id_prefix", "#1"),
        ("%session_id_prefix trial-", "session_id_prefix", "trial-"),
        ('%session_id_prefix a\n%session_id_prefix ""', "session_id_prefix", None),
        ("%worker_type   \u201cz.2x\u201d ", "worker_type", "Z.2X"),
        ("%region 'US-East-1'", "region", "us-east-1"),
        ("%glue_version 4", "glue_version", "4.0"),
        ("%object_memory_head 30%", "object_memory_head", 30),
        ("%keep_session", "keep_session", True),
        ("%keep_session # overnight", "keep_session", True),
        ("%keep_session\n%keep_session OFF", "keep_session", False),
        ("%session_type Ray", "session_type", "glue_ray"),
        ("%cluster HTTP://head:8265/ray/#/overview", "cluster", "http://head:8265/ray"),
        ("%cluster https://me:pa$$word@head", "cluster", "https://me:pa$word@head"),
        (f"%{MODULES} a\n%{MODULES} #toolz", MODULES, []),
        (f'%{MODULES} ["toolz", attrs,]', MODULES, ["toolz", "attrs"]),
        (f'%{MODULES} "toolz, attrs"', MODULES, ["toolz", "attrs"]),
        (f"%{MODULES} toolz attrs==25.1 ./kit.whl", MODULES, ["toolz", "attrs==25.1", "./kit.whl"]),
        (f"%{MODULES} toolz,\\\n  attrs", MODULES, ["toolz", "attrs"]),
        (f"%{MODULES} pandas >= 1, < 3", MODULES, ["pandas >= 1,< 3"]),
        (f"%{MODULES} pandas>=1,<3,ray[data,train]", MODULES, ["pandas>=1,<3", "ray[data,train]"]),
        (f"%{MODULES} numpy<2 pandas>1", MODULES, ["numpy<2", "pandas>1"]),
        (f'%{MODULES} a; python_version<"3.12", b', MODULES, ['a; python_version<"3.12"', "b"]),
        (f"%{MODULES} ./bo's.whl, ./al's.whl", MODULES, ["./bo's.whl", "./al's.whl"]),
        (f"%{MODULES} {{packages}}, rich", MODULES, ["toolz", "pandas>=1,<3", "rich"]),
        ("%number_of_workers {n}", "number_of_workers", 3),
        ("%number_of_workers $n # {unknown}", "number_of_workers", 3),
        ("%number_of_workers {config['n'] * 2}", "number_of_workers", 8),
        ("%region ${MY_REGION}", "region", "eu-west-1"),
        ('%idle_timeout 9\n%%configure\n{"--mode": "a"}', "idle_timeout", 9),
        ('%%configure -f\n  {"number_of_workers": n,  # three\n}', "number_of_workers", 3),
        ('%%configure {"number_of_workers": "{n}"}', "number_of_workers", 3),
        ('%%configure\n{"number_of_workers": {n}}', "number_of_workers", 3),
        ('%%configure\r\n// why\r\n{"keep_session": true}\r\n', "keep_session", True),
        ("%%configure\n{'keep_session': True}", "keep_session", True),
        ("%%configure\n{\u201cregion\u201d:\u00a0\u201cus-west-2\u201d}", "region", "us-west-2"),
        ('%%configure\n{"pip-install": """a,\n  b"""}', "pip_install", ["a", "b"]),
        ('%%configure\n{"--pip-install": packages}', "pip_install", ["toolz", "pandas>=1,<3"]),
        ('%%configure\n{"endpoint": f"http://host:{n}"}', "endpoint", "http://host:3"),
        ('%idle_timeout 9\n%%configure\n{"idle_timeout": null}', "idle_timeout", None),
        ('%%tags\n{" team ": " a ", "n": n}', "tags", {"team": "a", "n": "3"}),
        (f'%%assume_role\n"{ROLE}"', "assume_role", ROLE),
        (f"%%assume_role\n# the team's\n{ROLE}", "assume_role", ROLE),
        (f"%%assume_role\n{{\n  '{ROLE}'\n}}", "assume_role", ROLE),
    ],
)
def test_forms_that_work(notebook, cell, name, value):
    notebook.run(cell)
    assert notebook.settings[name] == value
    assert [name] in notebook.changes


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        *(
            (f"%number_of_workers {text}", f"%number_of_workers cannot take '{text}'.*from 1 to")
            for text in ("many", "0", "2.5", "-1", "1e3", "2 3", "2#x", "\u0663")
        ),
        *((f"%timeout {text}", "minutes above 0") for text in ("0", "nan", "inf", "-1", "9 min")),
        ("%object_memory_worker 120", "'120'.*from 1 to 100"),
        ("%keras_version 4", "2 or 3"),
        ("%worker_type Z.3X", "Z.2X"),
        ("%session_id_prefix my run", "letters, digits"),
        ("%iam_role <role-here>", "%iam_role cannot take '<role-here>'.*ARN.*placeholder"),
        ("%iam_role arn:aws:iam::<account id>:role/a", "<account id> is a placeholder"),
        ("%region ${REGION}", r"%region cannot take '\$\{REGION\}'.*names no variable"),
        ("%region {your region}", "cannot be filled in"),
        (f"%{MODULES} -e .", "-e is an option"),
        (f"%{MODULES} toolz --index-url https://host/simple", "--index-url is an option"),
        (f"%{MODULES} pandas=2", "Pin a version with =="),
        (f"%{MODULES} ray[data, toolz", "none of these"),
        ("%cluster ray://head:10001", "try %cluster http://head:8265"),
        ("%cluster 10.0.0.5:6379", "try %cluster http://10.0.0.5:8265"),
        ("%cluster head:8265", "write %cluster http://head:8265"),
        ("%cluster auto", "local, glue, or the http"),
        ("%cluster http://head:port", "local, glue, or the http"),
        ("%working_dir no/such/folder", "There is none at"),
        ("%cluster_ca .", "There is none at"),
        ('%%configure\n{"a": }', r"line 1, column [57]\b"),
        ('%%configure\n\n  {"a": 1,\n   "b" 2}', r"line 3, column [4-8]\b"),
        ('%%configure\n  {"a": m}', "line 1, column 9.*m is no variable"),
        ('%%configure\n{"a": open("x", "w")}', "never run"),
        ('%%configure\n{"region": "{print(1)}"}', "names no variable"),
        ("%%configure\n[1, 2]", "It takes an object"),
        ('%%configure\n{"--a": 1, "idle_timeout": 3, "min_workers": "x"}', "%min_workers"),
        ('%%configure\n{"number_of_workers": true}', "whole number"),
        ('%%configure\n{"number_of_worker": 3}', 'Did you mean "number_of_workers"'),
        ('%%configure\n{"a=b": 3}', "cannot take the key"),
        ('%%configure\n{"a": "\\u0000"}', "NUL"),
        ('%%configure\n{"iam_role": "<role>"}', "placeholder"),
        ('%%tags\n{"a": ["b"]}', "not text"),
        ('%%assume_role\n{"aws_access_key_id": "a"}', "missing"),
        ("%number_of_worker 2", r"Did you mean %number_of_workers\?"),
        ("%Idle-Timeout 2", r"Did you mean %idle_timeout\?"),
        ("%%configur\n{}", r"Did you mean %%configure\?"),
        ("%%distribute\nfit()", r"no magic %%distribute\. Did you mean %%distributed\?"),
        ("# two\n%%Distributed --workers 2\nfit()", r"Did you mean %%distributed\?"),
        ("%distributed", "write %%distributed"),
        *(
            (f"%{name} 2", r"Did you mean %number_of_workers\?")
            for name in ("num_workers", "n_workers", "max_workers", "workers", "NUM-WORKERS")
        ),
        ("%min_worker 2", r"Did you mean %min_workers\?"),
        ("%configure {}", "write %%configure"),
        ("%%region\nus-east-1", "write %region"),
        ("%help regoin", r"Did you mean %region\?"),
        *(
            (spark, "runs Ray sessions")
            for spark in ("%etl", "%streaming", "%%sql\nselect 1", "%session_type Streaming")
        ),
    ],
)
def test_forms_that_are_refused_change_nothing(notebook, cell, message):
    notebook.run("%number_of_workers 4")
    before = notebook.state()
    with pytest.raises(SettingError, match=message):
        notebook.run(cell)
    assert notebook.state() == before
    assert len(notebook.changes) == 1


def test_a_change_that_the_session_refuses_is_taken_back(notebook):
    def refuse(names):
        raise ClusterError("no")

    notebook.changed = refuse
    with pytest.raises(ClusterError):
        notebook.run('%%tags\n{"a": "b"}')
    assert notebook.settings.tags == {}


def test_no_argument_shows_the_value_and_its_source(notebook, capsys):
    notebook.settings.environment["GLUE_RAY_TIMEOUT"] = "5"
    notebook.run("%timeout\n%number_of_workers  # how many?\n%extra_py_files")
    assert capsys.readouterr().out.splitlines() == [
        "timeout: 5 (from the environment variable GLUE_RAY_TIMEOUT)",
        "number_of_workers: 2 (from the default)",
        "extra_py_files: none (from the default)",
    ]
    assert notebook.changes == []


@pytest.mark.parametrize(
    "cell",
    [
        "%cluster https://me:hunter2@head",
        "%cluster ray://me:hunter2@head",
        "%cluster me:hunter2@head:8265",
        "%cluster https://me:a$hunter2@head",
        "%cluster https://me:a<hunter2>@head",
        f"%{MODULES} kit @ https://me:hunter2@host/kit.whl",
        f"%{MODULES} --index-url https://me:hunter2@host/simple",
        "%spark_conf fs.s3a.secret.key=hunter2",
        '%%configure\n{"--db-password": "hunter2", "--url": "postgres://me:hunter2@db"}',
        '%%configure\n{"--db": {"password": "hunter2"}}',
        '%%configure\n{"--db-password": "hunter2" "oops": }',
        '%%configure\n{"--db-password": hunter2}',
        '%%assume_role\n{"aws_access_key_id": "a", "aws_secret_access_key": "hunter2"}',
        '%%assume_role\n{"id": "hunter2"}',
        '%%assume_role\n"hunter2 $oops"',
    ],
)
def test_secrets_are_never_shown(notebook, capsys, cell):
    try:
        notebook.run(cell)
    except SettingError as error:
        print(error)
    notebook.run("%%configure")
    assert "hunter2" not in capsys.readouterr().out


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(JSON)
def test_a_body_reads_the_same_in_json_and_python(value):
    for body in (json.dumps(value), repr(value), json.dumps(value, ensure_ascii=False) + " # c"):
        assert read_literal("%%configure", body, {}) == value


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("{}[]():,'\"#/\\ \n\0*fn1-", max_size=14))
def test_any_body_is_read_or_refused_with_a_position(body):
    try:
        read_literal("%%configure", body, {"n": 1})
    except SettingError as error:
        assert re.search(r"line [1-9]\d*, column [1-9]", str(error))  # noqa: PT017


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("a, b  c # three", ["a", "b", "c"]),
        ("'my file.csv' \u201cto #2\u201d", ["my file.csv", "to #2"]),
        (r"my\ file bo's.csv", ["my file", "bo's.csv"]),
        ("{folder}/a $folder '{folder}'", ["x y/a", "x y", "x y"]),
        ("{folder + ' z'} $$5", ["x y z", "$5"]),
        ("", []),
    ],
)
def test_arguments_split_into_words(argument, words):
    assert split_arguments(argument, {"folder": "x y"}) == words


def test_an_unclosed_quote_is_refused():
    with pytest.raises(SettingError, match="never closed"):
        split_arguments("'my file", {})


def test_help_lists_every_magic(notebook):
    for text in reference.help_bundle().values():
        for name in {*notebook.line, *notebook.cell} - {"etl", "streaming"}:
            assert f"%{name}" in text
    assert "%timeout" not in reference.help_bundle("region")["text/plain"]


def test_help_for_distributed_lists_its_options_and_names():
    from glue_ray_magics.cluster.kernel.distributed_magic import USAGE

    for text in reference.help_bundle("distributed").values():
        for word in (*re.findall(r"--[a-z-]+", USAGE), "rank", "world_size", "shard(", "strategy"):
            assert word in text


def test_the_reference_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), (
        "run: python -m glue_ray_magics.notebook.magics.reference"
    )


def test_the_reference_pages_example_works(notebook):
    notebook.run(re.search(r"```python\n(.*?)```", reference.page(), re.DOTALL)[1])
    spec = notebook.settings.to_spec([])
    assert (spec.number_of_workers, spec.variables) == (3, {"stage": "trial"})
    assert spec.requirements == ["toolz", "attrs"]


@pytest.mark.parametrize(
    ("cluster", "values", "refusal"),
    [
        ("local", ["x" * 200_000], "130,000 bytes for an argument, and --a0 has 200,000"),
        ("http://head:8265", ["x" * 200_000], "130,000 bytes for an argument"),
        ("local", ["é" * 70_000], "has 140,000"),
        ("local", ["x" * 100_000] * 10, "900,000 bytes in all on this machine"),
        ("http://head:8265", ["x" * 70_000] * 2, "120,000 bytes in all as JSON on a cluster"),
        ("http://head:8265", ["é" * 30_000], "120,000 bytes in all"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else len(value),
)
def test_arguments_too_large_for_the_system_are_refused(notebook, cluster, values, refusal):
    notebook.run(f"%cluster {cluster}")
    body = json.dumps({f"--a{index}": value for index, value in enumerate(values)})
    with pytest.raises(SettingError, match=refusal):
        notebook.run(f"%%configure\n{body}")
    assert notebook.settings.arguments == {}


def test_a_cluster_is_refused_arguments_that_only_this_machine_takes(notebook, capsys):
    notebook.run(f"%%configure\n{json.dumps({'--a': 'x' * 130_000})}")
    assert capsys.readouterr().out == f"--a: {'x' * 500}... (130,000 characters)\n"
    with pytest.raises(SettingError, match="The largest is --a"):
        notebook.run("%cluster http://head:8265")
