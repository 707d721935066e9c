"""Stands in for KubeRay's operator and for a kubelet, neither of which can be installed here.

Comments name the functions of KubeRay 1.7.0 (ray-operator/controllers/ray) that each part follows.
"""

import contextlib
import threading

from glue_ray_magics.link.errors import ClusterError
from glue_ray_magics.link.frames import LinkBroken
from tests.backends.kubernetes.standin.kubelet import Kubelet
from tests.backends.kubernetes.standin.ray_clusters import reconcile_cluster
from tests.backends.kubernetes.standin.ray_jobs import reconcile_job


class StandIn:
    def __init__(self, admin, folder):
        self.kubelet = Kubelet(admin, folder)
        self.unwatched = set()  # namespaces that the operator ignores
        self._admin = admin
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._closed.set()
        self._thread.join()
        self.kubelet.close()

    def _run(self):
        while not self._closed.wait(0.2):
            with _tried_again():
                for job in self._watched("rayjobs"):
                    with _tried_again():
                        reconcile_job(self._admin.within(job), job)
                for cluster in self._watched("rayclusters"):
                    with _tried_again():
                        reconcile_cluster(self._admin.within(cluster), cluster)
            with _tried_again():
                self.kubelet.sync()

    def _watched(self, kind):
        listed = self._admin.list(kind)
        return [each for each in listed if each["metadata"]["namespace"] not in self.unwatched]


def _tried_again():
    """As in any controller, a conflict or a vanished object waits for the next round."""
    return contextlib.suppress(ClusterError, LinkBroken)
