import os
import sys

import pytest

from tests.support.peak_memory import MEMORY
from tests.support.session_files import check_pip, check_working_dir


def test_variables_make_the_round_trip(session):
    session.run(
        "%%local\nimport pandas as pd\nframe = pd.DataFrame({'n': [1, 2]})\nrate = {'k': 3}"
    )
    pushed = session.run("%push frame rate")
    assert [each["text/plain"][:18] for each in pushed.displays] == ["Pushed frame, rate"]
    session.run("scaled = frame.assign(n=frame.n * rate['k'])\n%pull scaled")
    assert session.run("%%local\nscaled.n.tolist()").value == "[3, 6]"


@pytest.mark.not_on("memory")
def test_a_reference_is_not_pulled_and_ray_stays_out_of_the_notebook(session):
    failure = session.fail("reference = ray.put(1)\n%pull reference")
    assert failure.ename == "TransferError"
    assert "ray.get()" in failure.evalue
    session.run("del reference")
    assert session.run("%%local\nimport sys; 'ray' in sys.modules").value == "False"


def test_files_make_the_round_trip(session, tmp_path):
    content = os.urandom(9 * 2**20)
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs/rows é.bin").write_bytes(content)
    session.run(f"%upload {tmp_path}/inputs")
    session.run("os.rename('inputs/rows é.bin', 'inputs/done.bin')")
    session.run(f"%download inputs {tmp_path}/outputs")
    session.run("import shutil; shutil.rmtree('inputs')")
    assert (tmp_path / "outputs/done.bin").read_bytes() == content
    assert "on the session" in session.fail("%download inputs").evalue


@pytest.mark.not_on("memory")
def test_the_working_dir_and_extra_files_reach_every_node(session, tmp_path):
    check_working_dir(session, tmp_path)


@pytest.mark.not_on("memory")
def test_pip_reaches_every_node(session, tmp_path):
    check_pip(session, tmp_path)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.not_on("local", "jobs")  # a gigabyte through the dashboard port takes minutes
def test_a_large_array_makes_the_round_trip_without_spare_copies(session):
    size = 2**30
    session.run(f"import numpy as np{MEMORY}")
    session.run(f"%%local\nimport numpy as np, zlib{MEMORY}")
    session.run(f"%%local\nbig = np.arange({size // 8}); big *= 2654435761; sent = zlib.crc32(big)")
    session.run("%push big\n%pull big")
    growth = f"(memory('VmHWM') - at_rest) / {size}"
    assert 0.9 < session.evaluate(growth) < 1.5
    # Here the old value stays until the new one is whole.
    assert 1.9 < float(session.run(f"%%local\n{growth}").value) < 2.5
    assert session.run("%%local\nzlib.crc32(big) == sent").value == "True"
    session.run("del big")
    session.run("%%local\ndel big")
    assert session.evaluate(f"(memory('VmRSS') - at_rest) / {size}") < 0.5
