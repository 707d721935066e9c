"""Signatures as plain data, for the recorder and the tests alike."""

import inspect


def parameters_of(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]
