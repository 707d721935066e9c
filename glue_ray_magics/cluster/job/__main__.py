"""The job's entry point: `python -m glue_ray_magics.cluster.job SESSION_ID`.

It forks the agent and waits, so that there is someone to clean up if the agent is killed. Until
the interpreter has been checked, this file keeps to what an older Python can read.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import sys
import traceback
from pathlib import Path

_WORKER_COMMAND = "--python_worker_command="
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def rays_python() -> str | None:
    """The interpreter of Ray's workers, which need not be the `python` on the job's PATH."""
    process = os.getppid()
    with contextlib.suppress(OSError, ValueError):  # there is no /proc on macOS
        while process > 1:
            for word in os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0"):
                if word.startswith(_WORKER_COMMAND):
                    python = shlex.split(word[len(_WORKER_COMMAND) :])[0]
                    return python if "python" in os.path.basename(python) else None
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def run(session_id: str) -> int:
    from glue_ray_magics.cluster.agent.agent import Agent
    from glue_ray_magics.cluster.agent.site import Ending
    from glue_ray_magics.cluster.job.folders import JobFolders
    from glue_ray_magics.cluster.job.listener import sweep
    from glue_ray_magics.cluster.job.site import JobSite
    from glue_ray_magics.cluster.ray_private import Store
    from glue_ray_magics.common.private_names import MovedNameError

    # Stopping a job signals all of its processes, the agent among them.
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    folders = JobFolders(session_id)
    agent = os.fork()
    if not agent:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        try:
            site = JobSite(session_id, folders)
            Agent(site).run()
            os._exit(int(not site.ending or site.ending.failed))
        except MovedNameError as error:
            folders.close(Ending(str(error).rstrip("."), failed=True))
            os._exit(1)
        except BaseException:
            traceback.print_exc()
            os._exit(2)

    code = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    if code not in (0, 1):
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
        if folders.private.exists():
            folders.close(Ending(f"its agent {how}", failed=True))
        sweep(Store(os.environ["RAY_ADDRESS"]), folders.ray_logs, folders.names.prefix)
    return int(code != 0)


def main() -> int:
    session_id, *checked = sys.argv[1:]
    python = None if checked else rays_python()
    if python and python != sys.executable and os.access(python, os.X_OK):
        os.execv(python, [python, "-m", "glue_ray_magics.cluster.job", session_id, "checked"])
    if sys.version_info < (3, 9):  # noqa: UP036
        print(f"Sessions need Python 3.9 or later, and this cluster has {sys.version.split()[0]}.")
        return 1
    return run(session_id)


if __name__ == "__main__":
    raise SystemExit(main())
