"""The notebook's settings: what was given, where the rest comes from, and the spec they make."""

from __future__ import annotations

import contextlib
import copy
import difflib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from glue_ray_magics.common.redact import MASK, redact, redact_value
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.settings.aws_profile import read_profile
from glue_ray_magics.settings.table import (
    GLUE_SERVICE_ARGUMENTS,
    SETTINGS,
    Scope,
    Setting,
)
from glue_ray_magics.settings.typed_text import find_placeholder, straighten, unquote
from glue_ray_magics.settings.value_parsers import Refused
from glue_ray_magics.settings.worker_sizes import is_glue_name

_DEFAULT = "the default"
_MAX_TAGS = 50
# These variables have other uses too, such as an address for ray.init or a sales region.
_MEANT_FOR_US = {
    "RAY_API_SERVER_ADDRESS": "https?://",
    "RAY_ADDRESS": "https?://",
    "region": r"[a-z]+(-[a-z]+)+-[0-9]+$",
}
_BY_GLUE_ARGUMENT = {
    argument: setting for setting in SETTINGS.values() for argument in setting.glue_arguments
}


class Sourced(NamedTuple):
    """A setting's value, and where it came from."""

    value: Any
    source: str  # completes "from ..."
    key: str = ""  # under which %%configure was given it


