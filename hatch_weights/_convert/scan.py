"""Walk a model at wire level and note its structure. No weight is held in memory.

The numbers given to `tag` are the field numbers of onnx.proto, in the message named beside them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from .._archive.content import Blob, SourceFile
from ..runtime._shared import onnx, wire
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.onnx import TENSOR_HOLDERS
from ..runtime._shared.wire import BYTES, VARINT, Reader, TooDeepError, WireError, tag
from . import formats, placement
from .external import DataFiles, DataFinder, beside
from .formats import CHILDREN, validate
from .scan_tensor import TensorScanner
from .structure import Frame, Graph, Node, ScannedModel, Tensor
from .typed_values import runs

_MODEL_LISTS = CHILDREN["Model"].keys() - {tag(7)}
_MOST_SINGLE_FIELDS = 100_000  # A model has about ten.
_MOST_BEFORE_GRAPH = 1000
_GRAPH_OPENINGS = {bytes([tag(number)]) for number in (1, 2, 5, 10, 11, 12, 13, 15)}
_ATTRIBUTE_LISTS = tag(7, wire.FIXED32), tag(8, VARINT), tag(9)
_ATTRIBUTE_VALUES = {*_ATTRIBUTE_LISTS, tag(4), tag(7), tag(8)}
_RUNS = {"Attribute": runs(*_ATTRIBUTE_LISTS)}
_NODE_TEXTS = {tag(4): "op_type", tag(7): "domain", tag(8): "overload"}
# The submessages that the scan does not go on to read, and so only validates.
_OPAQUE = {
    message: {t: child for t, child in fields.items() if child not in {*TENSOR_HOLDERS, "Tensor"}}
    for message, fields in CHILDREN.items()
}


def scan(file: Blob, find: DataFinder) -> ScannedModel:
    """Read a model's structure and check it, with the data files that `find` locates."""
    with _explained(file), file.open() as stream:
        return _Scanner(file, Reader(stream), find).model()


def scan_file(path: Path) -> ScannedModel:
    """Scan a model on disk, with the data files beside it."""
    file = SourceFile.at(path)
    return scan(file, beside(file))


def require_whole(file: Blob) -> None:
    """Raise WeightsError if a model is cut off. Only its top-level fields are read."""
    with _explained(file), file.open() as stream:
        _Scanner(file, Reader(stream), lambda _: file).top_level()


def scan_if_model(file: Blob, find: DataFinder) -> ScannedModel | None:
    """Scan a file of any name. Returns None if it is not ONNX, and raises if it is faulty ONNX."""
    head = formats.head_of(file)
    if not head or head[0] & 7 not in (VARINT, BYTES):
        return None
    earlier: list[int] = []
    with suppress(WireError), file.open() as stream:
        # Read with no end limit, so that a truncated model is still recognized by its graph.
        found = wire.fields(Reader(stream), 0, 1 << 62)
        for field, _, value, end in islice(found, _MOST_BEFORE_GRAPH):
            if field == onnx.MODEL_GRAPH:
                stream.seek(value)
                is_plausible = end > value and stream.read(1) in _GRAPH_OPENINGS
                # With an IR version before the graph, this is ONNX, so any fault is reported.
                if earlier[:1] == [tag(1, VARINT)] and head[1] < 64 and is_plausible:
                    return scan(file, find)
                with suppress(WeightsError):
                    model = scan(file, find)
                    return model if model.tensors or model.graphs[0].nodes else None
            if field == onnx.MODEL_GRAPH or end >= file.size:
                break
            earlier.append(field)
    return None


@contextmanager
def _explained(file: Blob) -> Iterator[None]:
    try:
        yield
    except TooDeepError as error:
        raise WeightsError(
            f"{file.name} is nested too deeply: {error} (about 32 subgraphs). "
            "No ONNX reader accepts that, so flatten its control flow."
        ) from None
    except WireError as error:
        problem = formats.wrong_format_problem(formats.head_of(file)) or (
            f"is cut off (truncated), damaged or not an ONNX model: {error}. "
            "Download or export it again."
        )
        raise WeightsError(f"{file.name} {problem}") from None
    except OSError as error:
        raise WeightsError(f"{file.name} cannot be read: {error}. Check the file.") from None


