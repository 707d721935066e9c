"""The in-memory back end's part in the agent."""

import os
from pathlib import Path

from glue_ray_magics.cluster.agent.site import KernelPlan
from glue_ray_magics.cluster.agent.variables import session_variables
from glue_ray_magics.cluster.embedded.site import EmbeddedSite
from glue_ray_magics.common.local_sessions import PLACE
from glue_ray_magics.link.spec import SessionInfo
from tests.support.memory import PYTHON_VARIABLE


class MemorySite(EmbeddedSite):
    """Has the folder, socket and record of an embedded session, but no packages and no nodes."""

    def prepare(self, spec, report, cancelled):
        self._update(session_id=spec.session_id, tags=spec.tags)
        # A cell that used Ray would otherwise start a cluster of its own.
        variables = {**os.environ, **session_variables(spec), "RAY_ENABLE_AUTO_CONNECT": "0"}
        return KernelPlan(Path(os.environ[PYTHON_VARIABLE]), variables, self._working_dir)

    def wait_until_ready(self, report, cancelled):
        self._update(state="READY")
        return SessionInfo(self._record.session_id, PLACE, max_nodes=1)
