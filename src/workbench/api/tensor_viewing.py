"""How a `Tensor` is shown."""

from collections.abc import Mapping
from typing import Any

from workbench.core.arrays import LazyArray


class TensorViewing:
    name: str
    lazy: LazyArray
    _config: Mapping[str, Any]
