"""Every setting. The magics, validation, `%help` and the reference page are made from this."""

from __future__ import annotations

import os
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from glue_ray_magics.link.spec import TIMEOUT_MINUTES
from glue_ray_magics.settings import value_parsers as kinds
from glue_ray_magics.settings.worker_sizes import WORKER_TYPE


class Form(Enum):
    """How a setting is written in a notebook. The value is the mark before its name."""

    LINE_MAGIC = "%"
    CELL_MAGIC = "%%"
    CONFIGURE_KEY = ""


class Scope(Enum):
    """Where a setting has an effect, so that a session can name those that have none."""

    EVERYWHERE = auto()
    NOT_ON_GLUE = auto()
    AWS_ACCESS = auto()  # how the notebook reaches Glue and S3
    GLUE_ONLY = auto()
    KUBERNETES_ONLY = auto()
    GLUE_AND_KUBERNETES = auto()  # where machines are made for a session


@dataclass(frozen=True)
class Setting:
    """A row of the table. The magics, their checks and their help are all made from these."""

    name: str
    kind: kinds.Kind
    summary: str
    default: Any = None
    default_text: str = ""  # where the default is not one value
    scope: Scope = Scope.EVERYWHERE
    form: Form = Form.LINE_MAGIC
    aws_names: tuple[str, ...] = ()  # both environment variables and keys of an AWS profile
    variables: tuple[str, ...] = ()  # others' environment variables, read after `aws_names`
    glue_arguments: tuple[str, ...] = ()  # accepted by %%configure; the first is sent to Glue

    @property
    def label(self) -> str:
        """The setting as users write it."""
        if self.form is Form.CONFIGURE_KEY and self.glue_arguments:
            return self.glue_arguments[0]
        return self.form.value + self.name

    @property
    def own_variable(self) -> str:
        return f"GLUE_RAY_{self.name.upper()}"


_ID_LETTERS = "letters, digits and - / . _ #"

