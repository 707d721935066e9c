import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.settings.settings import Settings
from glue_ray_magics.settings.table import SETTINGS

pytestmark = pytest.mark.no_ray

quick = hypothesis_settings(derandomize=True, deadline=None, max_examples=200)
NO_AWS_FILES = {"AWS_CONFIG_FILE": "", "AWS_SHARED_CREDENTIALS_FILE": ""}


def given_settings(environment=(), **values):
    settings = Settings(NO_AWS_FILES | dict(environment))
    for name, value in values.items():
        settings.assign(name, value)
    return settings


def test_precedence_and_the_source_shown(tmp_path):
    config = tmp_path / "config"
    config.write_text("[default]\nglue_idle_timeout = 1\n[profile work]\nglue_idle_timeout=2\n")
    settings = given_settings()
    seen = [settings.lookup("idle_timeout")]
    for variable, value in [
        ("AWS_CONFIG_FILE", str(config)),
        ("AWS_PROFILE", "work"),
        ("glue_idle_timeout", "3"),
        ("GLUE_RAY_IDLE_TIMEOUT", "4"),
    ]:
        settings.environment[variable] = value
        seen.append(settings.lookup("idle_timeout"))
    settings.assign("idle_timeout", "5")
    seen.append(settings.lookup("idle_timeout"))
    assert [each[:2] for each in seen] == [
        (None, "the default"),
        (1, "glue_idle_timeout in the AWS profile default"),
        (2, "glue_idle_timeout in the AWS profile work"),
        (3, "the environment variable glue_idle_timeout"),
        (4, "the environment variable GLUE_RAY_IDLE_TIMEOUT"),
        (5, "%idle_timeout"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"[default]\r\nregion=eu-west-1\r\n",
        b"[default]\nregion = eu-west-1  # Ireland\n",
        b"\xef\xbb\xbf[default]\nregion = eu-west-1",
        b"# caf\xe9\n[default]\nregion = eu-west-1\ns3 =\n  max_queue_size = 5\n",
    ],
)
def test_aws_config_files_as_editors_save_them(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    assert given_settings({"AWS_CONFIG_FILE": str(tmp_path / "config")})["region"] == "eu-west-1"


def test_a_damaged_aws_config_does_not_stop_a_local_session(tmp_path):
    (tmp_path / "config").write_text("no section")
    settings = given_settings({"AWS_CONFIG_FILE": str(tmp_path / "config")})
    assert settings.to_spec([]).number_of_workers == 2


def test_a_bad_value_in_the_environment_names_its_variable():
    with pytest.raises(SettingError, match=r"'many' \(from .* GLUE_RAY_NUMBER_OF_WORKERS\)"):
        given_settings({"GLUE_RAY_NUMBER_OF_WORKERS": "many"}).to_spec([])
    with pytest.raises(SettingError, match="GLUE_RAY_RECONNECT_TIMEOUT"):
        given_settings({"GLUE_RAY_RECONNECT_TIMEOUT": "0"}).to_spec([])


@pytest.mark.parametrize(
    ("environment", "cluster"),
    [
        ({"RAY_ADDRESS": "http://head:8265/"}, "http://head:8265"),
        ({"RAY_ADDRESS": "ray://head:10001"}, "local"),
        ({"RAY_ADDRESS": "auto"}, "local"),
        ({"RAY_API_SERVER_ADDRESS": "head:6379", "RAY_ADDRESS": "https://b"}, "https://b"),
        ({"RAY_API_SERVER_ADDRESS": "http://a", "RAY_ADDRESS": "http://b"}, "http://a"),
        ({"GLUE_RAY_CLUSTER": "Local", "RAY_ADDRESS": "http://b"}, "local"),
        ({"glue_role_arn": "arn:aws:iam::1:role/a", "AWS_REGION": "us-east-1"}, "local"),
    ],
)
def test_where_the_environment_sends_a_session(environment, cluster):
    assert given_settings(environment)["cluster"] == cluster


def test_a_variable_named_region_counts_only_if_it_is_one_of_aws():
    assert given_settings({"region": "EMEA West", "AWS_REGION": "auto"})["region"] == "auto"
    assert given_settings({"region": "eu-west-1", "AWS_REGION": "auto"})["region"] == "eu-west-1"


def test_the_spec_holds_the_settings():
    settings = given_settings(
        {"glue_tags": '{"team": "a", "cost": 7}'},
        session_id_prefix="trial",
        additional_python_modules="toolz, attrs",
        tags={"team": "b"},
        timeout="0.5",
        install_timeout="3",
        keep_session="on",
        keras_version="3",
        legacy_ray="off",
    )
    settings.configure({"pip-install": "attrs,rich", "--my-mode": True, "spill": {"a": None}})
    spec = settings.to_spec(["status"])
    assert re.fullmatch(r"trial-[0-9a-f-]{36}", spec.session_id)
    assert spec.session_id != settings.to_spec([]).session_id
    assert spec.requirements == ["toolz", "attrs", "rich"]
    assert spec.variables == {"my-mode": "True", "spill": '{"a": null}'}
    assert spec.tags == {"team": "b", "cost": "7"}
    assert (spec.timeout, spec.install_timeout, spec.idle_timeout) == (0.5, 3, None)
    assert (spec.keep, spec.keras_version, spec.legacy_ray) == (True, 3, False)


def test_a_floor_lifts_the_default_ceiling_but_contradicts_a_given_one():
    assert given_settings(min_workers="5").to_spec([]).number_of_workers == 5
    assert given_settings(min_workers="0").to_spec([]).min_workers == 1
    with pytest.raises(SettingError, match="%min_workers 5 is more than %number_of_workers 2"):
        given_settings(min_workers="5", number_of_workers="2").to_spec([])


def test_two_working_folders_contradict(tmp_path):
    settings = given_settings(working_dir=str(tmp_path))
    settings.configure({"--working-dir": "s3://b/work.zip"})
    with pytest.raises(SettingError, match="both name"):
        settings.to_spec([])
    settings.assign("working_dir", '""')
    settings.to_spec([])


def test_settings_without_effect_depend_on_the_place():
    settings = given_settings({"glue_version": "4.0"}, worker_type="G.1X", region="us-east-1")
    assert settings.without_effect() == ["%worker_type"]
    settings.assign("cluster", "http://head:8265")
    assert settings.without_effect() == ["%worker_type", "%region"]
    settings.assign("extra_py_files", "s3://b/a.py")
    assert settings.without_effect() == ["%worker_type"]
    settings.assign("cluster", "glue")
    assert settings.without_effect() == []


def test_a_key_with_dashes_is_an_argument_as_on_glue():
    settings = given_settings()
    settings.configure({"--timeout": "soon", "--region": "north"})
    assert settings.to_spec([]).variables == {"timeout": "soon", "region": "north"}
    assert not settings.is_set("timeout")


@quick
@given(
    st.sampled_from(sorted(SETTINGS)),
    st.text(max_size=20) | st.text("ab1.,[]()<>=;@:/\"' -#e\n", max_size=20),
)
def test_any_text_is_taken_or_refused_by_name(name, text):
    settings = given_settings()
    refusal = ""
    try:
        settings.assign(name, text)
    except SettingError as error:
        refusal = str(error)
    assert settings.show(name)
    assert not refusal or (SETTINGS[name].label in refusal and not settings.is_set(name))


REQUIREMENTS = [
    *("toolz", "pandas>=1,<3", "ray[data,train]", "ray[ml]>=2,!=2.5,<3", "./kit.whl", "~/a b.whl"),
    *("s3://b/kit-1.0-py3-none-any.whl", "kit @ git+https://host/kit@main", "attrs (>=1,<99)"),
]


@quick
@given(
    st.lists(st.sampled_from(REQUIREMENTS), unique=True),
    st.sampled_from(["{}", '"{}"', "'{}'", "\u201c{}\u201d"]),
    st.sampled_from([",", ", ", " ,\t", ",\u00a0"]),
    st.sampled_from(["{}", "[{}]", "[ {}, ]", "{},"]),
)
def test_a_list_survives_any_way_of_writing_it(items, quoting, comma, frame):
    text = frame.format(comma.join(map(quoting.format, items)))
    assert given_settings(additional_python_modules=text)["additional_python_modules"] == items


def test_the_modules_that_load_at_kernel_start_import_nothing_heavy():
    code = (
        "import sys, glue_ray_magics.notebook.magics.setting_magics, glue_ray_magics.backends.aws, "
        "glue_ray_magics.notebook.cells.cell_reader\n"
        "print(*{'boto3', 'botocore', 'packaging', 'yaml', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
