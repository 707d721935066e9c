"""Environment variables by which the notebook describes a cluster to a session's job."""

# The cluster was made for this session, so files on its head go when the session ends.
ENDS_CLUSTER = "GLUE_RAY_SESSION_ENDS_CLUSTER"
