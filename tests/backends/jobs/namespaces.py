"""Three machines on this one, each with its own network and its own /tmp. Needs root.

notebook --- head --- node
"""

import contextlib
import os
import shutil
import subprocess
import sys

from tests.backends.jobs.cluster import ROOT

HEAD, NODE = "10.77.0.1", "10.77.0.2"
_NOTEBOOK, _HEAD_OUTSIDE = "10.77.1.2", "10.77.1.1"

# The checkout is mounted again, in case it lies under /tmp.
_OWN_FOLDERS = """
set -e
cd "$1"
mount -t tmpfs tmpfs /tmp
mkdir -p "$1" "$HOME" "$TMPDIR"
mount --no-canonicalize --rbind . "$1"
cd "$HOME"
echo {} > ray_bootstrap_config.yaml
shift
exec "$@"
"""


def available():
    if sys.platform != "linux" or os.getuid() or not all(map(shutil.which, ("ip", "nsenter"))):
        return False
    return subprocess.run(["unshare", "-nm", "true"], capture_output=True).returncode == 0


class Machine:
    def __init__(self):
        self._holder = subprocess.Popen(
            ["unshare", "-n", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        # Once it echoes, the namespace exists.
        self._holder.stdin.write(b"\n")
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.on_network = ["nsenter", "-t", str(self.pid), "-n"]
        self.on_own_disk = [*self.on_network, "unshare", "-m", "sh", "-c", _OWN_FOLDERS, "sh", ROOT]
        self.ip("link set lo up")

    def ip(self, *commands):
        for command in commands:
            subprocess.run([*self.on_network, "ip", *command.split()], check=True)

    def close(self):
        self._holder.communicate()


@contextlib.contextmanager
def three_machines(open_port):
    """Yields the notebook's, the head's and the node's. The first reaches one port of the head."""
    with contextlib.ExitStack() as stack:
        notebook, head, node = (
            stack.enter_context(contextlib.closing(Machine())) for _ in range(3)
        )
        for name, near, other, far in (
            ("inside", HEAD, node, NODE),
            ("outside", _HEAD_OUTSIDE, notebook, _NOTEBOOK),
        ):
            head.ip(f"link add {name} type veth peer name eth0 netns {other.pid}")
            head.ip(f"address add {near}/24 dev {name}", f"link set {name} up")
            other.ip(f"address add {far}/24 dev eth0", "link set eth0 up")
        notebook.ip(
            f"route add {HEAD} via {_HEAD_OUTSIDE}",
            f"rule add to {HEAD} ipproto tcp dport {open_port} lookup main priority 10",
            "rule add to 10.77.0.0/16 ipproto tcp prohibit priority 20",
        )
        yield notebook, head, node
