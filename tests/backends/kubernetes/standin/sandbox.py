"""Runs a pod's containers as real processes, with a network, a /tmp and pids of their own."""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.backends.jobs.cluster import ROOT
from tests.backends.jobs.namespaces import Machine
from tests.backends.kubernetes.network import API_SERVER, ip

_RAY = Path(sys.executable).with_name("ray")
# What `ray` is in each image that can be pulled. Ray's own images have the real one.
IMAGES = {
    "example.invalid/without-ray": None,
    "example.invalid/asleep": "exec sleep 600",
    "example.invalid/open": f'RAY_AUTH_MODE=disabled exec {_RAY} "$@"',
}
_IMAGE_VARIABLES = {
    "HOME": "/tmp/pod/home",
    "LANG": "C.UTF-8",
    "KUBERNETES_SERVICE_HOST": API_SERVER,
    "KUBERNETES_SERVICE_PORT_HTTPS": "6443",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}
# The checkout is mounted again, in case it lies under /tmp.
_MOUNTS = """
set -e
case "$1" in /tmp/*) mkdir -p ".$1" && mount --rbind "$1" ".$1";; esac
mount --rbind tmp /tmp
mount --bind /tmp/pod/hosts /etc/hosts
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mkdir -p /run/secrets/kubernetes.io
ln -s /tmp/pod/account /run/secrets/kubernetes.io/serviceaccount
echo "$2" >/proc/sys/kernel/hostname
cd /tmp/pod/home
[ -f ../container1 ] && bash ../container1 >../sidecar.log 2>&1 &
bash /tmp/pod/container0
"""


class Sandbox:
    """`files` go under /tmp/pod. A container is its image, its variables and its command."""

    def __init__(self, folder, name, address, containers, files):
        self.address, self.restarts, self.last_end, self.is_ready = address, 0, None, False
        self._folder, self._name = folder, name
        self._log = folder / "container.log"
        # Without this file, Ray asks cloud metadata services where it is running.
        files = {**files, "home/ray_bootstrap_config.yaml": "{}"}
        for number, (image, variables, command) in enumerate(containers):
            first = "/tmp/pod/bin" if image in IMAGES else _RAY.parent
            variables = {**_IMAGE_VARIABLES, "PATH": f"{first}:/usr/bin:/bin", **variables}
            exports = shlex.join(f"{key}={value}" for key, value in variables.items())
            files[f"container{number}"] = f"export {exports}\nexec {shlex.join(command)}\n"
            if IMAGES.get(image):
                files["bin/ray"] = f"#!/bin/sh\nPATH={_RAY.parent}:$PATH\n{IMAGES[image]}\n"
        for path, text in files.items():
            file = folder / "tmp/pod" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            file.chmod(0o700)
        self._machine = Machine()
        link = f"pod{self._machine.pid}"
        ip(f"link add {link} type veth peer name eth0 netns {self._machine.pid}")
        ip(f"link set {link} master pods up")
        self._machine.ip(f"address add {address}/24 dev eth0", "link set eth0 up")
        self.start()

    def start(self):
        self._killed_for_memory = self.is_ready = False
        apart = ["unshare", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        command = [*self._machine.on_network, "setpriv", "--pdeathsig", "KILL", *apart]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "bash", "-c", _MOUNTS, "pod", ROOT, self._name],
                cwd=self._folder,
                env={"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill_for_memory(self):
        """Under cgroup v2 the kernel kills all of a container's processes together."""
        self._killed_for_memory = True
        self._process.kill()

    def end(self):
        """The container's `terminated` state, if it has exited."""
        code = self._process.poll()
        if code is None:
            return None
        if self._killed_for_memory:
            return {"exitCode": 137, "reason": "OOMKilled"}
        return {"exitCode": code % 256, "reason": "Error", "message": self._log.read_text()[-2048:]}

    def close(self):
        self._process.kill()
        self._process.wait()
        self._machine.close()
