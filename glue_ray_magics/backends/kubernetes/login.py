"""Which Kubernetes to use and as whom, read by the official client."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import NotSupportedError, SettingError

try:
    from kubernetes.client import Configuration
    from kubernetes.config import incluster_config, kube_config
    from kubernetes.config.config_exception import ConfigException
except ImportError as missing:
    raise NotSupportedError(
        f"%cluster kubernetes needs the package {missing.name}. Where the notebook's kernel runs, "
        "pip install 'glue-ray-magics[kubernetes]'."
    ) from None

_POD_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# From five minutes before a token expires, each question runs the plugin until one succeeds.
_RECHECK_SECONDS = 2.0
_RECHECK_AFTER_FAILURE_SECONDS = 30.0


class Login:
    """A context's server and credentials. Building it runs no plugin and reaches nothing.

    It keeps to that server, whatever the kubeconfig is changed to while a session runs.
    """

    def __init__(self, context: str | None, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._paths = environment.get("KUBECONFIG") or "~/.kube/config"
        self._lock = threading.Lock()
        self._configuration: Any = None
        self._next_check = 0.0
        self.plugin_failure = ""
        with self._reading():
            files = kube_config.KubeConfigMerger(self._paths)
            if files.config is None:
                self.context, self.namespace = None, self._pods_namespace(context)
            else:
                self.context = self._chosen_context(files, context)
                chosen = kube_config.KubeConfigLoader(files.config, self.context).current_context
                self.namespace = chosen["context"].get("namespace") or "default"

    def current(self) -> tuple[Any, str]:
        """The client's `Configuration`, and the Authorization header, renewed if that is due."""
        with self._lock:
            if self._configuration is None:
                self._load()
            elif time.monotonic() > self._next_check and self._configuration.refresh_api_key_hook:
                with self._hearing_the_plugin(), self._reading():
                    self._configuration.refresh_api_key_hook(self._configuration)
            return self._configuration, self._header()

    def renew(self, refused_header: str) -> None:
        """Read everything again: the user may have logged in anew."""
        with self._lock:
            if self._header() == refused_header:
                self._load()

    def _header(self) -> str:
        return str(self._configuration.api_key.get("BearerToken", "")).strip()

    def _load(self) -> None:
        loaded = Configuration()
        # The client's default comes from the environment, which requests reads more fully.
        loaded.proxy = None
        with self._hearing_the_plugin(), self._reading():
            if self.context:
                kube_config.load_kube_config(self._paths, self.context, loaded, False)
            else:
                incluster_config.InClusterConfigLoader(
                    str(_POD_ACCOUNT / "token"),
                    str(_POD_ACCOUNT / "ca.crt"),
                    environ=self._environment,
                ).load_and_set(loaded)
        if not loaded.host.startswith("https://") or not loaded.verify_ssl:
            raise SettingError(
                f"The context {self.context} does not check its server's certificate, and "
                "sessions always do. In the kubeconfig, give the cluster an https:// server and a "
                "certificate-authority, and remove insecure-skip-tls-verify."
            )
        if self._configuration is None or loaded.host == self._configuration.host:
            self._configuration = loaded

    def _pods_namespace(self, context: str | None) -> str:
        if context or not self._environment.get("KUBERNETES_SERVICE_HOST"):
            raise SettingError(
                f"There is no kubeconfig at {self._paths}. Name one in KUBECONFIG or, for EKS, "
                "make one with `aws eks update-kubeconfig --name CLUSTER`."
            )
        if not (_POD_ACCOUNT / "namespace").exists():
            raise SettingError(
                f"There is no kubeconfig at {self._paths}, and this pod has no account's token. "
                "Set automountServiceAccountToken in its spec, or name a kubeconfig in KUBECONFIG."
            )
        return (_POD_ACCOUNT / "namespace").read_text(encoding="utf-8").strip()

    def _chosen_context(self, files: Any, wanted: str | None) -> str:
        # Of several files kubectl follows the first, and the client would follow the last.
        current = (files.config_files[path].get("current-context") for path in files.paths)
        name = wanted or next(filter(None, current), None)
        names = [str(each["name"]) for each in files.config.value["contexts"]]
        if name not in names:
            lack = f"no context {name}" if name else "no current context"
            raise SettingError(
                f"The kubeconfig {self._paths} has {lack}. Choose one with %kubernetes_context; "
                f"it has {', '.join(names) or 'none'}."
            )
        return str(name)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """The parser's own message would quote the line, which may hold a token."""
        try:
            yield
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f" at line {mark.line + 1}" if mark else ""
            raise SettingError(
                f"The kubeconfig {self._paths} is not valid YAML{where}. Repair it."
            ) from None
        except (ConfigException, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise SettingError(
                f"The kubeconfig {self._paths} cannot be used: {_without_secrets(str(error))}. "
                "Check it with `kubectl config view`."
            ) from None

    @contextlib.contextmanager
    def _hearing_the_plugin(self) -> Iterator[None]:
        """The client tells of a failing plugin only on the root logger, and carries on."""

        def keep(record: logging.LogRecord) -> bool:
            if record.pathname != kube_config.__file__:
                return True
            self.plugin_failure = _without_secrets(record.getMessage())
            return False

        # With no handler there, logging would set up the user's root logger for good.
        root, handler = logging.getLogger(), logging.NullHandler()
        self.plugin_failure = ""
        root.addFilter(keep)
        root.addHandler(handler)
        try:
            yield
        finally:
            root.removeFilter(keep)
            root.removeHandler(handler)
            pause = _RECHECK_AFTER_FAILURE_SECONDS if self.plugin_failure else _RECHECK_SECONDS
            self._next_check = time.monotonic() + pause


def _without_secrets(message: str) -> str:
    """The client names an entry of the kubeconfig by printing all of it."""
    return redact(" ".join(re.sub(r"(?s)/?\{.*", "", message).split()))[:400].rstrip(".")
