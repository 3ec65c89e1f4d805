"""Names the layer of an operator that a graph of Inductor's calls.

No module is on the stack there, only a line of generated code. So each graph gets a table of its
lines when it is compiled, which Inductor's cache keeps with it. The code itself is not changed.
"""

import bisect
import os
import re
import sys
import threading
from types import FrameType
from typing import Any

from aegis_sdc.pytorch.interception import Kernel
from aegis_sdc.pytorch.layers import BACKWARD, RECOMPUTE, Layers
from aegis_sdc.pytorch.patching import wrap_on_import
from aegis_sdc.signals import suppress_own

#: By line: the module's path under the compiled one, and whether the line is forward work. Only
#: plain types, since a process without this package may read the cache.
Lines = dict[int, tuple[str, bool]]

_TABLE = "_aegis_lines"
_RESULT = re.compile(r"^ +(buf\d+) = (?:torch|aten|extern_kernels)\.|\bout=(buf\d+)\)")
#: What Dynamo's expression for a module holds besides the names on its path.
_NOT_PATH = re.compile(r"[LG]\['[^']*'\]|\b(?:_modules|__dict__)\b|getattr\(")
_SOURCE_LINE = re.compile(r'File "([^"]+)", line (\d+)')
_DEEPEST_HOOK = 16


class _Running(threading.local):
    graph: Any = None


running = _Running()


def _path_of(node: Any) -> tuple[str, bool] | None:
    for key in ("fwd_nn_module_stack", "nn_module_stack"):
        if stack := node.meta.get(key):
            expression = list(stack.values())[-1][0]
            path = ".".join(re.findall(r"\w+", _NOT_PATH.sub(".", expression)))
            return "." + path if path else "", key == "nn_module_stack"
    return None


def _results(source: str) -> dict[int, str]:
    """The lines that call an operator, and the buffers that they fill."""
    found = enumerate(map(_RESULT.search, source.splitlines()), 1)
    return {number: match[1] or match[2] for number, match in found if match}


def _lines_by_source(graph: Any) -> Lines:
    """For a graph that was cached without a table: the program's lines that it came from."""
    traces = getattr(graph, "cache_linemap", None) or []
    starts = [start for start, _ in traces]
    lines = {}
    for number in _results(graph.source_code):
        index = bisect.bisect_right(starts, number) - 1
        frames = _SOURCE_LINE.findall(traces[index][1] or "") if index >= 0 else []
        if own := [frame for frame in frames if f"{os.sep}torch{os.sep}" not in frame[0]]:
            lines[number] = f" at {os.path.basename(own[-1][0])}:{own[-1][1]}", False
    return lines


def _lines_by_module(graph: Any, lowering: Any) -> Lines:
    lines = _lines_by_source(graph)
    for number, name in _results(graph.source_code).items():
        buffer = lowering.name_to_buffer.get(name)
        node = getattr(buffer, "origin_node", None) or getattr(buffer, "fx_node", None)
        if node is not None and (path := _path_of(node)) is not None:
            lines[number] = path
    return lines


def _naming(initialise: Kernel) -> Kernel:
    def initialise_and_name(graph: Any, *args: Any, **kwargs: Any) -> None:
        initialise(graph, *args, **kwargs)
        # Without a table, operators go by the name of the compiled module.
        with suppress_own(Exception):
            setattr(graph, _TABLE, _lines_by_module(graph, kwargs.get("graph") or args[1]))

    return initialise_and_name


def _announcing(call: Kernel) -> Kernel:
    def run(graph: Any, *args: Any, **kwargs: Any) -> Any:
        outer, running.graph = running.graph, graph
        try:
            return call(graph, *args, **kwargs)
        finally:
            running.graph = outer

    return run


def refine(layers: Layers, where: tuple[int, int]) -> tuple[int, int]:
    """From the compiled module's layer and pass to those of the running graph's current line."""
    graph = running.graph
    if (lines := getattr(graph, _TABLE, None)) is None:
        lines = {}
        with suppress_own(Exception):
            lines = _lines_by_source(graph)
        setattr(graph, _TABLE, lines)
    file = f"{getattr(graph, 'cache_key', None)}.py"
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEEPEST_HOOK):
        if frame is None:
            break
        if frame.f_code.co_filename.endswith(file):
            suffix, forward = lines.get(frame.f_lineno, ("", False))
            layer, its_pass = where
            recomputed = forward and its_pass == BACKWARD
            return layers.part_of(layer, suffix), RECOMPUTE if recomputed else its_pass
        frame = frame.f_back
    return where


def install() -> None:
    wrap_on_import("torch._inductor.output_code", "CompiledFxGraph.__init__", _naming)
    wrap_on_import("torch._inductor.output_code", "CompiledFxGraph.__call__", _announcing)
