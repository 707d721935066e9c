import os
import zipfile

import pytest

from glue_ray_magics.backends.jobs.source import source_archive
from glue_ray_magics.link.errors import PackageError
from glue_ray_magics.transfer.package_files import fetch_file, name_found_wheels, send_file

pytestmark = pytest.mark.no_ray


def carry(requirement, folder):
    parts = {}
    sent = send_file(requirement, lambda digest, n, part: parts.update({(digest, n): part}))
    return fetch_file(sent, lambda digest, n: parts.get((digest, n)), folder)


@pytest.mark.parametrize(
    "requirement", ["numpy<2", "kit[a] @ https://host/kit.whl", "--find-links=/wheels", "--no-deps"]
)
def test_other_requirements_stay_as_they_are(requirement, tmp_path):
    assert carry(requirement, tmp_path) == requirement


@pytest.mark.parametrize("form", ["{path}[a,b]", "kit[a,b] @ {uri}", "{uri}[a,b]"])
def test_a_file_arrives_with_its_name_and_extras(form, tmp_path):
    wheel = tmp_path / "my wheels é" / "kit-1.0-py3-none-any.whl"
    wheel.parent.mkdir()
    wheel.write_bytes(os.urandom(9 * 2**20))
    arrived = carry(form.format(path=wheel, uri=wheel.as_uri()), tmp_path / "there")
    (copy,) = (tmp_path / "there").glob(f"*/{wheel.name}")
    assert arrived == f"{copy}[a,b]"
    assert copy.read_bytes() == wheel.read_bytes()


def test_a_folder_arrives_as_the_same_archive_each_time_without_its_litter(tmp_path):
    for name in ("pyproject.toml", "kit/a.py", ".git/config", "env/pyvenv.cfg", "env/lib/b.py"):
        (tmp_path / "kit" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "kit" / name).write_text(name)
    arrived = carry(str(tmp_path / "kit"), tmp_path / "there")
    with zipfile.ZipFile(arrived) as archive:
        assert archive.namelist() == ["kit/pyproject.toml", "kit/kit/a.py"]
    os.utime(tmp_path / "kit/pyproject.toml", (0, 0))
    assert carry(str(tmp_path / "kit"), tmp_path / "there") == arrived


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PackageError, match=r"Cannot send .*gone\.whl"):
        carry(str(tmp_path / "gone.whl"), tmp_path)


def test_our_own_source_fits_through_a_proxy_that_takes_a_megabyte():
    assert len(source_archive()) < 900_000


def test_wheels_from_a_folder_on_the_head_are_named_so_that_they_get_sent(tmp_path):
    wheel = tmp_path / "My_Kit-1.0-py3-none-any.whl"
    for path in (wheel, tmp_path / "My_Kit-2.0-py3-none-any.whl"):
        path.touch()
    arguments = ["my-kit==1.0", "other==3", f"--find-links={tmp_path}", "--no-deps"]
    assert name_found_wheels(arguments) == [str(wheel), "other==3", "--no-deps"]
    (tmp_path / "My_Kit-1.0-cp39-abi3-linux_x86_64.whl").touch()
    assert name_found_wheels(arguments) == arguments
