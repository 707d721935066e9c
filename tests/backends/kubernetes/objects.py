"""Reads and writes Kubernetes objects, for tests and for the stand-in."""

from glue_ray_magics.backends.kubernetes.api import Api
from glue_ray_magics.backends.kubernetes.login import Login

_GROUPS = {
    "rayjobs": "ray.io",
    "rayclusters": "ray.io",
    "roles": "rbac.authorization.k8s.io",
    "rolebindings": "rbac.authorization.k8s.io",
    "customresourcedefinitions": "apiextensions.k8s.io",
}


class Objects:
    """Of one namespace or, with none, of the whole cluster."""

    def __init__(self, api, namespace=None):
        self.api, self.namespace = api, namespace

    @classmethod
    def of(cls, environment):
        return cls(Api(Login(None, environment), ""))

    def within(self, owner):
        """The namespace of that name, or of that object."""
        return Objects(
            self.api, owner if isinstance(owner, str) else owner["metadata"]["namespace"]
        )

    def list(self, kind, selector=""):
        return self.api.call("GET", self._path(kind), params={"labelSelector": selector})["items"]

    def get(self, kind, name):
        return self.api.call("GET", self._path(kind, name))

    def find(self, kind, name):
        return self.api.find(self._path(kind, name))

    def create(self, kind, body, under=""):
        return self.api.call("POST", self._path(kind, under), json=body)

    def patch(self, kind, name, change):
        style = "json" if isinstance(change, list) else "merge"
        headers = {"Content-Type": f"application/{style}-patch+json"}
        return self.api.call("PATCH", self._path(kind, name), json=change, headers=headers)

    def set_status(self, kind, body, status):
        if status != body.get("status"):
            path = self._path(kind, f"{body['metadata']['name']}/status")
            self.api.call("PUT", path, json={**body, "status": status})

    def delete(self, kind, name, **options):
        self.api.call("DELETE", self._path(kind, name), json=options)

    def _path(self, kind, name=""):
        group = f"/apis/{_GROUPS[kind]}/v1" if kind in _GROUPS else "/api/v1"
        namespace = f"/namespaces/{self.namespace}" if self.namespace else ""
        return f"{group}{namespace}/{kind}/{name}".rstrip("/")


def owned_by(owner, kind):
    reference = {"apiVersion": "ray.io/v1", "kind": kind, "controller": True}
    return [{**reference, "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"]}]
