"""One machine's kubelet: it runs the pods that the real scheduler gives it, and reports on them."""

import base64
import contextlib
import itertools

from tests.backends.kubernetes.network import KUBELET, ask_pod
from tests.backends.kubernetes.standin.port_forward import PORT, serving_port_forwards
from tests.backends.kubernetes.standin.sandbox import IMAGES, Sandbox

ENDLESS_PULL = "example.invalid/endless"
_MOST_RUNNING = 4


class Kubelet:
    def __init__(self, admin, folder):
        self.sandboxes = {}  # by the pod's name
        self._admin, self._folder = admin, folder
        self._addresses = (f"192.0.2.{number}" for number in itertools.cycle(range(10, 250)))
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(
            serving_port_forwards(folder, lambda pod: self.sandboxes[pod].address)
        )
        room = {"cpu": "32", "memory": "256Gi", "pods": str(_MOST_RUNNING)}
        status = {
            "capacity": room,
            "allocatable": room,
            "addresses": [{"type": "InternalIP", "address": KUBELET}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
        }
        admin.create("nodes", {"metadata": {"name": "machine"}, "status": status})
        admin.patch("nodes", "machine", {"spec": {"taints": None}})

    def sync(self):
        pods = [pod for pod in self._admin.list("pods") if pod["spec"].get("nodeName")]
        staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        for name in self.sandboxes.keys() - {pod["metadata"]["name"] for pod in staying}:
            self.sandboxes.pop(name).close()
        for pod in pods:
            objects = self._admin.within(pod)
            if pod not in staying:
                objects.delete("pods", pod["metadata"]["name"], gracePeriodSeconds=0)
            elif pod["status"]["phase"] != "Failed":
                objects.set_status("pods", pod, _changed(pod["status"], self._status(pod)))

    def close(self):
        self._stack.close()
        for sandbox in self.sandboxes.values():
            sandbox.close()

    def _status(self, pod):
        name, image = pod["metadata"]["name"], pod["spec"]["containers"][0]["image"]
        container = {"name": "ray", "image": image, "imageID": "", "ready": False}
        container.update(restartCount=0, state={"waiting": {"reason": "ContainerCreating"}})
        pending = {"containerStatuses": [container]}
        if not (image in (*IMAGES, ENDLESS_PULL) or image.startswith("rayproject/ray:")):
            message = f'failed to pull and unpack image "{image}": {image}: not found'
            container["state"] = {"waiting": {"reason": "ErrImagePull", "message": message}}
            return pending
        # The first round reports a pull, as for any image.
        if image == ENDLESS_PULL or "containerStatuses" not in pod["status"]:
            return pending
        sandbox = self.sandboxes.get(name) or self._start(pod)
        if not sandbox:
            return pending
        self.sandboxes[name] = sandbox
        phase, state = "Running", {"running": {}}
        if (end := sandbox.end()) and pod["spec"]["restartPolicy"] == "Never":
            phase, state = "Failed", {"terminated": end}
        elif end:
            sandbox.restarts, sandbox.last_end = sandbox.restarts + 1, end
            sandbox.start()
        # KubeRay's initLivenessAndReadinessProbe
        sandbox.is_ready = not end and (
            sandbox.is_ready or ask_pod(sandbox.address, 52365, "/api/healthz")[0] == 200
        )
        container.update(imageID=image, state=state, ready=sandbox.is_ready)
        container["restartCount"] = sandbox.restarts
        container["lastState"] = {"terminated": sandbox.last_end} if sandbox.last_end else {}
        ready = {"type": "Ready", "status": str(sandbox.is_ready)}
        return {**pending, "phase": phase, "podIP": sandbox.address, "conditions": [ready]}

    def _start(self, pod):
        metadata, objects = pod["metadata"], self._admin.within(pod)
        cluster = metadata["labels"]["ray.io/cluster"]
        address = next(self._addresses)
        hosts = f"127.0.0.1 localhost\n{address} {metadata['name']}\n"
        if metadata["labels"]["ray.io/node-type"] == "worker":
            heads = [each for name, each in self.sandboxes.items() if f"{cluster}-head-" in name]
            if not heads:
                return None
            service = f"{cluster}-head-svc.{metadata['namespace']}.svc.cluster.local"
            hosts += f"{heads[0].address} {service}\n"
        request = f"{pod['spec']['serviceAccountName']}/token"
        files = {
            "hosts": hosts,
            "account/token": objects.create("serviceaccounts", {}, request)["status"]["token"],
            "account/ca.crt": objects.get("configmaps", "kube-root-ca.crt")["data"]["ca.crt"],
        }

        def value(variable):
            source = variable.get("valueFrom", {})
            if key := source.get("secretKeyRef"):
                secret = objects.get("secrets", key["name"])
                return base64.b64decode(secret["data"][key["key"]]).decode()
            return metadata["name"] if source else variable.get("value", "")

        containers = [
            (
                each["image"],
                {v["name"]: value(v) for v in each["env"]},
                each["command"] + each["args"],
            )
            for each in pod["spec"]["containers"]
        ]
        folder = self._folder / metadata["name"]
        folder.mkdir()
        return Sandbox(folder, metadata["name"], address, containers, files)


def _changed(status, wanted):
    """The server fills in empty fields, which must not look like a change in every round."""

    def holds(seen, part):
        if isinstance(part, dict):
            return isinstance(seen, dict) and all(holds(seen.get(key), part[key]) for key in part)
        if isinstance(part, list):
            return len(seen or []) == len(part) and all(map(holds, seen, part))
        return seen == part

    return status if holds(status, wanted) else {**status, **wanted}
