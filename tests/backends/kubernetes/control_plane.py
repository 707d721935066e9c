"""A real etcd, API server, scheduler and controller manager, with KubeRay's real definitions."""

import contextlib
import gzip
import json
import secrets
import subprocess

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.link.frames import LinkBroken
from tests.backends.jobs.cluster import ROOT
from tests.backends.kubernetes.network import API_SERVER
from tests.backends.kubernetes.objects import Objects
from tests.support.notebook import wait_until

PROGRAMS = ROOT / ".venvs/kubernetes/bin"
DEFINITIONS = ROOT.parent / "shared/kubernetes"
SERVER = f"https://{API_SERVER}:6443"
ISSUER = "https://kubernetes.default.svc"
_ETCD = "http://127.0.0.1:2379"
_CONTROLLERS = "garbagecollector,serviceaccount,namespace,resourcequota,root-ca-cert-publisher"


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.authority = folder / "certs/apiserver.crt"
        self.signing_key = folder / "accounts.key"
        self._servers = []

    def start(self):
        key = rsa.generate_private_key(65537, 2048)
        self.signing_key.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
        )
        token = secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self._run("etcd", data_dir="etcd", listen_client_urls=_ETCD, advertise_client_urls=_ETCD)
        self._run(
            "kube-apiserver",
            etcd_servers=_ETCD,
            cert_dir="certs",
            bind_address=API_SERVER,
            advertise_address=API_SERVER,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="198.51.100.0/24",
            authorization_mode="RBAC",
            token_auth_file="tokens.csv",
            service_account_issuer=ISSUER,
            service_account_key_file=self.signing_key,
            service_account_signing_key_file=self.signing_key,
            kubelet_preferred_address_types="InternalIP",
        )
        kubeconfig = self.write_kubeconfig(self.folder / "admin", {"token": token})
        self.admin = Objects.of({"KUBECONFIG": str(kubeconfig)})
        wait_until(self._is_ready, 120, "a ready API server")
        # The garbage collector looks for new kinds only twice a minute, so these come first.
        for path in sorted(DEFINITIONS.glob("*.yaml.gz")):
            definition = yaml.load(gzip.decompress(path.read_bytes()), yaml.CSafeLoader)
            self.admin.create("customresourcedefinitions", definition)
        wait_until(self.serves_kuberay, 60, "KubeRay's definitions")
        alone = {"kubeconfig": kubeconfig, "leader_elect": "false", "secure_port": 0}
        self._run("kube-scheduler", **alone)
        self._run(
            "kube-controller-manager",
            root_ca_file=self.authority,
            controllers=_CONTROLLERS,
            **alone,
        )

    def serves_kuberay(self):
        return len((self.admin.api.find("/apis/ray.io/v1") or {}).get("resources", [])) >= 4

    def write_kubeconfig(self, path, user, namespace="default", **cluster):
        cluster = {"server": SERVER, "certificate-authority": str(self.authority), **cluster}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        entries = {"cluster": cluster, "user": user, "context": context}
        config = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        path.write_text(json.dumps({**config, "current-context": "test"}))
        return path

    def close(self):
        for server in self._servers:
            server.kill()
            server.wait()

    def _is_ready(self):
        assert all(server.poll() is None for server in self._servers), f"see {self.folder}"
        with contextlib.suppress(LinkBroken, GlueRayError):
            return self.admin.api.send("GET", "/readyz", (2, 5)).ok
        return False

    def _run(self, program, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        # They end with the test process, however that ends.
        command = ["setpriv", "--pdeathsig", "KILL", PROGRAMS / program, *flags]
        with (self.folder / f"{program}.log").open("w") as log:
            self._servers.append(
                subprocess.Popen(command, cwd=self.folder, env={}, stdout=log, stderr=log)
            )
