"""`%help` and docs/magics.md, which running this module with `python -m` writes."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from glue_ray_magics.settings.settings import shown
from glue_ray_magics.settings.table import SETTINGS, Form, Scope, Setting

PAGE = Path(__file__).parents[3] / "docs" / "magics.md"

_Row = tuple[str, str]  # usage, description

_ACTIONS: dict[str, list[_Row]] = {
    "Sessions": [
        ("%glue_ray [off]", "Run cells on a session, or with `off` in the notebook kernel."),
        ("%status", "Show the session's state, nodes and settings."),
        ("%session_id", "Show the session's id."),
        ("%list_sessions", "List the sessions where `%cluster` points."),
        (
            "%reconnect [ID]",
            "Attach to a running session, by default the only kept one, and show its last cell. "
            "After a page reload, it shows the running cell at once.",
        ),
        (
            "%session_output [ID] [--cell N]",
            "Show a recent cell's output again, and follow it live. `--list` numbers the cells.",
        ),
        ("%stop_session [ID]", "End the session."),
        ("%delete_session [ID]", "The same as `%stop_session`."),
        ("%session_logs [LINES|all]", "Show the end of the session's logs."),
        ("%kubernetes_manifest", "Show the RayJob that a session on Kubernetes would get."),
        ("%%configure", "Give several settings and custom arguments. With no body, show them."),
        ("%help [NAME]", "List the magics, or describe one."),
    ],
    "Between notebook and session": [
        ("%%local", "Run the cell in the notebook kernel."),
        ("%push NAME...", "Copy variables to the session."),
        ("%pull NAME...", "Copy variables from the session."),
        ("%upload PATH [DEST]", "Copy a file or folder to the session."),
        ("%download PATH [DEST]", "Copy a file or folder from the session."),
    ],
    "On the session": [
        ("%%distributed", "Run the cell on every worker, and share its training among them."),
        ("%stacks", "Show what the session and its workers are doing now."),
        ("%pip install PACKAGE...", "Add packages to the running session."),
        ("%matplot plt", "Show the current Matplotlib figure."),
        ("%plotly FIGURE", "Show a Plotly figure."),
    ],
}

_OPENING = """\
Look up any magic or setting here, or with `%help` in a notebook. Give settings before the first
cell with code:

```ipython
%number_of_workers 4     # set it
%number_of_workers       # show its value, and where that came from
%help number_of_workers
```"""

DISTRIBUTED_OPTIONS: list[_Row] = [
    (
        "--workers N",
        "The number of workers. Default: one per GPU, or else one per node, on up to "
        "`%number_of_workers` nodes.",
    ),
    (
        "--min-workers N",
        "Start once this many fit, and grow later. Default: `--workers`, or 1.",
    ),
    ("--cpus N", "Threads per worker. Default: the node's, divided among its workers."),
    (
        "--gpus N",
        "GPUs per worker, or a share of one such as 0.5. Default: 1 if the cluster has "
        "enough, else 0.",
    ),
    (
        "--checkpoint PATH",
        "Keep snapshots of each fit in this folder or at this `s3://` URL, and resume "
        "from them. Quote a path with spaces.",
    ),
    ("--max-restarts N", "How many lost workers the cell outlives. Default: 3."),
    ("--no-check", "Do not compare steps with the whole batch's. The result may then differ."),
    ("--no-scope", "Do not share the models that the cell builds: each worker has its own."),
    ("--restart", "Start new workers first."),
    ("--stop", "End the workers after the cell, which may be empty. That frees their GPUs."),
]
DISTRIBUTED_NAMES: list[_Row] = [
    ("rank", "This worker's number, from 0."),
    ("world_size", "How many workers there are."),
    ("shard(data, ...)", "This worker's part of each batch, for `fit` or a loop of your own."),
    ("shard.sum(value)", "A value's total over all workers."),
    ("shard.gather(value)", "A list of every worker's value."),
    ("strategy", "A `MultiWorkerMirroredStrategy`, for code that needs one."),
]
_DISTRIBUTED = {
    ("Option", "Meaning"): DISTRIBUTED_OPTIONS,
    ("Name", "Value on each worker"): DISTRIBUTED_NAMES,
}

_PRECEDENCE = """\
A setting comes from its magic or `%%configure`, else from `GLUE_RAY_<NAME>` (such as
`GLUE_RAY_NUMBER_OF_WORKERS`), else from AWS's variable for it, else from the AWS profile, else it
has its default. With no argument, its magic shows the value and where that came from."""

_TYPING = """\
## Writing values

| You write | It means |
|---|---|
| `%idle_timeout 9  # short` | 9. A `#` with no space before it is part of the value. |
| `%worker_type "z.2x"` | `Z.2X`. Quotes and the letter case of a choice do not matter. |
| `%additional_python_modules pandas>=1,<3, ray[data,train]` | Two requirements. |
| `%additional_python_modules []` | An empty list. A list replaces the one before it. |
| `%session_id_prefix ""` | Unset, for a setting that has no fixed default. |
| `%number_of_workers {n}`, `$n`, `${N}` | A name in the notebook kernel, else in its environment. |

