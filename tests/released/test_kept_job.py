"""A session on a cluster, handed between the released code and today's. It starts Ray."""

import pytest

from glue_ray_magics.cluster.job.upload_log import UploadLog
from glue_ray_magics.link.dashboard.wire import Names
from tests.backends.jobs.cluster import ROOT, stock_cluster
from tests.released.package import ABSENT, unpack_released
from tests.support.notebook import Notebook

pytestmark = pytest.mark.full

IS_TODAYS = """
import glue_ray_magics, os
print(os.path.exists(glue_ray_magics.__path__[0] + "/link/dashboard/outbox.py"))
"""


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    released = unpack_released(tmp_path_factory.mktemp("released")) or pytest.skip(ABSENT)
    return {"released": released, "today": ROOT}


@pytest.fixture(scope="module")
def cluster(versions, tmp_path_factory):
    with stock_cluster(tmp_path_factory.mktemp("cluster"), nodes=1) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("starter", "taker"),
    [("released", "today"), pytest.param("today", "released", marks=pytest.mark.soak)],
)
def test_a_kept_session_is_taken_over_by_the_other_version(
    starter, taker, versions, cluster, tmp_path
):
    def notebook_of(version):
        return Notebook(tmp_path, {**cluster.variables, "PYTHONPATH": versions[version]})

    with notebook_of(starter) as notebook:
        notebook.run(f"%session_id_prefix {starter}\n%keep_session\nimport os")
    with notebook_of(taker) as notebook:
        notebook.run(f"%reconnect {starter}")
        assert notebook.run(IS_TODAYS).stdout == f"{starter == 'today'}\n"
        assert notebook.run(f"%%local{IS_TODAYS}").stdout == f"{taker == 'today'}\n"
        # More than the released version's window, and enough for the larger uploads.
        notebook.run("%%local\nimport os\nsent = os.urandom(40 * 2**20)")
        uploads = UploadLog(cluster.log_folder, Names("glue-ray-"))
        notebook.run("%push sent\nback = sent[::-1]")
        assert uploads.has_news(), "Ray words its log differently, so agents must poll"
        notebook.run("%pull back")
        assert notebook.run("%%local\nback[::-1] == sent").value == "True"
        notebook.run("%stop_session")
    cluster.assert_clean()
