"""Checks a request against botocore's Glue model, with the limits that botocore itself skips."""

import functools
import re

import botocore.session

_TYPES = {
    "string": str,
    "integer": int,
    "long": int,
    "double": (int, float),
    "boolean": bool,
    "structure": dict,
    "map": dict,
    "list": list,
}


@functools.cache
def glue_model():
    return botocore.session.Session().get_service_model("glue")


def violations(operation, request):
    return list(_check(glue_model().operation_model(operation).input_shape, request, operation))


def _check(shape, value, path):
    if not isinstance(value, _TYPES[shape.type_name]):
        yield f"{path} is not a {shape.type_name}"
        return
    limits = shape.metadata
    size = value if isinstance(value, (int, float)) else len(value)
    if not limits.get("min", size) <= size <= limits.get("max", size):
        yield f"{path} has the size {size}"
    if "enum" in limits and value not in limits["enum"]:
        yield f"{path} is not one of {limits['enum']}"
    if "pattern" in limits and not re.fullmatch(_from_java(limits["pattern"]), value):
        yield f"{path} does not match {limits['pattern']}"

    if shape.type_name == "structure":
        yield from (f"{path}.{name} is missing" for name in set(shape.required_members) - {*value})
        for name, member in value.items():
            if name in shape.members:
                yield from _check(shape.members[name], member, f"{path}.{name}")
            else:
                yield f"{path}.{name} is unknown"
    elif shape.type_name == "map":
        for key, member in value.items():
            yield from _check(shape.key, key, f"{path} key {key}")
            yield from _check(shape.value, member, f"{path}[{key}]")
    elif shape.type_name == "list":
        for member in value:
            yield from _check(shape.member, member, f"{path}[]")


def _from_java(pattern):
    return pattern.replace(r"\uD800\uDC00-\uDBFF\uDFFF", r"\U00010000-\U0010FFFF")
