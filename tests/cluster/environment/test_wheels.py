import boto3
import pytest
from moto import mock_aws

from glue_ray_magics.backends.wheels import resolve_wheels
from glue_ray_magics.link.errors import PackageError
from glue_ray_magics.settings.settings import Settings
from tests.cluster.environment.conftest import added_by
from tests.cluster.environment.index import build_wheel

pytestmark = pytest.mark.no_ray


@pytest.fixture
def bucket(machine):
    with mock_aws():
        s3 = boto3.resource("s3", region_name="us-east-1")
        yield s3.create_bucket(Bucket="demo")


def resolve(machine, *requirements):
    return resolve_wheels(requirements, Settings({}), machine.folder / "fetched")


def test_names_and_urls_stay_as_they_are(machine):
    given = ["ray[ml]", "pandas>=1,<3", "kit @ https://example.test/kit-1-py3-none-any.whl"]
    assert resolve(machine, *given) == given
    assert not (machine.folder / "fetched").exists()


def test_wheels_among_names_are_each_installed(machine, bucket, tmp_path):
    machine.index.add("toolz", "1.0")
    remote = build_wheel(tmp_path, "kit", "1.0")
    bucket.upload_file(str(remote), f"wheels/{remote.name}")
    build_wheel(tmp_path, "bolt", "2.0").rename(machine.folder / "bolt.whl")
    build_wheel(tmp_path, "nut", "3.0").rename(machine.folder / "nut-3.0-py3-none-any (1).whl")
    given = [
        "toolz",
        f"s3://demo/wheels/{remote.name}",
        "./bolt.whl",
        "nut-3.0-py3-none-any (1).whl",
    ]
    built = machine.build(*resolve(machine, *given))
    assert added_by(built) == ["bolt-2.0", "kit-1.0", "nut-3.0", "toolz-1.0"]


def test_extras_are_kept(machine):
    wheel = build_wheel(machine.folder, "kit", "1.0")
    given = [f"{wheel.name}[a,b]", f"kit[a,b] @ ./{wheel.name}"]
    assert resolve(machine, *given) == [f"{wheel}[a,b]"] * 2


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        ("./absent.whl", "there is no .*absent.whl"),
        ("./page.whl", "is not a wheel, or is damaged"),
        ("s3://demo/absent.whl", "no such object"),
        ("s3://demo/helpers.py", "use %extra_py_files"),
    ],
)
def test_what_cannot_be_used_is_named(machine, bucket, requirement, message):
    (machine.folder / "page.whl").write_text("<html>Sign in</html>")
    with pytest.raises(PackageError, match=message):
        resolve(machine, requirement)
