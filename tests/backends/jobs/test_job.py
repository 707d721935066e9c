"""A session's job, on a dashboard that accepts it and never starts it."""

import json

import pytest

from glue_ray_magics.backends.jobs.job import TAGS_KEY, Job
from glue_ray_magics.link.errors import SessionStartError

pytestmark = pytest.mark.no_ray


class StuckDashboard:
    def put_package(self, name, archive):
        pass

    def submit(self, description):
        self.description = description

    def job(self, job_id):
        return {**self.description, "status": "PENDING"}


def test_the_description_which_anyone_can_read_has_no_masked_tag():
    dashboard = StuckDashboard()
    Job(dashboard, "night").submit({"team": "vision", "api_token": "hunter2"}, ends_cluster=False)
    assert "hunter2" not in json.dumps(dashboard.description)
    tags = json.loads(dashboard.description["metadata"][TAGS_KEY])
    assert tags == {"team": "vision", "api_token": "****"}


def test_a_job_that_stays_pending_ends_the_start_with_the_next_step():
    job = Job(StuckDashboard(), "night")
    job.submit({}, ends_cluster=False)
    with pytest.raises(SessionStartError, match=f"not started job {job.id}.*raise %start_timeout"):
        job.wait_until_running(0.1)
