"""A session among other things on the machine, and on awkward machines."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from tests.backends.glue.standin import ROLE
from tests.support.notebook import (
    Notebook,
    kernel_environment,
    wait_until,
    write_notebook,
)

TASK = "import os\nprint(ray.get(ray.remote(lambda: os.getcwd()).remote()))"
needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="namespaces and mounts need root on Linux"
)


def convert_after(setup, cells, tmp_path, variables, wrapper=""):
    """Run a notebook in mount and network namespaces of its own, after a shell command there."""
    path = write_notebook(tmp_path / "given.ipynb", ["%number_of_workers 2", *cells])
    convert = 'python -m nbconvert --to notebook --execute --stdout "$0"'
    script = f"set -e; ip link set lo up; {setup}; exec {wrapper} {convert}"
    return subprocess.run(
        ["unshare", "--mount", "--net", "bash", "-c", script, path],
        env=kernel_environment(variables),
        capture_output=True,
        text=True,
        timeout=400,
    )


@pytest.mark.soak
def test_spaces_accents_and_a_long_tmpdir(open_notebook, tmp_path):
    folder = tmp_path / "mes données été"
    long_temporary = tmp_path / ("t" * max(1, 199 - len(str(tmp_path))))
    for each in (folder, long_temporary):
        each.mkdir()
    (folder / "helper.py").write_text("def double(x): return 2 * x")
    variables = {"TMPDIR": long_temporary, "GLUE_RAY_CACHE_DIR": folder / "cache é"}
    notebook = open_notebook(folder, variables)
    assert notebook.run(TASK).stdout == f"{folder}\n"
    assert notebook.evaluate("ray.get(ray.remote(helper.double).remote(2))", "import helper") == 4
    wait_until(lambda: "Dashboard" in notebook.run("%status").text, 90, "the dashboard")
    notebook.run("%stop_session")
    assert list(long_temporary.iterdir()) == []


@pytest.mark.soak
def test_two_notebooks_at_once_leave_someone_elses_cluster_alone(open_notebook):
    program = (
        "import ray; ray.init(num_cpus=1, object_store_memory=10**8, include_dashboard=False)\n"
        "kept = ray.put('theirs'); print('up', flush=True); input()\n"
        "print(ray.get(ray.remote(lambda x: x).remote(kept)), len(ray.nodes()))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as theirs:
        assert theirs.stdout.readline() == "up\n"
        notebooks = [open_notebook(env={"RAY_ADDRESS": "auto"}) for _ in range(2)]
        cells = [each.start(f"{TASK}\nray.nodes()[0]['NodeID']") for each in notebooks]
        nodes = {each.finish(cell).value for each, cell in zip(notebooks, cells)}
        assert len(nodes - {None}) == 2
        for each in notebooks:
            each.run("%stop_session")
        assert theirs.communicate("\n", timeout=100)[0] == "theirs 1\n"


def test_a_session_is_private(open_notebook, traces):
    notebook = open_notebook()
    address = notebook.evaluate("os.environ['RAY_ADDRESS']", TASK)
    wait_until(lambda: "Dashboard" in notebook.run("%status").text, 90, "the dashboard")
    listening = {
        connection.laddr.ip
        for process in traces.processes()
        for connection in process.net_connections("inet")
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    (record,) = traces.records()
    assert os.stat(record["folder"]).st_mode & 0o077 == 0

    ask = f"from ray._raylet import GcsClient; GcsClient(address={address!r}).get_all_node_info(5)"
    token = os.path.join(record["folder"], "token")
    for variables, allowed in (
        ({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": token}, True),
        ({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}, False),
        ({"RAY_AUTH_MODE": "disabled"}, False),
    ):
        brief = {"RAY_py_gcs_connect_timeout_s": "3", **variables}
        client = subprocess.run(
            [sys.executable, "-c", ask], env=kernel_environment(brief), capture_output=True
        )
        assert (client.returncode == 0) is allowed, client.stderr
    with open(token) as secret:
        assert secret.read() not in notebook.run("%env\n%status\n%session_logs all").text


@pytest.mark.full
@needs_root
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_outside_the_machine_is_contacted(tmp_path, traces):
    trace = tmp_path / "trace"
    wrapper = f"strace -f --seccomp-bpf -qq -e trace=connect,sendto,sendmsg,sendmmsg -o {trace}"
    cells = [TASK, "import time; time.sleep(25)", "%status", "!ss -Hltnu"]
    # The product must be quiet by itself, without what the tests' own wrapper sets.
    plain = dict.fromkeys(("RAY_USAGE_STATS_ENABLED", "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"))
    outcome = convert_after("true", cells, tmp_path, {**traces.variables, **plain}, wrapper)
    assert outcome.returncode == 0, outcome.stderr
    assert "Dashboard" in outcome.stdout
    listeners = set(re.findall(r"(?:LISTEN|UNCONN) +\d+ +\d+ +(\S+):\d+", outcome.stdout))
    assert listeners
    assert listeners <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}
    # Netlink is `ss` asking the kernel.
    calls = [line for line in trace.read_text().splitlines() if "AF_NETLINK" not in line]
    found = re.findall(r'inet_addr\("(.*?)"\)|inet_pton\(AF_INET6, "(.*?)"', "\n".join(calls))
    assert {v4 or v6 for v4, v6 in found} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [line for line in calls if "htons(53)" in line]


@needs_root
@pytest.mark.soak
def test_a_small_dev_shm_and_a_read_only_home(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    setup = f"mount -t tmpfs -o size=64m tmpfs /dev/shm; mount -t tmpfs -o ro tmpfs {home}"
    own_folders = dict.fromkeys(("XDG_STATE_HOME", "GLUE_RAY_CACHE_DIR", "IPYTHONDIR"))
    cells = ["print(len(ray.get(ray.put(bytes(10**8)))))", TASK, "%stop_session"]
    outcome = convert_after(setup, cells, tmp_path, {"HOME": home, **own_folders})
    assert outcome.returncode == 0, outcome.stderr
    for expected in ("100000000", "/dev/shm has 64 MB free", "Stopped session"):
        assert expected in outcome.stdout


@needs_root
@pytest.mark.soak
def test_a_full_disk(tmp_path):
    setup = "mount -t tmpfs -o size=64m tmpfs /mnt; mkdir /mnt/state"
    variables = {"TMPDIR": "/mnt", "XDG_STATE_HOME": "/mnt/state"}
    fill = "cat /dev/zero >/mnt/filler 2>/dev/null || true"
    cells = [TASK, f"!{fill}", "print('still', 'here')", "%stop_session", "%%local\n!ls /mnt"]
    outcome = convert_after(setup, cells, tmp_path, variables)
    assert outcome.returncode == 0, outcome.stderr
    assert "still here" in outcome.stdout
    assert "Stopped session" in outcome.stdout
    assert "glue-ray-" not in outcome.stdout.rpartition("Stopped session")[2]

    outcome = convert_after(setup, [f"%%local\n!{fill}", TASK], tmp_path, variables)
    assert outcome.returncode != 0
    assert "SessionStartError" in outcome.stderr
    assert "No space left on device" in outcome.stderr


def test_aws_settings_alone_start_a_local_session_and_never_call_aws(tmp_path, either_backend):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as aws:
        url = f"http://127.0.0.1:{aws.getsockname()[1]}"
        variables = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "a",
            "AWS_SECRET_ACCESS_KEY": "s",
        }
        with Notebook(tmp_path, variables) as notebook:
            notebook.run(f"%glue_version 4.0\n%worker_type G.1X\n%iam_role {ROLE}\n%connections db")
            first = notebook.fail("%region eu-west-1\n%number_of_workers 1\n\nimport os\n1 / 0")
            assert "on this machine" in first.text
            assert "line 5" in first.traceback
            (notice,) = (line for line in first.stderr.splitlines() if "no effect" in line)
            assert "%iam_role, %glue_version, %connections, %worker_type" in notice
            assert notebook.evaluate("os.environ['AWS_REGION']") == "eu-west-1"
            notebook.run("%status\n%list_sessions\n%stop_session")
        aws.setblocking(False)
        with pytest.raises(BlockingIOError):
            aws.accept()
