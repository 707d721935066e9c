"""A session as a job on any Ray cluster, from Ray 2.4 on."""
