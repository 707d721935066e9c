"""Tokens that follow an object and its copies from process to process."""

from __future__ import annotations

import uuid
import weakref
from typing import Any


class Registry:
    """Which object of this process each token stands for. It keeps none of them alive."""

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._tokens: dict[int, str] = {}

    def token_of(self, obj: Any) -> str:
        token = self._tokens.get(id(obj))
        if token is None or self._objects.get(token) is not obj:
            token = uuid.uuid4().hex
            self.remember(token, obj)
        return token

    def remember(self, token: str, obj: Any) -> None:
        self._objects[token] = obj
        self._tokens[id(obj)] = token
        weakref.finalize(obj, self._tokens.pop, id(obj), None).atexit = False

    def find(self, token: str) -> Any:
        return self._objects.get(token)
