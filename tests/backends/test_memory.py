"""Tests on the in-memory back end run beside those on Ray, so it must never start any."""

import pytest


@pytest.mark.in_memory
def test_a_session_has_no_cluster_and_a_cell_cannot_start_one(open_notebook, traces):
    notebook = open_notebook()
    assert "has no Ray" in notebook.fail("ray.init()").evalue
    assert "has not been started" in notebook.fail("ray.put(1)").evalue
    assert traces.find("kernel.main")
    assert not traces.find("gcs_server")
