"""Hu et al. 2017, "Intraoperative Organ Motion Models with an Ensemble of Conditional
Generative Adversarial Networks"."""

import data_tools  # noqa: F401  Sets TensorFlow's defaults before anything imports it.
