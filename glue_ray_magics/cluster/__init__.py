"""The cluster's side: a folder for each process, and the modules that they share.

It runs on Python 3.9.
"""

from glue_ray_magics.common.moved import accept_stored_paths

accept_stored_paths()