class _Scanner:
    """One walk over a model's file, which collects its graphs and tensors.

    Each `inline` argument says why the tensors below that point must stay inline, if they must.
    """

    def __init__(self, file: Blob, reader: Reader, find: DataFinder) -> None:
        self._file = file
        self._reader = reader
        self._data_files = DataFiles(file.name, find)
        self._graphs: list[Graph] = []
        self._functions: dict[tuple[str, str, str], Graph] = {}
        self._tensors: list[Tensor] = []
        self._attribute_bytes: Counter[str] = Counter()
        self._free_dimensions: dict[tuple[str, str], None] = {}

    def model(self) -> ScannedModel:
        parts = self.top_level()
        self._graph(parts[onnx.MODEL_GRAPH], None, None)
        for frame in parts[onnx.MODEL_FUNCTION]:
            self._function(frame)
        for frame in parts[onnx.MODEL_TRAINING]:
            graphs = self._group([frame], "TrainingInfo")
            for frames in filter(None, map(graphs.get, onnx.TRAINING_GRAPHS)):
                self._graph(frames, None, placement.TRAINING)
        return ScannedModel(
            self._file,
            self._data_files.found,
            self._graphs,
            self._functions,
            sorted(self._tensors, key=lambda tensor: tensor.frames[0].start),
            self._attribute_bytes,
            list(self._free_dimensions),
        )

    def top_level(self) -> dict[int, list[Frame]]:
        parts: dict[int, list[Frame]] = defaultdict(list)
        singles = 0
        for field in self._children([Frame(None, 0, 0, 0, 0, self._file.size)], "Model"):
            parts[field.tag].append(field)
            singles += field.tag not in _MODEL_LISTS
            # Text and filler can parse as tiny fields for gigabytes on end.
            if singles > _MOST_SINGLE_FIELDS:
                raise WireError(f"it has over {_MOST_SINGLE_FIELDS:,} stray top-level fields")
        if onnx.MODEL_GRAPH not in parts:
            raise WireError("it has no graph")
        versions = [self._reader[each.body : each.end] for each in parts[onnx.MODEL_IR_VERSION]]
        # Opsets follow the graph, so a file that was cut right after the graph lacks them.
        if not parts[onnx.MODEL_OPSET] and versions and wire.decode_varint(versions[-1], 0)[0] >= 3:
            raise WireError("it has no opset_import")
        return parts

    def _fields(self, frame: Frame, message: str) -> Iterator[wire.Field]:
        if frame.depth > wire.MAX_DEPTH:
            raise TooDeepError
        opaque = _OPAQUE.get(message, {})
        for field in wire.fields(self._reader, frame.body, frame.end, _RUNS.get(message, {})):
            if field[0] in opaque:
                validate(self._reader, opaque[field[0]], field[2], field[3], frame.depth + 1)
            yield field

    def _children(self, frames: list[Frame], message: str) -> Iterator[Frame]:
        return (frame.child(*field) for frame in frames for field in self._fields(frame, message))

    def _group(self, frames: list[Frame], message: str) -> dict[int, list[Frame]]:
        groups: dict[int, list[Frame]] = defaultdict(list)
        for field in self._children(frames, message):
            groups[field.tag].append(field)
        return groups

    def _text(self, frames: list[Frame]) -> str:
        return wire.decode_text(self._reader[frames[-1].body : frames[-1].end]) if frames else ""

    def _tensor(
        self, frames: list[Frame], graph: Graph | None, inline: str | None, name: str = ""
    ) -> None:
        if frames[0].depth > wire.MAX_DEPTH:
            raise TooDeepError
        self._tensors.append(tensor := Tensor(frames, graph, inline, name))
        TensorScanner(self._file, self._reader, tensor).scan(self._data_files)

    def _sparse(self, frames: list[Frame]) -> None:
        parts = self._group(frames, "SparseTensor")
        for field in {tag(1), tag(2)} & parts.keys():
            self._tensor(parts[field], None, placement.SPARSE)

    def _graph(self, frames: list[Frame], parent: Graph | None, inline: str | None) -> Graph:
        graph = Graph(parent, is_nested=bool(self._graphs))
        self._graphs.append(graph)
        for field in self._children(frames, "Graph"):
            if field.tag == onnx.GRAPH_NODE:
                self._node(field, graph, inline)
            elif field.tag == onnx.GRAPH_INITIALIZER:
                self._tensor([field], graph, inline)
            elif field.tag == onnx.GRAPH_SPARSE:
                self._sparse([field])
            elif field.tag in (onnx.GRAPH_INPUT, onnx.GRAPH_OUTPUT):
                info = self._group([field], "ValueInfo")
                is_input = field.tag == onnx.GRAPH_INPUT
                (graph.inputs if is_input else graph.outputs).append(self._text(info[tag(1)]))
                if is_input and not graph.is_nested:
                    self._note_free_dimensions(info[tag(2)])
        return graph

    def _note_free_dimensions(self, frames: list[Frame]) -> None:
        for message, number in (("Type", 1), ("Type.Tensor", 2), ("TensorShape", 1)):
            frames = self._group(frames, message)[tag(number)]
        for frame in frames:
            parts = self._group([frame], "TensorShape.Dimension")
            labels = self._text(parts[tag(2)]), self._text(parts[tag(3)])
            if any(labels):
                self._free_dimensions[labels] = None

    def _function(self, frame: Frame) -> None:
        parts = self._group([frame], "Function")
        domain, name, overload = (self._text(parts[tag(number)]) for number in (10, 1, 13))
        body = Graph(None, is_nested=True)
        body.inputs = [self._text([field]) for field in parts[tag(4)]]
        body.outputs = [self._text([field]) for field in parts[tag(5)]]
        self._graphs.append(body)
        self._functions[domain, name, overload] = body
        for field in parts[tag(7)]:
            self._node(field, body, placement.FUNCTION_INITIALIZER)
        for field in parts[tag(11)]:
            self._attribute(field, Node(), body, placement.FUNCTION_DEFAULT)

    def _node(self, frame: Frame, graph: Graph, inline: str | None) -> None:
        node = Node()
        attributes = []
        reader, decode = self._reader, wire.decode_text
        for field, start, value, end in self._fields(frame, "Node"):
            if field == onnx.NODE_INPUT:
                node.inputs.append(decode(reader[value:end]))
            elif field == onnx.NODE_OUTPUT:
                node.outputs.append(decode(reader[value:end]))
            elif field == onnx.NODE_ATTRIBUTE:
                attributes.append(frame.child(field, start, value, end))
            elif field in _NODE_TEXTS:
                setattr(node, _NODE_TEXTS[field], decode(reader[value:end]))
        for attribute in attributes:  # Only now is the operator known: fields come in any order.
            self._attribute(attribute, node, graph, inline)
        graph.nodes.append(node)

    def _attribute(self, frame: Frame, node: Node, graph: Graph, inline: str | None) -> None:
        # A function's Constants can be external, unlike the initializers of its subgraphs.
        for_constant = None if inline == placement.FUNCTION_INITIALIZER else inline
        reason = for_constant or f"attributes of {node.op_type} nodes"
        parts: dict[int, list[Frame]] = defaultdict(list)
        for field in self._children([frame], "Attribute"):
            if field.tag in _ATTRIBUTE_VALUES:
                self._attribute_bytes[reason] += field.end - field.start
            else:
                parts[field.tag].append(field)
        if not parts.keys() & onnx.CHILDREN["Attribute"].keys():
            return

        def messages(singular: int, repeated: int) -> list[list[Frame]]:
            merged = [parts[tag(singular)]] if tag(singular) in parts else []
            return merged + [[field] for field in parts[tag(repeated)]]

        name = self._text(parts[tag(1)])
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
        for frames in messages(5, 10):
            if is_constant and name == "value" and node.outputs and frames[0].tag == tag(5):
                self._tensor(frames, graph, for_constant, node.outputs[0])
            else:
                self._tensor(frames, None, reason)
        for frames in messages(22, 23):
            self._sparse(frames)
        for frames in messages(6, 11):
            node.subgraphs.append(self._graph(frames, graph, inline))
