"""The graphs of one model. It holds neither the model nor any weight."""

import warnings
from typing import Any

import torch

from ...generation_report import GenerationReport
from . import turns
from .families import decoder_of
from .fingerprint import fingerprint_of
from .graphs import Graph, Lane
from .joining import join_, siblings_in
from .rings import Inputs, Rings
from .step import decode

MOST_GRAPHS = 8


class Engine:
    def __init__(self, report: GenerationReport, compile: bool) -> None:
        self.report, self.compile = report, compile
        self.graphs: dict[Any, Graph | str] = {}
        """By the model's fingerprint and the rings' kind, the least recently used first. Or why there is none."""
        self._lane: Lane | None = None

    def note(self, why_not: str | None) -> None:
        self.report.last_call = f"ran the ordinary way, because {why_not}" if why_not else "replayed a CUDA graph"

    def graph_for(self, model: Any, rings: Rings) -> tuple[Graph | str, list[torch.UntypedStorage]]:
        """With the memory that it reads."""
        key, storages = fingerprint_of(model)
        # Not under a lock: at worst, two threads capture the same graph.
        if (graph := self.graphs.pop((key, rings.kind), None)) is None:
            # Held now, each weight would outlive its joined copy.
            storages.clear()
            with turns.alone() as is_alone:
                if not is_alone:
                    return "another thread was too busy generating to wait for the capture", []
                for layers in siblings_in(decoder_of(model)):
                    join_(layers)
                key, storages = fingerprint_of(model)
                graph = self.graphs.pop((key, rings.kind), None) or self._captured(model, rings)
        self.graphs[key, rings.kind] = graph
        for old in list(self.graphs)[:-MOST_GRAPHS]:
            self.graphs.pop(old, None)
        return graph, storages

    def _captured(self, model: Any, rings: Rings) -> Graph | str:
        if self._lane is None or self._lane.device != rings.table.device:
            self._lane = Lane(rings.table.device)

        def step(table: torch.Tensor) -> torch.Tensor:
            return decode(model, Inputs.within(table, rings.batch), self.compile, rings.formats)

        try:
            # Later calls may be in another mode, and they write to the graph's tensors.
            with torch.inference_mode(False), torch.no_grad():
                return Graph(self._lane, step, rings.table)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = f"its step could not be captured ({error})"
            warnings.warn(f"generate runs the ordinary way, because {reason}", stacklevel=2)
            return reason
