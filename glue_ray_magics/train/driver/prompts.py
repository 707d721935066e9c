"""Asks the user for what a cell's `input()` and `getpass()` want, once for all ranks."""

from __future__ import annotations

import getpass

from glue_ray_magics.train.core.messages import InputWanted


class Answers:
    """The supervisor has one for its cell. An answer that is an error is raised on the rank."""

    def __init__(self) -> None:
        self._given: dict[str, str | Exception] = {}

    def earlier(self, wanted: InputWanted) -> str | Exception | None:
        return self._given.get(wanted.call)

    def ask(self, wanted: InputWanted) -> str | Exception:
        answer: str | Exception
        try:
            answer = getpass.getpass(wanted.prompt) if wanted.is_secret else input(wanted.prompt)
        except EOFError as error:
            answer = error
        except NotImplementedError as error:
            # As the class that it is derived from, since a worker may lack IPython's.
            answer = NotImplementedError(str(error))
        self._given[wanted.call] = answer
        return answer
