"""Stands in for `python -m PROGRAM ARGUMENT...`, where the program is the agent or the kernel."""

import importlib
import sys
from unittest.mock import patch


def without_nodes(program):
    from tests.support.memory.site import MemorySite

    patch.object(program, "EmbeddedSite", MemorySite).start()


def without_a_connection(program):
    refusal = RuntimeError("The in-memory back end has no Ray.")
    patch.object(program.ray, "init", side_effect=refusal).start()
    patch.object(program.ray_connection, "connect").start()
    patch.object(program.usage, "live_nodes", return_value=1).start()


CHANGES = {
    "glue_ray_magics.cluster.embedded.main": without_nodes,
    "glue_ray_magics.cluster.kernel.main": without_a_connection,
}

if __name__ == "__main__":
    _, name, *arguments = sys.argv[1:]
    program = importlib.import_module(name)
    CHANGES[name](program)
    program.main(*arguments)
