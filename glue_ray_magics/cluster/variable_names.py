"""Environment variables by which a session tells its own processes how to behave.

None is named GLUE_RAY_<setting>, which a notebook run from a cell would take for its own.
"""

FRAMEWORK_LOGS = "GLUE_RAY_SESSION_FRAMEWORK_LOGS"
LEGACY_OFF = "GLUE_RAY_SESSION_NO_LEGACY"
# A local %working_dir, which workers use in place.
WORKING_DIR = "GLUE_RAY_SESSION_WORKING_DIR"
# Where a worker finds the variables, path and folder that cells have set up.
SURROUNDINGS = "GLUE_RAY_SESSION_SURROUNDINGS"
# Only on an embedded session: where workers' logs are, and what each possible node offers.
WORKER_LOGS = "GLUE_RAY_SESSION_WORKER_LOGS"
NODE_RESOURCES = "GLUE_RAY_SESSION_NODE_RESOURCES"
