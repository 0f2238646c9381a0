"""Capturing steps as CUDA graphs, and replaying them on a stream of their own."""

import gc
import threading
from collections.abc import Callable

import torch


class Lane:
    """Where a model's graphs run: one at a time, since they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.lock = device, torch.cuda.Stream(device), threading.Lock()
        self.latest: torch.cuda.CUDAGraph | None = None


class Graph:
    def __init__(self, lane: Lane, step: Callable[[torch.Tensor], torch.Tensor], table: torch.Tensor) -> None:
        """`step` gives logits for a copy of `table`."""
        self._lane, self._table, self._graph = lane, table.clone(), torch.cuda.CUDAGraph()
        # Compiling and routing happen here. On the caller's stream, so that the workspace which cuBLAS keeps for the
        # lane's is first allocated in the graph's memory: Inductor frees those workspaces.
        step(self._table)
        # Destroying another graph would spoil the capture.
        gc.collect()
        with lane.lock, torch.cuda.device(lane.device), torch.cuda.stream(lane.stream):
            pool = None if lane.latest is None else lane.latest.pool()
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.logits = step(self._table)
            finally:
                self._graph.capture_end()
        lane.latest = self._graph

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
