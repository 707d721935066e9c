"""Reads the keys of an AWS profile without building a boto3 session, which is slow."""

from __future__ import annotations

import configparser
import functools
import os
from collections.abc import Mapping


def read_profile(name: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The profile's keys. A missing or damaged file gives none; boto3 reports that later."""
    config = environment.get("AWS_CONFIG_FILE", "~/.aws/config")
    credentials = environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    config_sections = [f"profile {name}", f'profile "{name}"']
    if name == "default":
        config_sections.append(name)
    return _read(config, config_sections) | _read(credentials, [name])


def _read(path: str, sections: list[str]) -> dict[str, str]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            parser = _parsed(file.read())
    except (configparser.Error, OSError):
        return {}
    return {
        key: value
        for section in sections
        if parser.has_section(section)
        for key, value in parser.items(section)
    }


@functools.lru_cache(maxsize=2)  # Settings are looked up before every cell.
def _parsed(text: str) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#",))
    parser.read_string(text)
    return parser
