"""Index arrays that are copied to a device once and reused for every checkpoint."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor


class DeviceCache:
    """A mixin for immutable batches. A host-to-device copy blocks until the device's queued work has finished."""

    @cached_property
    def _tensors(self) -> dict[Hashable, list[Tensor]]:
        return {}

    def get_tensors(self, build_arrays: Callable[[Self], Iterable[np.ndarray]], device: torch.device) -> list[Tensor]:
        """Return the arrays of `build_arrays(self)` on `device`. The function is the cache key."""
        key = build_arrays, device
        if key not in self._tensors:
            self._tensors[key] = [torch.from_numpy(array).to(device) for array in build_arrays(self)]
        return self._tensors[key]