class Settings:
    """Values given in the notebook, over the environment and the AWS profile as they are now."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self.environment = environment
        self._given: dict[str, Sourced] = {}
        self._arguments: dict[str, str] = {}

    def __getitem__(self, name: str) -> Any:
        return self.lookup(name).value

    def lookup(self, name: str) -> Sourced:
        setting = SETTINGS[name]
        if name in self._given:
            return copy.deepcopy(self._given[name])
        for text, source in self._outside_values(setting):
            return Sourced(_parse(setting, text, source), source)
        return Sourced([] if setting.kind.is_list else setting.default, _DEFAULT)

    def is_set(self, name: str) -> bool:
        return name in self._given or any(self._outside_values(SETTINGS[name]))

    def show(self, name: str) -> str:
        """The value as users may see it."""
        return shown(SETTINGS[name], self.tags if name == "tags" else self[name])

    @property
    def tags(self) -> dict[str, str]:
        """The tags of all sources together."""
        setting, tags = SETTINGS["tags"], {}
        for text, source in reversed(list(self._outside_values(setting))):
            tags.update(_parse(setting, text, source))
        return tags | (self._given["tags"].value if "tags" in self._given else {})

    @property
    def arguments(self) -> dict[str, str]:
        """Custom %%configure arguments, each under its `--name`."""
        return dict(self._arguments)

    @property
    def installs_glue_packages(self) -> bool:
        """Unless told, only for a notebook that shows that it was written for Glue."""
        if self.is_set("glue_packages"):
            return bool(self["glue_packages"])
        names_a_glue_type = "worker_type" in self._given and is_glue_name(self["worker_type"])
        return (
            self.is_set("session_type") or names_a_glue_type or bool(self.given_in(Scope.GLUE_ONLY))
        )

    def assign(self, name: str, value: object, *, key: str = "") -> None:
        """Set from typed text or a literal; None, or no text where that is no value, unsets."""
        setting = SETTINGS[name]
        optional = setting.default is None and not setting.kind.is_list
        if value is None or (optional and isinstance(value, str) and not unquote(value)):
            self._given.pop(name, None)
            return
        parsed = _parse(setting, value)
        if name == "tags":
            parsed = (self._given[name].value if name in self._given else {}) | parsed
            if len(self.tags | parsed) > _MAX_TAGS:
                raise SettingError(f"%%tags: a session takes at most {_MAX_TAGS} tags.")
        self._given[name] = Sourced(parsed, "%%configure" if key else setting.label, key)

    def configure(self, entries: Mapping[Any, object]) -> list[str]:
        """Apply a %%configure body, all or nothing. Returns the settings and arguments it named."""
        names = []
        with self.all_or_nothing():
            for key, value in entries.items():
                if setting := setting_for_key(key):
                    self.assign(setting.name, value, key=key.strip())
                    names.append(setting.name)
                else:
                    names.append(self._assign_argument(key, value))
        return list(dict.fromkeys(names))

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the block's changes if it raises."""
        before = dict(self._given), dict(self._arguments)
        try:
            yield
        except BaseException:
            self._given, self._arguments = before
            raise

    def to_spec(self, notebook_magics: list[str]) -> SessionSpec:
        for name in SETTINGS:
            self.lookup(name)  # a bad value from the environment fails before anything starts
        self._refuse_contradictions()
        floor, ceiling = self["min_workers"], self["number_of_workers"]
        requirements = self["additional_python_modules"] + self["pip_install"]
        return SessionSpec(
            session_id=self._new_session_id(),
            number_of_workers=max(ceiling, floor or 1),
            min_workers=None if floor is None else max(floor, 1),
            object_memory_head=self["object_memory_head"],
            object_memory_worker=self["object_memory_worker"],
            requirements=list(dict.fromkeys(requirements)),
            variables={name[2:]: value for name, value in self._arguments.items()},
            tags=self.tags,
            idle_timeout=self["idle_timeout"],
            timeout=self["timeout"],
            start_timeout=self["start_timeout"],
            install_timeout=self["install_timeout"],
            keep=self["keep_session"],
            keras_version=self["keras_version"],
            framework_logs=self["framework_logs"],
            legacy_ray=self["legacy_ray"],
            glue_packages=self.installs_glue_packages,
            notebook_magics=list(notebook_magics),
        )

    def without_effect(self) -> list[str]:
        """Away from Glue, the AWS settings that were given in vain, written as users write them."""
        if self["cluster"] == "glue":
            return []
        unused = self.given_in(Scope.GLUE_ONLY)
        if self["cluster"] != "kubernetes":
            unused += self.given_in(Scope.GLUE_AND_KUBERNETES)
        if not self._reads_s3():
            applied = ("%profile", "%region") if self["cluster"] == "local" else ()
            unused += [label for label in self.given_in(Scope.AWS_ACCESS) if label not in applied]
        return unused + [name for name in GLUE_SERVICE_ARGUMENTS if name in self._arguments]

    def notes_on_unused(self) -> list[str]:
        """Lines for a session's start. A host may well set Kubernetes's variables for everyone."""
        notes = []
        if unused := self.without_effect():
            notes.append(f"These are for Glue, and have no effect here: {', '.join(unused)}.")
        typed = [SETTINGS[name] for name in self._given]
        unused = [setting.label for setting in typed if setting.scope is Scope.KUBERNETES_ONLY]
        if unused and self["cluster"] != "kubernetes":
            notes.append(f"These have no effect without %cluster kubernetes: {', '.join(unused)}.")
        return notes

    def given_in(self, scope: Scope) -> list[str]:
        """The labels of a scope's settings that were given to us, rather than to AWS's tools."""
        return [
            setting.label
            for setting in SETTINGS.values()
            if setting.scope is scope
            and (setting.name in self._given or self.environment.get(setting.own_variable))
        ]

    def _reads_s3(self) -> bool:
        lists = ("additional_python_modules", "pip_install", "extra_py_files", "s3_py_modules")
        return any("s3://" in str(self[name]) for name in (*lists, "working_dir_archive"))

    def _outside_values(self, setting: Setting) -> Iterator[tuple[str, str]]:
        """The texts that the environment and the profile offer, best first, with their sources."""
        for variable in (setting.own_variable, *setting.aws_names, *setting.variables):
            text = self.environment.get(variable, "").strip()
            if text and re.match(_MEANT_FOR_US.get(variable, ""), text, re.IGNORECASE):
                yield text, f"the environment variable {variable}"
        if setting.aws_names:
            chosen = None if setting.name == "profile" else self["profile"]
            profile = chosen or self.environment.get("AWS_PROFILE") or "default"
            keys = read_profile(profile, self.environment)
            for key in setting.aws_names:
                if keys.get(key):
                    yield keys[key], f"{key} in the AWS profile {profile}"

    def _assign_argument(self, key: object, value: object) -> str:
        if not isinstance(key, str) or not re.fullmatch(r"-*[\w.][\w.-]{0,125}", key.strip(), re.A):
            raise SettingError(
                f"%%configure cannot take the key {redact(repr(key))}. It takes a setting's name, "
                "or an argument's name of up to 126 letters, digits and . - _"
            )
        key = key.strip()
        name = "--" + key.lstrip("-")
        close = difflib.get_close_matches(key.replace("-", "_"), SETTINGS, n=1, cutoff=0.9)
        if close and not key.startswith("-"):
            raise SettingError(
                f'%%configure has no setting "{key}". Did you mean "{close[0]}"? '
                f'For an argument of your own, write "{name}".'
            )
        if value is None:
            self._arguments.pop(name, None)
            return name
        nested = isinstance(value, (dict, list, tuple))
        text = json.dumps(value, default=str, skipkeys=True) if nested else str(value)
        if re.search("[\0\ud800-\udfff]", text):
            raise SettingError(
                f'%%configure cannot take the value of "{key}": it holds a NUL or half a '
                "surrogate pair, which an environment variable cannot."
            )
        self._arguments[name] = text
        return name

    def _new_session_id(self) -> str:
        parts = (self["session_id_prefix"], self["session_id"] or str(uuid.uuid4()))
        session_id = "-".join(filter(None, parts))
        if len(session_id) > 255:
            raise SettingError(
                "%session_id_prefix and session_id make an id of over 255 characters. Shorten one."
            )
        return session_id

    def _refuse_contradictions(self) -> None:
        floor, ceiling = self["min_workers"], self["number_of_workers"]
        if floor is not None and floor > ceiling and self.is_set("number_of_workers"):
            raise SettingError(
                f"%min_workers {floor} is more than %number_of_workers {ceiling}. "
                f"Lower the first to {ceiling} or less, or raise the second."
            )
        if self.is_set("working_dir") and self.is_set("working_dir_archive"):
            raise SettingError(
                "%working_dir and the argument --working-dir both name the session's folder. "
                'Drop one: %working_dir "" unsets the first.'
            )


