"""Everything that crosses the disk: geometry, readers, records, run folders and simulation."""

import os

# TensorFlow reads these once, when it is first imported.
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# Or tf2onnx copies the whole graph before each of its passes, which takes gigabytes.
os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "false")
# ONNX Runtime would otherwise report its use to its makers, from machines that hold patient data.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
