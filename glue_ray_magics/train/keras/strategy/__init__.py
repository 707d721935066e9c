"""Training worker: Keras under a `MultiWorkerMirroredStrategy`."""
