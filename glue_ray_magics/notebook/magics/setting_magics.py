"""The magics that show and change settings, made from the table, and the refusals."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from glue_ray_magics.common.redact import redact_value
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.notebook.magics import reference
from glue_ray_magics.notebook.magics.arguments import expand, fill
from glue_ray_magics.notebook.magics.literal_body import read_literal
from glue_ray_magics.notebook.magics.spelling import SPARK_MAGICS, closest
from glue_ray_magics.settings.argument_limits import refuse_large_arguments
from glue_ray_magics.settings.settings import Settings, refusal_of, setting_for_key
from glue_ray_magics.settings.table import SETTINGS, Form, Setting
from glue_ray_magics.settings.typed_text import drop_comment, straighten
from glue_ray_magics.settings.value_parsers import SPARK_REFUSAL

LineMagic = Callable[[str], None]
CellMagic = Callable[[str, str], None]

_SHOWN_CHARACTERS = 500


class Host(Protocol):
    """What these magics need of the controller. `glue-ray migrate` stands in for it too."""

    @property
    def namespace(self) -> dict[str, Any]:
        """The notebook kernel's names."""

    def changed(self, names: list[str]) -> None:
        """These settings, or custom `--arguments`, were given. Raising takes them back."""


def setting_magics(
    settings: Settings, host: Host
) -> tuple[dict[str, LineMagic], dict[str, CellMagic]]:
    """The line magics and the cell magics, by name. Each takes its argument as it was typed."""
    magics = _SettingMagics(settings, host)
    line = {
        name: magics.line_magic(setting)
        for name, setting in SETTINGS.items()
        if setting.form is Form.LINE_MAGIC
    }
    # %%sql is refused when a cell is read, so that another extension's is not replaced.
    line |= {"etl": _spark_magic("etl"), "streaming": _spark_magic("streaming"), "help": _help}
    return line, magics.cell_magics()


def refuse_unknown(name: str, *, has_body: bool = False) -> NoReturn:
    """Fail for a magic that the cell reader took as meant for us, but that we do not have."""
    for marks in ("%", "%%"):
        if marks + name in SPARK_MAGICS:
            raise SettingError(f"{marks}{name} is for Spark. {SPARK_REFUSAL}")
    labels = reference.labels()
    if name in labels and labels[name].startswith("%%"):
        raise SettingError(f"%{name} is a cell magic: write %%{name}, with its body below.")
    if name in labels:
        raise SettingError(f"%%{name} is a line magic: write %{name}.")
    meant = closest(name, labels)
    hint = f"Did you mean {labels[meant]}? " if meant else ""
    typed = f"%%{name}" if has_body else f"%{name}"
    raise SettingError(f"There is no magic {typed}. {hint}%help lists them all.")


class _SettingMagics:
    """Makes the magics. One that fails leaves every setting as it was."""

    def __init__(self, settings: Settings, host: Host) -> None:
        self._settings = settings
        self._host = host

    def line_magic(self, setting: Setting) -> LineMagic:
        def magic(argument: str) -> None:
            typed = straighten(argument).strip().removeprefix("=").strip()
            if drop_comment(typed) or (typed and setting.kind.is_list):
                self._apply({setting.name: self._filled(setting, typed, expand)})
            elif setting.name == "keep_session":
                self._apply({setting.name: "on"})
            else:
                self._show(setting.name)

        magic.__name__ = setting.name
        magic.__doc__ = reference.docstring(setting)
        return magic

    def cell_magics(self) -> dict[str, CellMagic]:
        def configure(argument: str, body: str) -> None:
            """Give several settings and custom arguments, as JSON or a Python dict.

            With no body, show every setting that is not at its default.
            """
            entries = self._read("%%configure", argument, body)
            if entries is None:
                self._show_all()
            elif isinstance(entries, dict):
                filled = {key: self._entry(key, value) for key, value in entries.items()}
                self._apply(filled, configure=True)
            else:
                raise SettingError(
                    f"%%configure cannot take a {type(entries).__name__}. "
                    'It takes an object such as {"number_of_workers": 3}.'
                )

        def tags(argument: str, body: str) -> None:
            """Label the session with an object of text values, such as {"team": "vision"}."""
            self._apply_or_show("tags", self._read("%%tags", argument, body))

        def assume_role(argument: str, body: str) -> None:
            """Call Glue and S3 as a role, given its ARN, or with the keys in an object."""
            text = " ".join(map(drop_comment, [argument, *body.splitlines()]))
            bare = re.fullmatch(r"[\s{]*(arn:[^\s{}]+)[\s}]*", text)
            value = bare[1] if bare else self._read("%%assume_role", argument, body)
            self._apply_or_show("assume_role", self._entry("assume_role", value))

        return {"configure": configure, "tags": tags, "assume_role": assume_role}

    def _read(self, magic: str, argument: str, body: str) -> object:
        # Other kernels need -f to change a running session's settings.
        argument = re.sub(r"^(?:-f|--force)\b", "", argument.strip()).strip()
        text = f"{argument}\n{body}" if drop_comment(argument) else body
        return read_literal(magic, text, self._host.namespace)

    def _entry(self, key: object, value: object) -> object:
        setting = setting_for_key(key)
        if setting is None or setting.name == "tags" or not isinstance(value, str):
            return value
        return self._filled(setting, value, lambda *given: fill(*given, expressions=False))

    def _filled(
        self, setting: Setting, text: str, filler: Callable[[str, dict[str, Any]], str]
    ) -> str:
        try:
            return filler(text, self._host.namespace)
        except SettingError as error:
            raise refusal_of(setting, drop_comment(text), str(error)) from None

    def _apply_or_show(self, name: str, value: object) -> None:
        if value is None:
            self._show(name)
        else:
            self._apply({name: value})

    def _apply(self, entries: dict[str, object], *, configure: bool = False) -> None:
        with self._settings.all_or_nothing():
            if configure:
                names = self._settings.configure(entries)
            else:
                names = list(entries)
                for name, value in entries.items():
                    self._settings.assign(name, value)
            refuse_large_arguments(self._settings)
            report = [self._describe(name) for name in names]
            if names:
                self._host.changed(names)
        for line in report:
            print(line)

    def _describe(self, name: str) -> str:
        if name in SETTINGS:
            return f"{name}: {self._settings.show(name)}"
        value = self._settings.arguments.get(name)
        shown = "none" if value is None else redact_value(name, value)
        if len(shown) > _SHOWN_CHARACTERS:
            shown = f"{shown[:_SHOWN_CHARACTERS]}... ({len(shown):,} characters)"
        return f"{name}: {shown}"

    def _show(self, name: str) -> None:
        print(f"{self._describe(name)} (from {self._settings.lookup(name).source})")

    def _show_all(self) -> None:
        given = [name for name in SETTINGS if self._settings.is_set(name)]
        for name in given:
            self._show(name)
        for name in self._settings.arguments:
            print(f"{self._describe(name)} (from %%configure)")
        if not given and not self._settings.arguments:
            print("Every setting is at its default.")


def _spark_magic(name: str) -> LineMagic:
    def magic(argument: str) -> None:
        """Refused: this kernel runs Ray sessions."""
        refuse_unknown(name)

    return magic


def _help(argument: str) -> None:
    """List the magics, or describe the one that is named."""
    from IPython.display import publish_display_data

    name = drop_comment(argument).lstrip("%")
    if name and name not in reference.labels():
        refuse_unknown(name)
    publish_display_data(reference.help_bundle(name))
