"""A head with no CPUs, whose nodes Ray's own autoscaler starts on this machine.

Ray's `AutoscalingCluster` does the same, but ends every Ray process on the machine as it starts
and stops. This ends only its own.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from ray.autoscaler._private.fake_multi_node import node_provider

from glue_ray_magics.common.free_port import free_port
from tests.backends.jobs.cluster import ROOT
from tests.support.notebook import wait_until

HEAD_ID = node_provider.FAKE_HEAD_NODE_ID
STORE = 100 * 2**20


class SlowCloud(node_provider.FakeMultiNodeProvider):
    """Ray's provider of local nodes, slow enough that a launch is seen to be under way."""

    def create_node_with_resources_and_labels(self, *args, **kwargs):
        time.sleep(2.5)
        return super().create_node_with_resources_and_labels(*args, **kwargs)


def _config(address, node_types):
    head = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    workers = {
        name: {
            "resources": {**resources, "object_store_memory": STORE},
            "node_config": {},
            "min_workers": 0,
            "max_workers": most,
        }
        for name, (resources, most) in node_types.items()
    }
    commands = ["initialization", "setup", "head_setup", "worker_setup"]
    commands += ["head_start_ray", "worker_start_ray"]
    return {
        "cluster_name": "local",
        "max_workers": sum(most for _, most in node_types.values()),
        "provider": {
            "type": "external",
            "module": f"{__name__}.SlowCloud",
            "gcs_address": address,
            "head_node_id": HEAD_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {**head, **workers},
        "head_node_type": "ray.head.default",
        "upscaling_speed": 10,
        "idle_timeout_minutes": 10,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }


@contextlib.contextmanager
def autoscaled_cluster(folder, version, node_types):
    """Yields its address, and inherits this process's variables.

    `node_types` has each type's resources and greatest number.
    """
    port = free_port()
    address = f"127.0.0.1:{port}"
    (folder / "config.yaml").write_text(json.dumps(_config(address, node_types)))
    variables = {
        **os.environ,
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": str(int(version == 2)),
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_enable_worker_prestart": "0",
        "PYTHONPATH": str(ROOT),
    }
    log = folder / "head.log"
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as short, log.open("w") as output:
        options = {
            "num_cpus": 0,
            "num_gpus": 0,
            "object_store_memory": STORE,
            "node_ip_address": "127.0.0.1",
            "gcs_server_port": port,
            "include_dashboard": False,
            "temp_dir": short,
            "autoscaling_config": str(folder / "config.yaml"),
        }
        head = subprocess.Popen(
            [sys.executable, Path(ROOT, "tests/backends/jobs/node.py"), json.dumps(options)],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            wait_until(lambda: "node ready" in log.read_text() or head.poll() is not None, 120)
            assert head.poll() is None, log.read_text()
            yield address
        finally:
            with contextlib.suppress(psutil.Error):
                own = [psutil.Process(head.pid), *psutil.Process(head.pid).children(recursive=True)]
                for process in own:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                psutil.wait_procs(own, 5)
            head.communicate()
