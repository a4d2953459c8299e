"""What both papers' training shares: run folders, splits, callbacks, replicas and export."""

from typing import Any, TypeAlias

# A tensor of whichever backend Keras runs on.
Tensor: TypeAlias = Any
