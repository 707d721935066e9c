"""What the settings become in CreateSession, and who the caller is."""

import json
import re
import ssl
from datetime import datetime, timedelta, timezone

import pytest
from botocore import credentials

from glue_ray_magics.backends.aws import aws_session
from glue_ray_magics.link.errors import ClusterError, SettingError
from tests.backends.glue.model_check import violations
from tests.backends.glue.standin import ROLE, serving

pytestmark = pytest.mark.no_ray


def created(driver, glue, **values):
    for name, value in values.items():
        driver.settings.assign(name, value)
    driver.start()
    (request,) = glue.requests("CreateSession")
    return request


def test_the_settings_of_aws_sample(driver, glue, aws):
    request = created(
        driver,
        glue,
        session_id_prefix="tensorflow-ray",
        additional_python_modules="ray[ml],tensorflow",
        min_workers="1",
        number_of_workers="2",
        object_memory_worker="10",
    )
    assert re.fullmatch(
        r"tensorflow-ray-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", request.pop("Id")
    )
    assert request == {
        "Role": ROLE,
        "Command": {"Name": "glueray", "PythonVersion": "3.9"},
        "GlueVersion": "4.0",
        "WorkerType": "Z.2X",
        "NumberOfWorkers": 2,
        "IdleTimeout": 60,
        "RequestOrigin": "GluePySparkKernel",
        "Tags": {"owner": aws.client("sts").get_caller_identity()["UserId"]},
        "DefaultArguments": {
            "--glue_kernel_version": "1.0.4",
            "--enable-glue-datacatalog": "true",
            "--additional-python-modules": "ray[ml],tensorflow",
            "--auto-scaling-ray-min-workers": "1",
            "--object_store_memory_worker": "10",
        },
    }


def test_what_configure_gives(driver, glue):
    driver.settings.configure(
        {
            "session_id": "fixed",
            "max_capacity": 4,
            "connections": "db, cache",
            "security_config": "strict",
            "idle_timeout": 0.5,
            "timeout": 90.2,
            "tags": {"team": "vision", "owner": "someone-else"},
            "object_memory_head": 30,
            "--min-workers": 0,
            "pip-install": "toolz",
            "--s3-py-modules": "s3://b/a.zip,s3://b/c.zip",
            "--working-dir": "s3://b/work.zip",
            "--enable-glue-datacatalog": False,
            "stage": "trial",
        }
    )
    request = created(driver, glue, spark_conf="a=b")
    assert (request["Id"], request["MaxCapacity"]) == ("fixed", 4)
    assert not {"WorkerType", "NumberOfWorkers"} & set(request)
    assert (request["IdleTimeout"], request["Timeout"]) == (1, 91)
    assert request["Connections"] == {"Connections": ["db", "cache"]}
    assert request["SecurityConfiguration"] == "strict"
    assert request["Tags"]["team"] == "vision"
    assert request["Tags"]["owner"] != "someone-else"
    assert request["DefaultArguments"] == {
        "--glue_kernel_version": "1.0.4",
        "--enable-glue-datacatalog": "false",
        "--min-workers": "0",
        "--object_store_memory_head": "30",
        "--pip-install": "toolz",
        "--s3-py-modules": "s3://b/a.zip,s3://b/c.zip",
        "--working-dir": "s3://b/work.zip",
        "--conf": "a=b",
        "--stage": "trial",
    }


def test_a_kept_session_may_idle_for_a_night(driver, glue):
    assert created(driver, glue, keep_session="on")["IdleTimeout"] == 720


def test_magics_that_glue_has_only_for_spark_are_named_and_not_sent(driver, glue):
    request = created(driver, glue, connections="db", extra_py_files="a.py", keras_version="3")
    assert "Connections" not in request
    assert "--extra-py-files" not in request["DefaultArguments"]
    assert driver.channel.info.notes[-1] == (
        "No effect on Glue for Ray: %extra_py_files, %keras_version, %connections."
    )


