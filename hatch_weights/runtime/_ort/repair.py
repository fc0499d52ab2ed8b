"""Repair the model that onnxruntime saves, which it often cannot itself load, run or share."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import IO

from .._shared import onnx
from .message import Message
from .pool import Pool, Range
from .proof import UnprovenError, names_read_by
from .runners import Interface

_LONGEST_SHAPE_INPUT = 1 << 16
# A tensor names each of its packed forms as `prepacked_N`: OpType+hash|offset;length;0|...
_PACKED = "prepacked_"
_BLOB = re.compile(r"(?<=\|)(\d+);(\d+)(?=;)")


def repair(model: Message, interface: Interface, data: Path, pool: Pool, location: str) -> int:
    """Mend a saved graph, and move its data into the pool. Returns the bytes of its tensors."""
    main, subgraphs = model.all(onnx.MODEL_GRAPH)[0], list(model.subgraphs())
    for graph in subgraphs:
        _drop_repeated_initializers(graph)
    _drop_stale_inputs(main, interface)
    for graph in (main, *subgraphs):
        _restore_running_order(graph)
    with data.open("rb") as file:
        tensors = _settle_shape_inputs(model, file, data.name)
    ranges = {place: False for _, place, _ in tensors}
    blobs = (blob for _, _, packed in tensors for blob in _BLOB.findall("".join(packed)))
    ranges.update((Range(int(offset), int(length)), True) for offset, length in blobs)
    if any(first.end > second.offset for first, second in pairwise(sorted(ranges))):
        raise UnprovenError("its tensors overlap in the data file")
    offsets = pool.absorb(data, ranges)

    def moved(blob: re.Match[str]) -> str:
        return f"{offsets[Range(int(blob[1]), int(blob[2]))]};{blob[2]}"

    # Of tensors with equal bytes, onnxruntime names the packed form on only one, and then packs
    # the others privately. It finds a form by hash, so every twin can list those of them all.
    forms: dict[int, dict[str, None]] = defaultdict(dict)
    for _, place, packed in tensors:
        forms[offsets[place]].update((_BLOB.sub(moved, form), None) for form in packed)
    for tensor, place, _ in tensors:
        offset = offsets[place]
        entries = {"location": location, "offset": str(offset), "length": str(place.length)}
        entries.update((f"{_PACKED}{n}", form) for n, form in enumerate(forms[offset]))
        tensor.store(entries)
    return sum({offsets[place]: place.length for _, place, _ in tensors}.values())


def _drop_repeated_initializers(graph: Message) -> None:
    """Some versions save each initializer of a subgraph twice. The later one is right."""
    last = {part.text(onnx.TENSOR_NAME): part for part in graph.all(onnx.GRAPH_INITIALIZER)}
    kept = set(last.values())
    graph.parts[:] = [p for p in graph.parts if p.tag != onnx.GRAPH_INITIALIZER or p in kept]


def _drop_stale_inputs(graph: Message, interface: Interface) -> None:
    """IR 3 lists initializers as inputs too, and one that was optimized away stays listed."""
    listed = {part: part.text(onnx.VALUE_NAME) for part in graph.all(onnx.GRAPH_INPUT)}
    if extra := set(listed.values()) - {name for name, *_ in interface["inputs"]}:
        extra -= {part.text(onnx.TENSOR_NAME) for part in graph.all(onnx.GRAPH_INITIALIZER)}
        graph.parts[:] = [part for part in graph.parts if listed.get(part) not in extra]


def _restore_running_order(graph: Message) -> None:
    """Order the nodes so that they run as they would in a session on the source.

    onnxruntime schedules depth first from the outputs, taking later nodes first, and saves the
    nodes as scheduled. Loaded again, the branches swap: every quantized weight is unpacked at the
    start of a run, and held until its turn. Scheduling them once more here swaps them back.
    """
    nodes = graph.all(onnx.GRAPH_NODE)
    makers = {name: n for n, node in enumerate(nodes) for name in node.texts(onnx.NODE_OUTPUT)}
    makers.pop("", None)
    ordered, seen = [], set()
    pending = [(number, False) for number in range(len(nodes))]
    while pending:
        number, is_ready = pending.pop()
        if is_ready:
            ordered.append(nodes[number])
        elif number not in seen:
            seen.add(number)
            needed = sorted(makers[name] for name in names_read_by(nodes[number]) & makers.keys())
            pending += [(number, True), *((maker, False) for maker in needed)]
    graph.parts[:] = [*ordered, *(part for part in graph.parts if part.tag != onnx.GRAPH_NODE)]


def _settle_shape_inputs(
    model: Message, file: IO[bytes], location: str
) -> list[tuple[Message, Range, list[str]]]:
    """Bring inline what shape inference may read. Returns the others, with their packed forms."""
    tensors = []
    for tensor, entries in model.external_tensors():
        if entries["location"] != location:
            raise UnprovenError("it leaves a tensor in the installed data file")
        offset, length = int(entries.get("offset", 0)), int(entries["length"])
        # A form with an empty blob, as a depthwise QLinearConv has, cannot be loaded.
        packed = [
            form
            for key, form in entries.items()
            if key.startswith(_PACKED) and all(int(size) for _, size in _BLOB.findall(form))
        ]
        is_short_list = tensor.number(onnx.DATA_TYPE) == onnx.INT64 and not packed
        if not length or (is_short_list and length <= _LONGEST_SHAPE_INPUT):
            file.seek(offset)
            if len(values := file.read(length)) == length:
                tensor.store(values)
                continue
        tensors.append((tensor, Range(offset, length), packed))
    return tensors