The notebook kernel knows the names set by `%%local` cells, by `%pull`, and by cells that only
assign literals. For a plain `$`, `{` or `}`, write it twice.

Our magics work at the top level of a cell, above, between or below code, and the parts run in
order. A value that a magic cannot take fails the cell there and changes nothing. While a session
runs, most settings are kept for the next one, and a notice says so. `%etl`, `%streaming` and
`%%sql` are refused: they are for Spark.

## %%configure

The body is JSON or a Python literal. It may hold comments and the notebook kernel's names, and is
never run. Repeats add up, and `null` unsets.

```python
%%configure
{
    "number_of_workers": 3,          # any setting, by its name
    "--pip-install": "toolz,attrs",  # Glue's argument for a setting
    "--stage": "trial",              # your own: os.environ["stage"] on the session
}
```

Passwords in URLs, and the values of arguments with names such as `--api-token`, are masked
wherever they are shown."""


def labels() -> dict[str, str]:
    """Every magic's name, and that name with its one or two percent signs."""
    usages = (usage.split()[0] for rows in _sections().values() for usage, _ in rows)
    return {label.lstrip("%"): label for label in usages if label.startswith("%")}


def docstring(setting: Setting) -> str:
    return (
        f"{_usage(setting)}\n\n{setting.summary}\n\n"
        f"It takes {setting.kind.allowed}. Default: {shown(setting, setting.default)}."
    )


def help_bundle(name: str = "") -> dict[str, str]:
    """`%help`'s output, for all magics or for one, as Markdown and as text."""
    markdown, text = [], []
    for title, rows in _sections().items():
        rows = [row for row in rows if not name or row[0].split()[0].lstrip("%") == name]
        if rows:
            markdown += [f"#### {title}", _usage_table(rows)]
            text.append("\n".join([title, *map(_text_row, rows)]))
    if name == "distributed":
        for headings, rows in _DISTRIBUTED.items():
            markdown.append(_usage_table(rows, headings))
            text.append("\n".join([f"{headings[0]}s", *map(_text_row, rows)]))
    if not name or name in SETTINGS:
        markdown.append(_PRECEDENCE)
        text.append(_PRECEDENCE.replace("`", ""))
    return {"text/markdown": "\n\n".join(markdown), "text/plain": "\n\n".join(text)}


def page() -> str:
    blocks = [
        "# Magics",
        "<!-- Written by `python -m glue_ray_magics.notebook.magics.reference`; edit that. -->",
        _OPENING,
    ]
    for title, rows in _sections().items():
        blocks += [f"## {title}", _usage_table(rows)]
    sources = (
        (
            f"`{setting.name}`",
            setting.kind.allowed,
            _code_list([*setting.aws_names, *setting.variables]),
            _code_list(setting.glue_arguments),
        )
        for setting in SETTINGS.values()
    )
    blocks += [
        "## Where a setting comes from",
        _PRECEDENCE,
        "AWS's lower-case variables, except `session_id` and `request_origin`, "
        "are also the keys in a profile. "
        "Ray's variables count only when they hold an HTTP address, and `region` only when it "
        "looks like one of AWS's.",
        _table(("Setting", "Takes", "Other variables", "Also in `%%configure` as"), sources),
        _TYPING,
        "## %%distributed",
        "Options apply to their own cell. [Training](training.md) and [Workers](workers.md) have "
        "examples.",
        *(_usage_table(rows, headings) for headings, rows in _DISTRIBUTED.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def _sections() -> dict[str, list[_Row]]:
    def rows(*scopes: Scope) -> list[_Row]:
        return [_setting_row(each) for each in SETTINGS.values() if each.scope in scopes]

    return {
        **_ACTIONS,
        "Settings": rows(Scope.EVERYWHERE, Scope.NOT_ON_GLUE, Scope.GLUE_AND_KUBERNETES),
        "Settings for Kubernetes": rows(Scope.KUBERNETES_ONLY),
        "Settings for AWS access": rows(Scope.AWS_ACCESS),
        "Settings that only Glue uses": rows(Scope.GLUE_ONLY),
    }


def _usage(setting: Setting) -> str:
    if setting.form is Form.CONFIGURE_KEY:
        return f'"{setting.label}": {setting.kind.metavar}'
    return f"{setting.label} {setting.kind.metavar}".rstrip()


def _setting_row(setting: Setting) -> _Row:
    description = setting.summary
    if setting.form is Form.CONFIGURE_KEY:
        description = f"In `%%configure`. {description}"
    if setting.default is not None or setting.default_text:
        description += f" Default: {shown(setting, setting.default)}."
    return _usage(setting), description


def _text_row(row: _Row) -> str:
    usage, description = row
    return textwrap.fill(
        description.replace("`", ""),
        100,
        initial_indent=f"  {usage:34}",
        subsequent_indent=" " * 36,
    )


def _usage_table(rows: list[_Row], headings: _Row = ("Magic", "What it does")) -> str:
    return _table(headings, ((f"`{usage}`", text) for usage, text in rows))


def _code_list(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(re.sub(r"\|", r"\\|", cell) for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
