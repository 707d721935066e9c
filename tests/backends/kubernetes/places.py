"""Where the tests make their clusters: a control plane of their own, or the current context."""

import contextlib
import itertools
import os
import shutil
import time

import pytest
import yaml

from glue_ray_magics.backends.kubernetes.rights import ROLE
from tests.backends.jobs import namespaces
from tests.backends.kubernetes.control_plane import DEFINITIONS, PROGRAMS, ControlPlane
from tests.backends.kubernetes.network import private_network
from tests.backends.kubernetes.objects import Objects
from tests.backends.kubernetes.standin import StandIn
from tests.support.notebook import wait_until

# `make test-kubernetes` sets it.
REAL = os.environ.get("TEST_ON_CURRENT_CONTEXT")
SMALL_NODES = {"GLUE_RAY_CLUSTER": "kubernetes", "GLUE_RAY_WORKER_TYPE": "cpu=4,memory=8Gi"}
_SETTLE_SECONDS = 1.0
_OURS = "app.kubernetes.io/managed-by=glue-ray-magics"


class Namespace:
    """`variables` make a `glue_ray` kernel use it."""

    def __init__(self, objects, variables):
        self.objects, self.name = objects, objects.namespace
        self.variables = {**SMALL_NODES, **variables}

    def ray_jobs(self):
        return self.objects.list("rayjobs", _OURS)

    def pod_names(self, kind):
        pods = self.objects.list("pods", f"{_OURS},ray.io/node-type={kind}")
        return [pod["metadata"]["name"] for pod in pods]

    def leftovers(self):
        ended = ("Complete", "Failed")
        jobs = self.ray_jobs()
        found = [
            job for job in jobs if job.get("status", {}).get("jobDeploymentStatus") not in ended
        ]
        for kind in ("rayclusters", "pods", "secrets"):
            found += self.objects.list(kind)
        names = [each["metadata"]["name"] for each in found]
        return [name for name in names if name.startswith("glue-ray-")]

    def assert_clean(self, seconds=60):
        """It must stay so: an operator that is a round behind could still make a pod."""
        clean_since = time.monotonic()
        deadline = clean_since + seconds
        while (left := self.leftovers()) or time.monotonic() < clean_since + _SETTLE_SECONDS:
            if left:
                clean_since = time.monotonic()
                assert clean_since < deadline, f"left behind: {left}"
            time.sleep(0.1)

    def clear(self):
        for job in self.ray_jobs():
            self.objects.delete("rayjobs", job["metadata"]["name"])
        self.assert_clean()


class OwnKubernetes:
    def __init__(self, plane, standin):
        self.plane, self.standin = plane, standin
        self._numbers = itertools.count()

    def new_namespace(self):
        """Its user, the account `notebook`, has exactly the Role that we ship."""
        name = f"team-{next(self._numbers)}"
        self.plane.admin.create("namespaces", {"metadata": {"name": name}})
        objects = self.plane.admin.within(name)
        objects.create("serviceaccounts", {"metadata": {"name": "notebook"}})
        role = objects.create("roles", yaml.safe_load(ROLE.read_bytes()))["metadata"]["name"]
        binding = {"metadata": {"name": role}, "roleRef": {"kind": "Role", "name": role}}
        binding["subjects"] = [{"kind": "ServiceAccount", "name": "notebook"}]
        objects.create("rolebindings", binding)
        token = objects.create("serviceaccounts", {}, "notebook/token")["status"]["token"]
        path = self.plane.write_kubeconfig(self.plane.folder / name, {"token": token}, name)
        wait_until(lambda: objects.find("serviceaccounts", "default"), 60)
        return Namespace(objects, {"KUBECONFIG": str(path), "NO_PROXY": "*", "no_proxy": "*"})


class CurrentContext:
    """Someone's real cluster. Its namespace must have no sessions that matter."""

    def new_namespace(self):
        objects = Objects.of(os.environ)
        variables = {"GLUE_RAY_ADDITIONAL_PYTHON_MODULES": os.environ.get("PACKAGES", "")}
        variables["GLUE_RAY_KUBERNETES_IMAGE"] = os.environ.get("IMAGE", "")
        namespace = Namespace(objects.within(objects.api.login.namespace), variables)
        if namespace.leftovers():
            pytest.exit(f"Namespace {namespace.name} has sessions, which these tests would end.")
        return namespace

    def __getattr__(self, name):
        pytest.skip("it needs the tests' own control plane")


@contextlib.contextmanager
def kubernetes(folder):
    if REAL:
        yield CurrentContext()
        return
    if not DEFINITIONS.is_dir():
        pytest.skip("KubeRay's definitions in ../shared/kubernetes are not here")
    if not (PROGRAMS.is_dir() and namespaces.available() and shutil.which("setpriv")):
        pytest.skip("needs root, iproute2, namespaces and `make setup-kubernetes`")
    with private_network(), contextlib.closing(ControlPlane(folder)) as plane:
        plane.start()
        with contextlib.closing(StandIn(plane.admin, folder)) as standin:
            yield OwnKubernetes(plane, standin)


@contextlib.contextmanager
def running_kubernetes(folder):
    """Yields the environment variables that give a `glue_ray` kernel two pods of 8 CPUs."""
    with kubernetes(folder) as place:
        namespace = place.new_namespace()
        pods = {"GLUE_RAY_MIN_WORKERS": "2", "GLUE_RAY_WORKER_TYPE": "cpu=8,memory=8Gi"}
        yield {**namespace.variables, **pods}
        namespace.assert_clean()
