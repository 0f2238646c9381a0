"""Capturing steps as CUDA graphs, and replaying them on a stream of their own."""

import contextlib
import gc
import threading
from collections.abc import Callable
from typing import Any

import torch

from ....torch_internals import stop_allocating_to

# The allocator of pinned memory may still point to them.
_ABANDONED: list[torch.cuda.CUDAGraph] = []


class Lane:
    """Where a model's graphs run: one at a time, since they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.lock = device, torch.cuda.Stream(device), threading.Lock()
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(self, work: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else torch.cuda.graph_pool_handle()
        with self.lock, torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph, pool)
                raise
        self._latest = graph
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """If CUDA has given a capture up, torch 2.11 leaves its allocators and its random numbers in mid-capture."""
        self._latest = None
        with contextlib.suppress(RuntimeError):
            return graph.capture_end()
        _ABANDONED.append(graph)
        with contextlib.suppress(RuntimeError):
            stop_allocating_to(pool, self.device)
        # Only the end of a capture that succeeds frees the generator.
        other = torch.cuda.CUDAGraph()
        other.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self.device)
        other.capture_end()


class Graph:
    def __init__(self, lane: Lane, step: Callable[[torch.Tensor], torch.Tensor], table: torch.Tensor) -> None:
        """`step` gives logits for a copy of `table`."""
        self._lane, self._table = lane, table.clone()
        # Compiling and routing happen here. On the caller's stream, so that the workspace which cuBLAS keeps for the
        # lane's is first allocated in the graph's memory: Inductor frees those workspaces.
        step(self._table)
        # Destroying another graph would spoil the capture.
        gc.collect()
        self._graph, self.logits = lane.capture(lambda: step(self._table))

    def launch(self, table: torch.Tensor, logits: torch.Tensor) -> None:
        """After all that the caller's stream holds now. That stream does not wait for it until `wait`."""
        lane = self._lane
        with lane.lock:
            lane.stream.wait_stream(torch.cuda.current_stream(lane.device))
            with torch.cuda.stream(lane.stream):
                self._table.copy_(table)
                self._graph.replay()
                logits.copy_(self.logits)

    def wait(self) -> None:
        with self._lane.lock:
            torch.cuda.current_stream(self._lane.device).wait_stream(self._lane.stream)
