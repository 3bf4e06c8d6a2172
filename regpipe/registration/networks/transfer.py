"""Host-to-device copies that do not synchronize the CUDA stream."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from regpipe.core.kernels.backend import Array, Backend

_CACHED_MATRIX_COUNT = 256  # a CUDA graph reads about 20, which must not be evicted while it is in use


def upload_array(array: Array, device: str | torch.device) -> Tensor:
    """Return `array` on `device`. A copy from pageable memory would block until all queued kernels have run."""
    tensor = torch.as_tensor(array)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_matrices(matrices: Sequence[np.ndarray], device: str) -> list[Tensor]:
    """Return read-only float32 copies on `device`. They are cached, since a CUDA graph cannot capture an upload."""
    return [_upload_matrix(np.asarray(matrix, np.float32).tobytes(), matrix.shape, device) for matrix in matrices]


@lru_cache(_CACHED_MATRIX_COUNT)
def _upload_matrix(content: bytes, shape: tuple[int, ...], device: str) -> Tensor:
    return upload_array(np.frombuffer(content, np.float32).reshape(shape).copy(), device)


class NonBlockingBackend(Backend):
    """A torch backend whose filters use `upload_matrices`."""

    def build_filter(self, matrices: Sequence[np.ndarray]) -> Callable[[Array], Array]:
        return super().build_filter(upload_matrices(matrices, self.device))
