"""What `glue-ray migrate` learns of one file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Problem(NamedTuple):
    """What is wrong with a name or a requirement, wherever it stands."""

    message: str
    # Otherwise it runs, but may not mean what it did.
    stops: bool = True


class Finding(NamedTuple):
    """A line of a cell or a script that is reported."""

    line: int
    message: str
    stops: bool = True


@dataclass
class Coverage:
    """What the checks have and have not seen, so that the report claims no more than that."""

    ray_names: set[str] = field(default_factory=set)  # looked up, with a definite answer
    old_names: list[str] = field(default_factory=list)  # which the session provides
    libraries: set[str] = field(default_factory=set)  # whose names are not looked up
    unchecked: list[str] = field(default_factory=list)  # Ray's names, magics and files

    def skip(self, what: str) -> None:
        if what not in self.unchecked:
            self.unchecked.append(what)
