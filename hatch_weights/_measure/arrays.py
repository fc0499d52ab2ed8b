"""A graph's inputs and outputs: read them from a file, generate inputs, compare outputs."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..runtime._shared.errors import WeightsError

Feed = dict[str, Any]  # The values for a run, by each input's name.
Shape = Sequence[int | str | None]
# By an input's name: its type as onnxruntime writes it, and its shape.
InputTypes = Mapping[str, tuple[str, Shape]]

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_PAST = re.compile(r"past|cache|present")


class _Guess(NamedTuple):
    """One set of sizes to try for the dynamic dimensions, by what each seems to mean."""

    length: int  # Of tokens, samples or frames.
    side: int = 224  # Of an image.
    features: int = 80
    past: int = 4
    largest_id: int = 20
    flag: bool = True


_GUESSES = [
    _Guess(32),
    _Guess(32, flag=False, past=0),
    _Guess(3000),  # Whisper's frames.
    _Guess(512, side=640),
    _Guess(16000, side=256),
    _Guess(3000, side=384, features=128),
    _Guess(32, side=512, largest_id=1),
    _Guess(77, side=32, features=64),
    _Guess(128, side=28, features=40, largest_id=0),
    _Guess(256, side=518),
    _Guess(1, side=1, features=1, past=1, largest_id=0),
]


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of an .npz file, by name."""
    try:
        with np.load(path) as arrays:
            return {name: arrays[name] for name in arrays.files}
    except OSError as error:
        raise WeightsError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, TypeError, AttributeError, EOFError, zipfile.BadZipFile):
        raise WeightsError(
            f"{path} is not an .npz file of plain arrays. Write it with numpy.savez(path, "
            "name=array, ...), under the names that the graph uses."
        ) from None


def guesses(inputs: InputTypes) -> Iterator[Feed]:
    """Feeds to try in turn, the likeliest first."""
    has_past = any(_PAST.search(name.lower()) and len(s) > 2 for name, (_, s) in inputs.items())
    seen = set()
    for guess in _GUESSES:
        # A decoder with a past takes one new token at a time.
        step = 1 if has_past and guess.past else guess.length
        sizes: dict[str, int] = {}
        shapes = {
            name: tuple(
                _size(name.lower(), kind, shape, axis, guess, step, sizes)
                for axis in range(len(shape))
            )
            for name, (kind, shape) in inputs.items()
        }
        if (key := (*shapes.values(), guess.flag, guess.largest_id)) not in seen:
            seen.add(key)
            random = np.random.default_rng(0)
            largest: tuple[int, ...] = max(shapes.values(), key=np.prod, default=())
            yield {
                name: _values(name.lower(), kind, shapes[name], guess, has_past, largest, random)
                for name, (kind, _) in inputs.items()
            }


def _size(
    name: str, kind: str, shape: Shape, axis: int, guess: _Guess, step: int, sizes: dict[str, int]
) -> int:
    size = shape[axis]
    if isinstance(size, int):
        return size
    label, past = (size or "").lower(), guess.past if step == 1 else 0
    is_state = bool(_PAST.search(name) or re.fullmatch(r"(.*state.*|[hc]\d?)", name))
    is_image = len(shape) == 4 and not is_state and "mask" not in name
    if "batch" in label or label in ("n", "b") or (axis == 0 and len(shape) > 1):
        return 1
    if "encoder" in label and (step == 1 or "hidden" in name or "mask" in name):
        return guess.length
    if "total" in label or ("past" in label and "+" in label):
        return past + step
    if "past" in label or (_PAST.search(name) and axis > 1):
        return past
    if "mask" in name and past and "encoder" not in name:
        return past + step
    if "channel" in label or (is_image and axis == 1 and shape[3] not in (1, 3)):
        found = 3
    elif is_image or label in ("height", "width", "h", "w"):
        found = guess.side
    elif "feature" in label or "mel" in label:
        found = guess.features
    elif is_state or (len(shape) == 1 and re.search(r"len|sid|speaker|speed|scale", name)):
        found = 1
    elif re.search(r"input_values|audio|wav", name) and "float" in kind and guess.length == 32:
        found = 16000  # One second of sound.
    else:
        found = step
    return sizes.setdefault(label, found) if label else found


def _values(
    name: str,
    kind: str,
    shape: tuple[int, ...],
    guess: _Guess,
    has_past: bool,
    largest: tuple[int, ...],
    random: np.random.Generator,
) -> Any:
    element = re.findall(r"\w+", kind)[-1]
    try:
        dtype = np.dtype(_DTYPES.get(element, element))
    except TypeError:  # numpy lacks this type. The run fails, and the user is asked for inputs.
        dtype = np.dtype("float32")
    values: Any
    if dtype.kind == "O":
        values = "a"
    elif "mask" in name or re.search(r"speed|temperature|penalty|length_scale", name):
        values = 1
    elif dtype.kind == "b":
        values = guess.flag
    elif name == "scales" and shape == (3,):  # A VITS voice. Without noise it is repeatable.
        values = [0, 1, 0]
    elif dtype.kind == "f":
        values = random.standard_normal(shape) / 4
    elif name in ("sr", "sample_rate", "sampling_rate"):
        values = 16000
    elif "position" in name and shape:
        values = np.arange(shape[-1]) + (guess.past if has_past else 0)
    elif "len" in name:  # The length of the largest input.
        values = largest[1] if len(largest) > 1 else guess.length
    elif re.search(r"type|segment|sid|speaker|lang", name):
        values = 0
    else:
        values = random.integers(min(guess.largest_id, 1), guess.largest_id + 1, shape)
    array = np.broadcast_to(np.asarray(values), shape).astype(dtype)
    return [array] if kind.startswith("seq") else array


def difference(found: object, expected: object, tolerance: float = 0) -> str | None:
    """How two values differ by more than `tolerance * (1 + |expected|)`, if they do.

    The values may be arrays, or sequences and maps of arrays, which some graphs return.
    """
    first, second = list(_arrays(found)), list(_arrays(expected))
    if len(first) != len(second):
        return f"has {len(first)} parts instead of {len(second)}"
    for ours, theirs in zip(first, second, strict=True):
        if ours.shape != theirs.shape:
            return f"has the shape {list(ours.shape)} instead of {list(theirs.shape)}"
        if ours.dtype.kind in "fc" and theirs.dtype.kind in "fciub":
            is_close = np.isclose(ours, theirs, tolerance, tolerance, equal_nan=True)
            if not is_close.all():
                gap = np.abs(ours[~is_close] - theirs[~is_close].astype(np.result_type(ours, "d")))
                return f"differs by up to {gap.max():.3g} in {gap.size:,} of {ours.size:,} values"
        elif not np.array_equal(ours, theirs):
            return f"differs in {np.sum(ours != theirs):,} of {ours.size:,} values"
    return None


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield from _arrays(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
    else:
        array = np.asarray(value)
        yield array.astype(str) if array.dtype.kind in "OS" else array
