"""The entrypoint of a RayJob. KubeRay deletes the cluster when this exits, notebook or not.

The manifest carries this file as text, so it uses only the standard library. Its arguments are the
id of the job that runs the session, and how many seconds that job may be missing.
"""

import http.client
import json
import os
import sys
import time

NO_SESSION = "no session was running on its cluster"


def ask(path: str) -> dict[str, str]:
    dashboard = http.client.HTTPConnection("127.0.0.1", 8265, timeout=20)
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    try:
        dashboard.request("GET", "/api/jobs/" + path, headers={"Authorization": "Bearer " + token})
        answer = dashboard.getresponse()
        return dict(json.load(answer)) if answer.status == 200 else {}
    except (OSError, ValueError, http.client.HTTPException):
        return {}
    finally:
        dashboard.close()


def watch(job: str, patience: float) -> int:
    deadline = time.monotonic() + patience
    while (status := ask(job).get("status")) not in ("SUCCEEDED", "FAILED", "STOPPED"):
        if status == "RUNNING":
            deadline = time.monotonic() + patience
        elif time.monotonic() > deadline:
            print(NO_SESSION)
            return 1
        time.sleep(3)
    # Ray keeps the last lines of a failed job, and KubeRay copies them to the RayJob.
    print(*ask(job + "/logs").get("logs", "").splitlines()[-8:], sep="\n")
    return int(status == "FAILED")


if __name__ == "__main__":
    sys.exit(watch(sys.argv[1], float(sys.argv[2])))