_SETTINGS = (
    Setting(
        "cluster",
        kinds.CLUSTER,
        "Where sessions run: on this machine, on the Ray cluster with that dashboard, on a "
        "cluster made for each on Kubernetes, or on Glue.",
        default="local",
        variables=("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"),
    ),
    Setting("session_type", kinds.SESSION_TYPE, "The same as `%glue_ray`.", default="glue_ray"),
    Setting(
        "number_of_workers",
        kinds.whole_number(1, 10_000),
        "The most Ray nodes, the head included. If unset, it rises to `%min_workers`.",
        default=2,
        aws_names=("glue_number_of_workers",),
    ),
    Setting(
        "min_workers",
        kinds.whole_number(0, 10_000),
        "The fewest Ray nodes. The head always runs.",
        default_text="all on this machine, 1 elsewhere",
        glue_arguments=("--auto-scaling-ray-min-workers", "--min-workers"),
    ),
    Setting(
        "worker_type",
        WORKER_TYPE,
        "Each node's size on Kubernetes, by Glue's name or as `cpu=4,memory=16Gi,gpu=1`. "
        "On Glue, Ray needs `Z.2X`.",
        default="Z.2X",
        scope=Scope.GLUE_AND_KUBERNETES,
        aws_names=("glue_worker_type",),
    ),
    Setting(
        "object_memory_head",
        kinds.PERCENT,
        "The share of the head's memory for Ray's object store.",
        glue_arguments=("--object_store_memory_head",),
    ),
    Setting(
        "object_memory_worker",
        kinds.PERCENT,
        "The share of each other node's memory for Ray's object store.",
        glue_arguments=("--object_store_memory_worker",),
    ),
    Setting(
        "additional_python_modules",
        kinds.PACKAGES,
        "Packages for the session and every worker: requirements, and local or S3 wheels.",
        aws_names=("glue_additional_python_modules",),
        glue_arguments=("--additional-python-modules",),
    ),
    Setting(
        "pip_install",
        kinds.PACKAGES,
        "More packages, added to `%additional_python_modules`.",
        form=Form.CONFIGURE_KEY,
        glue_arguments=("--pip-install",),
    ),
    Setting(
        "extra_py_files",
        kinds.FILES,
        "Python files and archives, local or in S3, to import in cells and on workers.",
        scope=Scope.NOT_ON_GLUE,
        aws_names=("glue_extra_py_files",),
        glue_arguments=("--extra-py-files",),
    ),
    Setting(
        "s3_py_modules",
        kinds.FILES,
        "Zip files in S3, each holding one package, to import in cells and on workers.",
        form=Form.CONFIGURE_KEY,
        glue_arguments=("--s3-py-modules",),
    ),
    Setting(
        "working_dir",
        kinds.local_path("a folder on this machine", os.path.isdir),
        "A local folder that becomes the session's, importable in cells and on workers.",
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "working_dir_archive",
        kinds.matching("URL", "the path or s3:// URL of one zip file", r"(?i)[^\x00-\x1f,]+\.zip"),
        "A zip file in S3 whose one top-level folder becomes the session's.",
        form=Form.CONFIGURE_KEY,
        glue_arguments=("--working-dir",),
    ),
    Setting(
        "start_timeout",
        kinds.MINUTES,
        "How long a cluster may take to come up, or to begin the session's job. Time in a queue "
        "and installing packages do not count.",
        default=10.0,
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "install_timeout",
        kinds.MINUTES,
        "How long installing packages may take.",
        default=10.0,
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "idle_timeout",
        kinds.MINUTES,
        "End the session after this long without a running cell.",
        default_text="60, or 720 for a kept session",
        aws_names=("glue_idle_timeout",),
    ),
    Setting(
        "timeout",
        kinds.MINUTES,
        "End the session this long after its start. Glue has a default of its own.",
        default=TIMEOUT_MINUTES,
        aws_names=("glue_timeout",),
    ),
    Setting(
        "keep_session",
        kinds.SWITCH,
        "Leave the session running when this kernel ends. With no argument, turns on.",
        default=False,
    ),
    Setting(
        "reconnect_timeout",
        kinds.MINUTES,
        "How long to keep trying when a session is out of reach.",
        default=10.0,
    ),
    Setting(
        "cluster_ca",
        kinds.local_path("a file of CA certificates in PEM form", os.path.isfile),
        "The certificate authority that signed the cluster's HTTPS certificate.",
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "keras_version",
        kinds.choice(2, 3),
        "Which Keras `tf.keras` is, in cells and in `%%distributed`.",
        default=2,
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "framework_logs",
        kinds.SWITCH,
        "Show Ray's and TensorFlow's routine messages in cells.",
        default=False,
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "legacy_ray",
        kinds.SWITCH,
        "Provide the names of Ray 2.0 to 2.4 that today's Ray has removed.",
        default=True,
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "glue_packages",
        kinds.SWITCH,
        "Install a package that Glue provided, such as `awswrangler`, when a cell imports it.",
        default_text="on after `%glue_ray` or a setting that only Glue has",
        scope=Scope.NOT_ON_GLUE,
    ),
    Setting(
        "session_id_prefix",
        kinds.matching("TEXT", f"up to 218 {_ID_LETTERS}", r"[-/._#A-Za-z0-9]{1,218}"),
        "Session ids become `TEXT-UUID`.",
        aws_names=("session_id_prefix", "glue_session_id_prefix"),
    ),
    Setting(
        "session_id",
        kinds.matching("TEXT", f"up to 255 {_ID_LETTERS}", r"(?!\.+$)[-/._#A-Za-z0-9]{1,255}"),
        "The next session's id, after any prefix.",
        default_text="a new UUID",
        form=Form.CONFIGURE_KEY,
        variables=("session_id",),
    ),
    Setting(
        "tags",
        kinds.TAGS,
        "Label the session, also while it runs. Repeats add up.",
        form=Form.CELL_MAGIC,
        aws_names=("glue_tags",),
    ),
    Setting(
        "kubernetes_context",
        kinds.NAME,
        "The kubeconfig's context to use.",
        default_text="the current one or, with no kubeconfig, this pod's account",
        scope=Scope.KUBERNETES_ONLY,
    ),
    Setting(
        "kubernetes_namespace",
        kinds.KUBERNETES_NAME,
        "Where sessions' clusters are made.",
        default_text="the context's",
        scope=Scope.KUBERNETES_ONLY,
    ),
    Setting(
        "kubernetes_image",
        kinds.matching("IMAGE", "an image such as rayproject/ray:TAG", r"(?a)\w[\w.:/@-]{0,511}"),
        "The pods' image, with Ray 2.52 or later.",
        default_text="Ray's own, of the release that we test",
        scope=Scope.KUBERNETES_ONLY,
    ),
    Setting(
        "kubernetes_service_account",
        kinds.KUBERNETES_NAME,
        "The account that the pods run as, which can give them access to S3.",
        scope=Scope.KUBERNETES_ONLY,
    ),
    Setting(
        "kubernetes_queue",
        kinds.KUBERNETES_NAME,
        "The Kueue queue in which a session waits for its turn.",
        scope=Scope.KUBERNETES_ONLY,
    ),
    Setting(
        "kubernetes_overlay",
        kinds.local_path("a YAML file on this machine", os.path.isfile),
        "Part of a RayJob, merged in last: tolerations, volumes and the like.",
        scope=Scope.KUBERNETES_ONLY,
    ),
    Setting(
        "profile",
        kinds.NAME,
        "The AWS profile for Glue, for S3 and for a session on this machine.",
        scope=Scope.AWS_ACCESS,
        aws_names=("glue_profile",),
    ),
    Setting(
        "region",
        kinds.matching("NAME", "a region such as us-east-1", r"[a-z0-9][a-z0-9_-]*", str.lower),
        "The AWS region for Glue, for S3 and for a session on this machine.",
        scope=Scope.AWS_ACCESS,
        aws_names=("region", "glue_region"),
        variables=("AWS_REGION", "AWS_DEFAULT_REGION"),
    ),
    Setting(
        "assume_role",
        kinds.ROLE_OR_CREDENTIALS,
        "The role, or the keys, with which this notebook calls Glue and S3.",
        scope=Scope.AWS_ACCESS,
        form=Form.CELL_MAGIC,
    ),
    Setting(
        "iam_role",
        kinds.matching("ARN", "an ARN such as arn:aws:iam::123456789012:role/Name", r"[!-~]+"),
        "The role that the session runs as.",
        default_text="the caller's, if that is a role",
        scope=Scope.GLUE_ONLY,
        aws_names=("glue_role_arn", "glue_iam_role"),
    ),
    Setting(
        "endpoint",
        kinds.HTTP_URL,
        "The address of Glue's API.",
        default_text="the region's",
        scope=Scope.GLUE_ONLY,
        aws_names=("glue_endpoint_url",),
    ),
    Setting(
        "glue_version",
        kinds.matching(
            "X.Y",
            "a version such as 4.0",
            r"[0-9]{1,3}\.[0-9]{1,3}",
            lambda text: f"{text}.0" if text.isdigit() else text,
        ),
        "Glue's version; Ray needs 4.0 or later.",
        default="4.0",
        scope=Scope.GLUE_ONLY,
        aws_names=("glue_version", "glue_glue_version"),
    ),
    Setting(
        "max_capacity",
        kinds.positive_number("DPU", "a number of DPUs above 0", 100_000),
        "Capacity, in place of a worker type and count.",
        scope=Scope.GLUE_ONLY,
        form=Form.CONFIGURE_KEY,
        aws_names=("glue_max_capacity",),
    ),
    Setting(
        "enable_data_catalog",
        kinds.SWITCH,
        "Let the session use the Glue Data Catalog.",
        default=True,
        scope=Scope.GLUE_ONLY,
        form=Form.CONFIGURE_KEY,
        aws_names=("glue_enable_data_catalog",),
        glue_arguments=("--enable-glue-datacatalog",),
    ),
    Setting(
        "request_origin",
        kinds.matching("TEXT", "up to 128 letters, digits and . - _", r"[.\-_A-Za-z0-9]{1,128}"),
        "The client's name in the request that creates the session.",
        default="GluePySparkKernel",
        scope=Scope.GLUE_ONLY,
        form=Form.CONFIGURE_KEY,
        variables=("request_origin",),
    ),
    Setting(
        "connections",
        kinds.NAMES,
        "Glue connections. Glue offers them to Spark sessions only.",
        scope=Scope.GLUE_ONLY,
        aws_names=("glue_connections",),
    ),
    Setting(
        "security_config",
        kinds.NAME,
        "A Glue security configuration. Glue offers them to Spark sessions only.",
        scope=Scope.GLUE_ONLY,
        aws_names=("glue_security_config",),
    ),
    Setting(
        "extra_jars",
        kinds.FILES,
        "Spark's jar files. Accepted so that shared setup cells run.",
        scope=Scope.GLUE_ONLY,
        aws_names=("glue_extra_jars",),
        glue_arguments=("--extra-jars",),
    ),
    Setting(
        "spark_conf",
        kinds.TEXT,
        "Spark's configuration. Accepted so that shared setup cells run.",
        scope=Scope.GLUE_ONLY,
        aws_names=("spark_conf", "glue_spark_conf"),
        glue_arguments=("--conf",),
    ),
)

SETTINGS = {setting.name: setting for setting in _SETTINGS}

# Custom arguments that mean something to Glue, and so nothing elsewhere.
GLUE_SERVICE_ARGUMENTS = ("--object_spilling_config", "--logging_configuration")
