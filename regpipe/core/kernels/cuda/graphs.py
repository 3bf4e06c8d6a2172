"""Loops as CUDA graphs: Python runs the loop body once, and the GPU replays its kernels."""

from collections.abc import Callable
from threading import Lock

import torch
from torch import Tensor

_capture_lock = Lock()
# For each stream that replays: the stream that captures, and the latest graph. That graph keeps its memory pool
# allocated for the next one, which would otherwise call cudaMalloc.
_captures: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


def replay_iterations(
    update: Callable[..., tuple[Tensor, ...]], state: tuple[Tensor, ...], count: int
) -> tuple[Tensor, ...]:
    """`backend.run_iterations` for CUDA tensors. Each call captures anew, so shapes may vary freely."""
    state = tuple(tensor.clone() for tensor in state)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with _capture_lock:
        capture_stream, previous = _captures.get(stream) or (torch.cuda.Stream(), None)
        # Not `torch.cuda.graph`, which synchronises the device and empties the allocator's cache on each entry.
        with torch.cuda.stream(capture_stream):
            graph.capture_begin(previous.pool() if previous else None, capture_error_mode="relaxed")
            try:
                for tensor, updated in zip(state, update(*state), strict=True):
                    tensor.copy_(updated)
            finally:
                graph.capture_end()
        _captures[stream] = capture_stream, graph
        for _ in range(count):
            graph.replay()
    return state
