"""Plan a conversion: every byte of the output is decided here, and none is written."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from .._archive.content import Content, Extent, Piece, PieceReader, Zeros, digest_of, size_of
from .._config.alignment import LARGE_ALIGNMENT, LARGE_TENSOR, LayoutSettings
from ..runtime._shared.errors import WeightsError, format_size
from ..runtime._shared.onnx import RAW_DATA, external_fields
from ..runtime._shared.wire import varint
from .placement import Placement, bytes_by_reason, inline_bytes
from .structure import Frame, Reference, ScannedModel, Tensor

_LARGEST_GRAPH = (1 << 31) - 1  # Protobuf's limit for one message.


@dataclass(frozen=True)
class Report:
    """Where the bytes of a written model are. `str()` gives a summary."""

    files: tuple[str, ...]
    """The names of the graph file and then of its data files, which are in the same folder."""
    external_bytes: int
    """The values in the data files, without padding."""
    inline_bytes: int
    """The size of the graph file."""
    padding_bytes: int
    duplicate_bytes: int
    """The bytes saved by storing identical tensors once."""
    inline_reasons: Mapping[str, int]
    """`inline_bytes` by the reason that they stayed, most first."""
    warning: str | None
    """Set when over a tenth of the model stayed inline, and says why."""

    def __str__(self) -> str:
        summary = (
            f"{self.files[0]}: {format_size(self.external_bytes)} external, "
            f"{format_size(self.inline_bytes)} inline, {format_size(self.padding_bytes)} padding"
        )
        if self.duplicate_bytes:
            summary += f", {format_size(self.duplicate_bytes)} of duplicates dropped"
        return f"{summary}\n{self.warning}" if self.warning else summary


@dataclass(frozen=True)
class Conversion:
    """The planned graphs and data files, and the place of each tensor that moves."""

    graphs: Mapping[str, Content]
    data: Mapping[str, Content]
    places: Mapping[Tensor, Reference]
    report: Report

    @property
    def files(self) -> dict[str, Content]:
        return {**self.graphs, **self.data}


def shard_name(graph_name: str, index: int) -> str:
    """The name of one of a graph's data files, counted from 0."""
    return f"{graph_name}.data.{index}" if index else f"{graph_name}.data"


def alignment_of(size: int, least: int) -> int:
    """The boundary at which a tensor of this size starts."""
    return max(least, LARGE_ALIGNMENT) if size >= LARGE_TENSOR else least


class Allocator:
    """Hands out places in the order asked, so that the weights are paged in sequentially."""

    def __init__(self, graph_name: str, settings: LayoutSettings) -> None:
        self._graph_name, self._settings = graph_name, settings
        self._current = shard_name(graph_name, 0)
        self._places: dict[Hashable, Reference] = {}
        self.sizes = {self._current: 0}
        self.padding = self.duplicates = 0

    def place(self, size: int, identity: Hashable) -> tuple[Reference, int | None]:
        """A tensor's place, and the padding before it unless an equal tensor is already there."""
        if identity in self._places:
            self.duplicates += size
            return self._places[identity], None
        end = self.sizes[self._current]
        padding = -end % alignment_of(size, self._settings.alignment)
        limit = self._settings.shard_size
        if end and limit and end + padding + size > limit:
            self._current = shard_name(self._graph_name, len(self.sizes))
            end = padding = 0
        self.sizes[self._current] = end + padding + size
        self.padding += padding
        self._places[identity] = Reference(self._current, end + padding)
        return self._places[identity], padding


def plan_conversion(
    models: Mapping[str, ScannedModel],
    stem: str,
    settings: LayoutSettings,
    *,
    nested_inline: bool = False,
) -> Conversion:
    """Convert graphs that lie side by side, given by file name. They share `<stem>.data`."""
    inline: dict[str, dict[Tensor, str]] = {}
    moving: dict[Tensor, Piece] = {}
    for name, model in models.items():
        placement = Placement(model, settings.min_tensor_size, nested_inline=nested_inline)
        inline[name] = {t: reason for t in model.tensors if (reason := placement.reason(t))}
        moving.update((t, t.values) for t in model.tensors if t.values and t not in inline[name])

    allocator = Allocator(stem, settings)
    shards: dict[str, list[Piece]] = {name: [] for name in allocator.sizes}
    places: dict[Tensor, Reference] = {}
    for (tensor, values), identity in zip(
        moving.items(), _identities(moving.values()), strict=True
    ):
        places[tensor], padding = allocator.place(tensor.size, identity)
        if padding is not None:
            shards.setdefault(places[tensor].location, []).extend((Zeros(padding), values))

    graphs = {name: rewrite(model, places) for name, model in models.items()}
    why = {n: bytes_by_reason(inline_bytes(models[n], inline[n]), graphs[n].size) for n in models}
    data = {name: Content(pieces) for name, pieces in shards.items()}
    return Conversion(graphs, data, places, make_report(why, allocator))


