"""The protocol between the notebook kernel and a session. Runs on Python 3.9."""

from glue_ray_magics.common.moved import accept_stored_paths

accept_stored_paths()
