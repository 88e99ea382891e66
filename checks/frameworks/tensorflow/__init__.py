"""TensorFlow, eager or wrapped in tf.function."""
