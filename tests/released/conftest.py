import os

# As in a session. TensorFlow reads it once, so it must be set before any test module is imported.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
