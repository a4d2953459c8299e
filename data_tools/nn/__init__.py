"""What both papers' networks share: layers, checkpoints and the training loop."""

from typing import Any, TypeAlias

# A tensor of whichever backend Keras runs on.
Tensor: TypeAlias = Any
