import data_tools  # noqa: F401  Sets TensorFlow's defaults before any test imports it.
