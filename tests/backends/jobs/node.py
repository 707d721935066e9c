"""Runs one stock Ray node until standard input closes. Run by the cluster's own Python.

`ray start` will not join nodes on loopback, so this does what it does, from Ray's own classes.
"""

import json
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

options = json.loads(sys.argv[1])
head = "gcs_address" not in options
node = Node(RayParams(**options), head=head, shutdown_at_exit=True, spawn_reaper=True)
print("node ready", node.gcs_address, flush=True)
sys.stdin.read()