def make_report(inline: Mapping[str, Mapping[str, int]], allocator: Allocator) -> Report:
    """Sum up a conversion, given each graph's bytes by reason. Refuses one that is too large."""
    reasons: Counter[str] = Counter()
    for graph, sizes in inline.items():
        if sum(sizes.values()) > _LARGEST_GRAPH:
            raise WeightsError(
                f"{graph}: the graph would pass protobuf's limit of 2 GiB, most of it "
                f"{next(iter(sizes))}. Lower min-tensor-size, or keep those values in initializers."
            )
        reasons.update(sizes)
    external = sum(allocator.sizes.values()) - allocator.padding
    return Report(
        files=(*inline, *allocator.sizes),
        external_bytes=external,
        inline_bytes=reasons.total(),
        padding_bytes=allocator.padding,
        duplicate_bytes=allocator.duplicates,
        inline_reasons=dict(reasons.most_common()),
        warning=_warning(reasons, moved=external + allocator.duplicates),
    )


def _warning(reasons: Counter[str], moved: int) -> str | None:
    inline = reasons.total()
    if inline * 10 <= inline + moved:
        return None
    main = (f"{why} ({format_size(n)})" for why, n in reasons.most_common() if n * 20 >= inline)
    return (
        f"{inline / (inline + moved):.0%} of the model must stay inline, where processes "
        f"cannot share it: {', '.join(main) or 'attributes of many kinds of node'}"
    )


def _identities(pieces: Collection[Piece]) -> list[Hashable]:
    """For each piece, a value that it shares only with the pieces that have the same bytes.

    Only pieces that agree in size and in their first bytes are read whole.
    """
    with PieceReader() as reader:
        heads = [(size_of(piece), hash(reader.peek(piece, 4096))) for piece in pieces]
        counts = Counter(heads)
        alike = (piece for piece, head in zip(pieces, heads, strict=True) if counts[head] > 1)
        # Many tensors may share one range of the source, which is then read only once.
        digests = {piece: digest_of(reader.chunks(piece)) for piece in dict.fromkeys(alike)}
    return [digests.get(piece, head) for piece, head in zip(pieces, heads, strict=True)]


def reference_fields(reference: Reference, size: int) -> bytes:
    """The encoded fields that point a tensor at its place in a data file."""
    # onnxruntime refuses keys that it does not know, so there are only these three.
    values = reference.location, str(reference.offset), str(size)
    return external_fields(zip(("location", "offset", "length"), values, strict=True))


def rewrite(model: ScannedModel, places: Mapping[Tensor, Reference]) -> Content:
    """The new graph, in which the tensors in `places` are external and all others inline."""
    bodies: dict[Frame, list[Piece]] = {}
    for tensor in model.tensors:
        storage: list[Piece]
        if tensor in places:
            storage = [reference_fields(places[tensor], tensor.size)]
        elif tensor.reference and tensor.values is not None:
            storage = [varint(RAW_DATA), varint(tensor.size), tensor.values]
        else:
            continue
        for frame in tensor.frames:
            bodies[frame] = [
                Extent(model.file, start, end - start)
                for start, end in tensor.kept
                if frame.body <= start < frame.end
            ]
        bodies[tensor.frames[-1]] += storage
    # The messages in each message that are changed, or that hold one which is.
    changed: dict[Frame | None, set[Frame]] = defaultdict(set)
    for frame in bodies:
        inner: Frame | None = frame
        while inner:
            changed[inner.parent].add(inner)
            inner = inner.parent

    def body_of(frame: Frame) -> list[Piece]:
        if frame in bodies:
            return bodies[frame]
        pieces, position = list[Piece](), frame.body
        for child in sorted(changed[frame], key=lambda each: each.start):
            body = body_of(child)
            header = varint(child.tag) + varint(sum(map(size_of, body)))
            pieces += Extent(model.file, position, child.start - position), header, *body
            position = child.end
        return [*pieces, Extent(model.file, position, frame.end - position)]

    return Content(body_of(*changed[None])) if bodies else Content.of(model.file)
