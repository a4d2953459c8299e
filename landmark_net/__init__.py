"""Tuysuzoglu et al. 2018, "Deep Adversarial Context-Aware Landmark Detection for Ultrasound
Imaging"."""

import data_tools  # noqa: F401  Sets TensorFlow's defaults before anything imports it.
