"""A stock Ray cluster on this machine, which a notebook knows only by its dashboard's address."""

import contextlib
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import requests

from glue_ray_magics.common.free_port import free_port
from glue_ray_magics.link.dashboard.wire import decode_lines
from tests.support.notebook import wait_until

ROOT = Path(__file__).parents[3]
OLD_PYTHON = ROOT / ".venvs/ray24/bin/python"
OLD_WHEELS = ROOT / ".venvs/wheels39"
_LIVE = ("PENDING", "RUNNING")
_MARK = "TEST_CLUSTER_FOLDER"
_LIST_KEYS = """
import sys
try:
    from ray._raylet import GcsClient
except ImportError:
    from ray._private.gcs_utils import GcsClient
for key in GcsClient(address=sys.argv[1]).internal_kv_keys(b"gcs://glue-ray-", None):
    print(key.decode())
"""


class Cluster:
    """Each node has a home and a temporary folder of its own."""

    def __init__(self, folder, *, python=sys.executable, token=True, variables=None, port=None):
        self.folder = Path(folder)
        self.python = Path(python)
        self.token = secrets.token_hex(16) if token is True else token or None
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.gcs_address = None
        self.ray_folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, for sockets
        self._node_variables = variables or {}
        self._nodes = []

    @property
    def variables(self):
        """What makes a `glue_ray` kernel use this cluster."""
        token = {"RAY_AUTH_TOKEN": self.token} if self.token else {}
        return {"GLUE_RAY_CLUSTER": self.url, **token}

    @property
    def log_folder(self):
        return self.ray_folder / "session_latest/logs"

    def node_folder(self, number):
        return self.folder / f"node{number}"

    def add_node(self, *, launcher=(), address=None):
        number = len(self._nodes)
        home, temporary = self.node_folder(number) / "home", self.ray_folder / f"t{number}"
        home.mkdir(parents=True)
        temporary.mkdir()
        # Without this file, Ray asks cloud metadata services where it is running.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        options = {
            "num_cpus": 8,
            "num_gpus": 0,
            "object_store_memory": 200 * 2**20,
            "min_worker_port": 0,
            "max_worker_port": 0,
            "dashboard_agent_listen_port": free_port(),
            "runtime_env_dir_name": f"runtime_resources{number}",
            "temp_dir": str(self.ray_folder),
            "node_ip_address": address or "127.0.0.1",
        }
        if self.gcs_address:
            # One monitor for each log folder, or workers' lines would come twice.
            options.update(gcs_address=self.gcs_address, include_log_monitor=bool(launcher))
            options.update(node_manager_port=0)
        else:
            options.update(include_dashboard=True, dashboard_port=self.port)
            options.update(dashboard_host=address or "127.0.0.1")
        variables = {
            "PATH": f"{self.python.parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": str(home),
            "TMPDIR": str(temporary),
            "RAY_TMPDIR": str(self.ray_folder),
            "LANG": "C.UTF-8",
            "RAY_AUTH_MODE": "token" if self.token else "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if address else "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_memory_monitor_refresh_ms": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            _MARK: str(self.ray_folder),
            **({"RAY_AUTH_TOKEN": self.token} if self.token else {}),
            **self._node_variables,
        }
        log = self.node_folder(number) / "node.log"
        script = Path(__file__).with_name("node.py")
        with log.open("w") as output:
            node = subprocess.Popen(
                [*launcher, self.python, "-I", script, json.dumps(options)],
                env=variables,
                cwd=home,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._nodes.append(node)
        wait_until(lambda: "node ready" in log.read_text() or node.poll() is not None, 120)
        assert node.poll() is None, log.read_text()
        self.gcs_address = log.read_text().split("node ready")[1].split()[0]

    def get(self, path, **query):
        return self.request("GET", path, params=query)

    def request(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with requests.Session() as http:
            http.trust_env = False
            return http.request(method, self.url + path, headers=headers, timeout=30, **options)

    def jobs(self):
        return [job for job in self.get("/api/jobs/").json() if job["submission_id"]]

    def keys(self):
        """Ours in the key-value store, which only a process on the cluster can list."""
        variables = {"RAY_AUTH_MODE": "disabled"}
        if self.token:
            variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        command = [self.python, "-I", "-c", _LIST_KEYS, self.gcs_address]
        return subprocess.check_output(command, env=variables, text=True).split()

    def leftovers(self):
        """All that sessions must remove, but for the keys, which are slow to list."""
        found = [job["submission_id"] for job in self.jobs() if job["status"] in _LIVE]
        found += [*self.log_folder.glob("glue-ray-*"), *self.ray_folder.glob("t?/glue-ray-*")]
        for kind, state in (("actors", "DEAD"), ("placement_groups", "REMOVED")):
            listed = self.get(f"/api/v0/{kind}").json()["data"]["result"]["result"]
            found += [each for each in listed if each["state"] != state]
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "glue_ray_magics." in (command := " ".join(process.cmdline())):
                    found.append(command)
        return found

    def assert_clean(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.leftovers(), 30)
        assert self.leftovers() == []
        assert self.keys() == []

    def files_holding(self, *secrets):
        """In the log folder; a frame file is searched as it is, and decoded."""
        found = []
        for path in self.log_folder.rglob("*"):
            with contextlib.suppress(OSError):
                data = path.read_bytes()
                if path.suffix == ".frames":
                    data += b"".join(record for _, record in decode_lines(data, 0))
                found += [(path.name, each) for each in secrets if each.encode() in data]
        return found

    def processes(self):
        """Everything that this cluster started, however it has since been re-parented."""
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.ray_folder):
                    found.update({each.pid: each for each in process.children(recursive=True)})
                    found[process.pid] = process
        return list(found.values())

    def close(self):
        processes = self.processes()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for node in self._nodes:
            node.stdin.close()
            node.wait()
        psutil.wait_procs(processes, timeout=2)
        with contextlib.suppress(OSError):  # pytest keeps these for a look after a failure
            shutil.copytree(self.log_folder, self.folder / "logs")
        shutil.rmtree(self.ray_folder, ignore_errors=True)


@contextlib.contextmanager
def stock_cluster(folder, *, nodes=2, **options):
    with contextlib.closing(Cluster(folder, **options)) as cluster:
        for _ in range(nodes):
            cluster.add_node()
        yield cluster


@contextlib.contextmanager
def running_cluster(tmp_path):
    """Yields the environment variables that make a `glue_ray` kernel use a two-node cluster."""
    with stock_cluster(tmp_path) as cluster:
        yield cluster.variables
