"""The base of the enums whose members cross to another process, or go to a file, as text."""

from enum import Enum


class WireName(str, Enum):
    """A member is equal to its text, and is written as that. `enum.StrEnum` needs Python 3.11."""

    def __str__(self) -> str:
        return str(self.value)
