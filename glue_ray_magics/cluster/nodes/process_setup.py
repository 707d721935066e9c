"""Prepares a Python process of a session. The session's interpreter imports this at start."""

from __future__ import annotations

import functools
import os
import sys

from glue_ray_magics.cluster.variable_names import FRAMEWORK_LOGS, LEGACY_OFF


def setup() -> None:
    """Prepare a Ray worker. It suits `worker_process_setup_hook`, and may run twice."""
    import faulthandler
    import signal

    from glue_ray_magics.cluster.nodes.worker_folder import enter_working_dir

    _offer_old_names()
    enter_working_dir()
    _follow_the_session()
    # For %stacks. A process that lacks this handler ignores the signal.
    faulthandler.register(signal.SIGURG, file=2)
    if not os.environ.get(FRAMEWORK_LOGS):
        from glue_ray_magics.cluster import chatter

        chatter.divert_loggers(chatter.write_marked)


@functools.cache
def _follow_the_session() -> None:
    from glue_ray_magics.cluster.nodes import forks, task_surroundings
    from glue_ray_magics.cluster.nodes.node_folder import PREFIX
    from glue_ray_magics.common.after_import import after_import

    forks.end_quietly()
    after_import("ray", lambda ray: task_surroundings.follow(os.environ.get(PREFIX)))


def _offer_old_names() -> None:
    if not os.environ.get(LEGACY_OFF):
        from glue_ray_magics import legacy

        legacy.install()


def _is_ray_worker() -> bool:
    arguments = getattr(sys, "orig_argv", None) or getattr(sys, "argv", [])
    scripts = [argument for argument in arguments if argument.endswith("_worker.py")]
    return bool(scripts) and scripts[0].endswith("default_worker.py")


if _is_ray_worker():
    setup()
else:
    _offer_old_names()
