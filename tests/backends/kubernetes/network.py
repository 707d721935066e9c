"""A private network for the control plane, the notebook and the pods. It has no way out."""

import contextlib
import ctypes
import http.client
import json
import os
import subprocess

API_SERVER = "192.0.2.1"
KUBELET = "192.0.2.2"  # the stand-in calls pods from here, so that a firewall can tell it apart
_CLONE_NEWNET = 0x40000000


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def private_network():
    """Moves the calling thread, and with it every thread and process that it starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            ip("link set lo up", "link add pods address 02:00:00:00:00:01 type bridge")
            ip(*(f"address add {each}/24 dev pods" for each in (API_SERVER, KUBELET)))
            ip("link set pods up", f"rule add from {KUBELET} lookup main priority 10")
            yield
        finally:
            libc.setns(before.fileno(), _CLONE_NEWNET)


@contextlib.contextmanager
def firewall_before_the_pods():
    """Like a security group that keeps the control plane from the dashboards."""
    rule = "to 192.0.2.0/24 ipproto tcp dport 8265 prohibit priority 20"
    ip(f"rule add {rule}")
    try:
        yield
    finally:
        ip(f"rule del {rule}")


def ask_pod(address, port, path, token="", body=None):
    """The status and the text of the answer, or 0 if there is none."""
    connection = http.client.HTTPConnection(address, port, 5, source_address=(KUBELET, 0))
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    except (OSError, http.client.HTTPException):
        return 0, ""
    finally:
        connection.close()