def test_commas_inside_a_requirement_do_not_reach_glues_list(driver, glue):
    modules = "pandas>=1,<3, ray[data,train], s3://b/kit-1-py3-none-any.whl"
    request = created(driver, glue, additional_python_modules=modules)
    assert request["DefaultArguments"]["--additional-python-modules"].split(",") == [
        *("pandas<3", "pandas>=1", "ray[data]", "ray[train]", "s3://b/kit-1-py3-none-any.whl")
    ]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"worker_type": "G.1X"}, "Glue runs Ray on Z.2X"),
        ({"worker_type": "cpu=4,memory=16Gi"}, "a size for Kubernetes"),
        ({"glue_version": "3.0"}, "Glue runs Ray from 4.0"),
        ({"max_capacity": 4, "number_of_workers": 2}, "max_capacity cannot go with"),
        ({"iam_role": "GlueSession"}, "Give a whole ARN"),
        ({"additional_python_modules": "./kit.whl"}, "Put the file in S3"),
        ({"additional_python_modules": "kit.whl"}, "Put the file in S3"),
        ({"--working-dir": "work.zip"}, "Put the file in S3"),
        ({"--blob": "x" * 4097}, "--blob, which has 4097"),
        ({"--bell": "\a"}, "control characters"),
        ({f"--a{number}": 1 for number in range(74)}, "these settings make 76"),
        ({"tags": {f"t{number}": "" for number in range(50)}}, "49 tags"),
        ({"profile": "absent"}, r"profile \(absent\) could not be found"),
    ],
)
def test_what_glue_would_refuse_is_refused_before_it_is_called(driver, glue, entries, message):
    driver.settings.configure(entries)
    with pytest.raises(SettingError, match=message):
        driver.start()
    assert glue.calls == []


def test_the_stand_in_holds_requests_to_the_models_limits():
    assert violations("RunStatement", {"SessionId": "s", "Code": "x" * 68_000}) == []
    assert violations("RunStatement", {"SessionId": "s", "Code": "x" * 68_001})
    assert violations("RunStatement", {"SessionId": "two\nlines", "Code": ""})
    assert violations("RunStatement", {"Code": ""})
    request = {"Id": "s", "Role": ROLE, "Command": {}}
    assert violations("CreateSession", request) == []
    assert violations("CreateSession", request | {"WorkerType": "Z.9X"})
    assert violations("CreateSession", request | {"DefaultArguments": {"a b": ""}})


def test_a_caller_that_is_a_role_lends_it_to_the_session(driver, glue, aws, monkeypatch):
    monkeypatch.delenv("GLUE_RAY_IAM_ROLE")
    policy = json.dumps({"Version": "2012-10-17", "Statement": []})
    role = aws.client("iam").create_role(
        RoleName="Notebook", Path="/service-role/", AssumeRolePolicyDocument=policy
    )["Role"]
    request = created(driver, glue, assume_role="arn:aws:iam::123456789012:role/Notebook")
    assert request["Role"] == role["Arn"]
    assert "/service-role/" in request["Role"]
    assert request["Tags"]["owner"].endswith(":AssumeRoleSession")


def test_an_assumed_role_is_assumed_again_before_it_expires(settings, monkeypatch):
    settings.assign("assume_role", ROLE)
    assumed = aws_session(settings).get_credentials()
    first = assumed.get_frozen_credentials().access_key
    assert assumed.get_frozen_credentials().access_key == first != "testing"

    class Later(datetime):
        @classmethod
        def now(cls, tz=timezone.utc):
            return datetime.now(tz) + timedelta(minutes=55)

    monkeypatch.setattr(credentials.datetime, "datetime", Later)
    assert assumed.get_frozen_credentials().access_key != first


def test_given_keys_sign_the_calls(driver, glue):
    created(driver, glue, assume_role={"aws_access_key_id": "mine", "aws_secret_access_key": "s"})
    assert all("Credential=mine/" in headers["Authorization"] for *_, headers in glue.calls)


def test_a_profile_gives_credentials_region_and_settings(driver, glue, monkeypatch, tmp_path):
    config = tmp_path / "config"
    config.write_text(
        "[profile work]\nregion = eu-west-1\nglue_idle_timeout = 7\n"
        "aws_access_key_id = from-profile\naws_secret_access_key = s\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_REGION")
    assert created(driver, glue, profile="work")["IdleTimeout"] == 7
    assert re.search(r"Credential=from-profile/\d+/eu-west-1/", glue.calls[0][2]["Authorization"])
    assert driver.channel.info.place == "AWS Glue (eu-west-1)"


def test_certificates_are_checked(driver, glue, tmp_path, monkeypatch):
    from werkzeug.serving import make_ssl_devcert

    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(glue, tls) as url:
        driver.settings.assign("endpoint", url.replace("127.0.0.1", "localhost"))
        with pytest.raises(ClusterError, match=r"not trusted.*AWS_CA_BUNDLE"):
            driver.start()
        assert glue.calls == []
        monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
        assert driver.backend.list_sessions() == []
