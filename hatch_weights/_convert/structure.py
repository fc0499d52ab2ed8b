"""What a scan finds: the graphs, nodes and tensors of a model, and where their bytes lie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .._archive.content import Blob, Piece


@dataclass(slots=True, eq=False)
class Frame:
    """One occurrence of a message in the file.

    A message can have several: protobuf merges a singular field that is written more than once.
    """

    parent: Frame | None
    depth: int
    tag: int
    start: int
    body: int
    end: int

    def child(self, tag: int, start: int, body: int, end: int) -> Frame:
        """The frame of a field of this message."""
        return Frame(self, self.depth + 1, tag, start, body, end)


@dataclass(frozen=True, slots=True)
class Reference:
    """A place in a data file."""

    location: str
    offset: int


@dataclass(slots=True, eq=False)
class Tensor:
    """A tensor's type and shape, and where its values and fields lie."""

    frames: list[Frame]
    graph: Graph | None  # None for a tensor that no node can name.
    inline_reason: str | None  # Why it must stay in the graph, if its type or position says so.
    name: str  # The name that nodes use: for a Constant, its output.
    data_type: int = 0
    dims: tuple[int, ...] = ()
    size: int = 0  # Of the values in raw form.
    values: Piece | None = None  # The raw form, where the tensor has one.
    reference: Reference | None = None
    # The ranges of the fields that are not storage.
    kept: list[tuple[int, int]] = field(default_factory=list)

    @property
    def is_nested(self) -> bool:
        """Whether it lies in a subgraph or a function."""
        return bool(self.graph and self.graph.is_nested)

    @property
    def size_in_graph(self) -> int:
        """The bytes of the source's storage fields."""
        whole = sum(frame.end - frame.body for frame in self.frames)
        return whole - sum(end - start for start, end in self.kept)


@dataclass(slots=True, eq=False)
class Node:
    """An operator with the names of its inputs and outputs."""

    op_type: str = ""
    domain: str = ""
    overload: str = ""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    subgraphs: list[Graph] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Graph:
    """A scope of names: the main graph, a subgraph or a function's body."""

    parent: Graph | None
    is_nested: bool  # False only for the main graph.
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class ScannedModel:
    """The structure of one graph file, without its weights."""

    file: Blob
    data_files: Mapping[str, Blob]  # By location.
    graphs: list[Graph]  # The main graph comes first.
    functions: Mapping[tuple[str, str, str], Graph]  # By domain, name and overload.
    tensors: list[Tensor]  # In file order.
    attribute_bytes: Mapping[str, int]  # Values in attributes that are not tensors, by reason.
    free_dimensions: list[tuple[str, str]]  # The name and denotation of each open input dimension.

    @property
    def places(self) -> dict[Tensor, Reference]:
        """The position of each external tensor in its data file."""
        return {tensor: tensor.reference for tensor in self.tensors if tensor.reference}

    @property
    def size(self) -> int:
        """Graph plus data."""
        return self.file.size + sum(blob.size for blob in set(self.data_files.values()))
