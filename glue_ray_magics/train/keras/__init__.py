"""The Framework for Keras and TensorFlow."""
