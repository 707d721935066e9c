"""`%status` and the lists of sessions and cells, each as text and as HTML."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from urllib.parse import urlsplit

from glue_ray_magics.link.session_calls import Status
from glue_ray_magics.link.spec import SessionInfo
from glue_ray_magics.session.backend import SessionSummary
from glue_ray_magics.session.durations import duration
from glue_ray_magics.session.history import ending
from glue_ray_magics.session.listing import HEADINGS, format_tags, listing_rows, text_table

_CELL = '<{0} style="text-align:left">{1}</{0}>'


def status_card(info: SessionInfo, status: Status) -> dict[str, str]:
    rows = _rows(info, status)
    cells = [(html.escape(label), html.escape(text)) for label, text in rows]
    url = status.get("dashboard_url") or info.dashboard_url
    if url and urlsplit(url).scheme in ("http", "https"):
        advice = _dashboard_advice(url, status.get("dashboard_token_file"))
        link = f'<a href="{html.escape(url)}" target="_blank">{html.escape(url)}</a>'
        rows.append(("Dashboard", url + advice))
        cells.append(("Dashboard", link + html.escape(advice)))
    body = [_CELL.format("th", label) + _CELL.format("td", text) for label, text in cells]
    return {"text/plain": text_table(rows), "text/html": _html_table(body)}


def sessions_table(place: str, sessions: Sequence[SessionSummary]) -> dict[str, str]:
    if not sessions:
        return {"text/plain": f"There are no sessions on {place}."}
    return table([HEADINGS, *listing_rows(sessions)])


def table(lines: Sequence[Sequence[str]]) -> dict[str, str]:
    """The first line holds the headings."""
    headings, *rows = lines
    body = ["".join(_CELL.format("th", heading) for heading in headings)]
    body += ["".join(_CELL.format("td", html.escape(text)) for text in row) for row in rows]
    return {"text/plain": text_table(lines), "text/html": _html_table(body)}


def _rows(info: SessionInfo, status: Status) -> list[tuple[str, str]]:
    kept = "; it outlives this notebook (%keep_session)" if status.get("kept") else ""
    rows = {"Session": info.session_id, "State": status.get("state", "READY") + kept}
    rows["Place"] = info.place
    if last_cell := status.get("last_cell"):
        rows["Last cell"] = ending(last_cell)
    nodes = {"alive": status.get("nodes_alive"), "asked for": status.get("nodes_asked")}
    rows["Nodes"] = ", ".join(f"{n} {word}" for word, n in nodes.items() if n is not None)
    for label, amounts, unit, scale in (
        ("CPU", status.get("cpu"), "", 1),
        ("GPU", status.get("gpu"), "", 1),
        ("Memory (head)", status.get("memory"), " GiB", 2**30),
        ("Object store", status.get("object_store"), " GiB", 2**30),
    ):
        if amounts:
            used, total = (round(amount / scale, 1) for amount in amounts)
            rows[label] = f"{used:g} of {total:g}{unit} in use" if amounts[1] else "none"
    rows["Versions"] = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    limits = {"Idle stop": status.get("idle_seconds_left"), "Timeout": status.get("seconds_left")}
    for label, seconds in limits.items():
        if seconds is not None:
            rows[label] = f"in {duration(seconds)}"
    rows["Tags"] = format_tags(status.get("tags") or info.tags)
    rows.update({label: str(text) for label, text in status.get("details", {}).items()})
    return [(label, text) for label, text in rows.items() if text]


def _dashboard_advice(url: str, token_file: str | None) -> str:
    advice = f" (its token is in {token_file})" if token_file else ""
    address = urlsplit(url)
    if address.hostname in ("127.0.0.1", "localhost") and address.port:
        prefix = os.environ.get("JUPYTERHUB_SERVICE_PREFIX", "<Jupyter's address>/")
        advice += (
            f". If Jupyter runs on another machine, forward port {address.port} from it, or with "
            f"jupyter-server-proxy open {prefix}proxy/{address.port}/"
        )
    return advice


def _html_table(rows: Sequence[str]) -> str:
    # The two classes keep MathJax from reading a dollar sign in a tag as a formula.
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'