def setting_for_key(key: object) -> Setting | None:
    """The setting that a %%configure key names. As on Glue, "--region" is a custom argument."""
    if not isinstance(key, str):
        return None
    key = key.strip()
    return SETTINGS.get(key.lstrip("%")) or _BY_GLUE_ARGUMENT.get("--" + key.lstrip("-"))


def shown(setting: Setting, value: object) -> str:
    if value is None or value in ([], {}):
        return setting.default_text or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, list):
        return ", ".join(redact(item) for item in value)
    if isinstance(value, dict):
        return ", ".join(f"{key}={redact_value(key, item)}" for key, item in value.items())
    return redact(str(value))


def refusal_of(setting: Setting, value: object, reason: str, source: str = "") -> SettingError:
    """The error that names the setting, the value and what is allowed."""
    typed = redact(str(value).strip())
    if setting.name == "assume_role" and not typed.startswith("arn:"):
        typed = MASK  # it may be keys in any shape, so no pattern is trusted to find them
    typed = typed if len(typed) <= 200 else typed[:200] + "..."
    origin = f" (from {source})" if source else ""
    message = f"{setting.label} cannot take {typed!r}{origin}. It takes {setting.kind.allowed}."
    return SettingError(f"{message} {redact(reason)}".rstrip())


def _parse(setting: Setting, value: object, source: str = "") -> Any:
    kind = setting.kind
    try:
        if isinstance(value, Mapping):
            if kind.parse_mapping is None:
                raise Refused
            return kind.parse_mapping(value)
        if isinstance(value, (list, tuple, set)) and kind.is_list:
            if not all(isinstance(item, (str, os.PathLike)) for item in value):
                raise Refused
            value = ",".join(map(str, value))
        elif isinstance(value, (list, tuple, set)):
            raise Refused
        text = unquote(straighten(str(value)))
        if placeholder := find_placeholder(redact(text)):
            raise Refused(f"{placeholder} is a placeholder: put the real value there.")
        if not (text or kind.is_list) or re.search("[\0\ud800-\udfff]", text):
            raise Refused
        return kind.parse(text)
    except Refused as refusal:
        raise refusal_of(setting, value, str(refusal), source) from None
