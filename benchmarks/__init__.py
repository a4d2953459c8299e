"""Our paths, timed beside stated baselines."""

import data_tools  # noqa: F401  It sets TensorFlow's defaults, so it comes before Keras.
