"""A call that failed, as a file for `attncheck compare` and for `reproduce.py`."""

import json
import math
import re
from importlib import resources
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.blocks import Block
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.errors import Unsupported
from attncheck.reference.features.functions.calling import Steps, mapped
from attncheck.reference.fields import write_value
from attncheck.watching.judging import Judged
from attncheck.watching.record import When
from attncheck.watching.sample import Sample, Whole
from attncheck.watching.saving.folder import WATCH_VERSION, Folder

_PRIVATE = (
    "These files hold a model's activations, from which its input can be recovered. "
    "Treat them as you treat that input."
)
_HEADER_BYTES = 4096


def save(
    folder: Folder, when: When, found: Judged, arithmetic: Arithmetic, whole: Whole | None
) -> tuple[Path | None, list[str]]:
    """Save the whole call if it is at hand and fits, and else its sample. Say what was done."""
    sample, name = found.sample, str(found.result.worst_tensor)
    worst, keeps_nan = found.result.measurements[name], found.result.kind == "nan"
    index, strides = worst.index, {}
    if whole and _bytes_of_all(whole) <= folder.room:
        sample, index = whole.sample(whole.everything), sample.in_the_call(name, index)
        if whole.queries.axes == "bhsd":
            strides = {
                x: whole.operands[x].stride()
                for x in "qkv"
                if whole.operands[x].shape == sample.tensors[x].shape
            }
    try:
        tensors = _as_tensors(sample.without_empty_rows(keeping_nan=keeps_nan), folder.room)
    except Unsupported as error:
        return None, [f"It was not saved, since {error}."]
    about = {
        "version": WATCH_VERSION,
        **{"layer": when.place.path, "step": when.step, "backend": when.backend},
        **{"device": sample.device.type, "torch": str(torch.__version__), "strides": strides},
        **{"arithmetic": arithmetic.departures(), "tensor": name, "index": index},
        # An error from which that element is as it was, where only many together were too large.
        "allowed": min(worst.allowed, abs(worst.got - worst.expected) / 2)
        if not keeps_nan
        else None,
        "privacy": _PRIVATE,
    }
    settings = {x: write_value(y).lower() for x, y in sample.settings.items() if y is not None}
    data = safetensors.torch.save(tensors, settings | {"attncheck": json.dumps(about)})
    layer = re.sub(r"[^\w.]+", "-", when.place.path, flags=re.ASCII)[-100:].strip(".-")
    stem = f"{layer}-step{when.step}-{when.phase}"
    names = (f"{stem}{f'-{n}' * (n > 1)}.safetensors" for n in range(1, 100))
    file = next(each for each in names if not (folder.path / each).exists())
    with folder.writing(file):
        (folder.path / file).write_bytes(data)
        folder.room -= len(data)
        folder.write("README.txt", _PRIVATE + "\n")
        folder.write(
            "reproduce.py", resources.files(__package__).joinpath("reproduce.py").read_text("utf-8")
        )
        batch, heads = (f"{x.start} to {x.stop - 1}" for x in sample.part[:2])
        is_whole = sample.part[:2] == sample.everything[:2]
        part = "" if is_whole else f", with sequences {batch} and KV heads {heads} only"
        return folder.path / file, [
            f"It is saved{part}. The file may hold private data. To look into it:",
            f"  attncheck compare {folder.shown(file)} --kernel sdpa-math",
            f"  python {folder.shown('reproduce.py')} {folder.shown(file)}",
        ]
    return None, []


def _bytes_of_all(whole: Whole) -> int:
    sizes = whole.sizes
    rows = sizes["heads_q"] * sizes["seq_q"] + sizes["heads_kv"] * sizes["seq_k"]
    mask = sizes["heads_q"] * sizes["seq_q"] * sizes["seq_k"] * any(whole.reading.functions)
    return int(sizes["batch"] * (2 * rows * whole.dim * whole.dtype.itemsize + 5 * mask))


def _as_tensors(sample: Sample, room: int) -> dict[str, Tensor]:
    """Return the tensors to save, with a mask and a bias in the place of functions."""
    tensors, too_large = dict(sample.tensors), "it would pass the cap on the disk"
    if any(sample.functions):
        problem, everything = sample.captured().problem, slice(None)
        shape = problem.case.shape_of("bhqk")
        if math.prod(shape) * (5 if sample.functions.score_mod else 1) > room:
            raise Unsupported(too_large)
        tensors["mask"] = Visibility(problem).visible(everything)
        if sample.functions.score_mod:
            scores = [
                torch.full(shape, x, dtype=torch.float64, device=sample.device) for x in (0, 37, -5)
            ]
            block = Block(everything)
            bias, *others = (
                (mapped(problem, "score_mod", block, Steps(), x) - x).where(tensors["mask"], 0)
                for x in scores
            )
            if not all(torch.allclose(bias, each) for each in others):
                raise Unsupported("its score_mod does more than add, which no tensor can stand for")
            tensors["bias"] = bias.float()
    if sum(each.nbytes for each in tensors.values()) + _HEADER_BYTES > room:
        raise Unsupported(too_large)
    return {x: y.cpu().clone(memory_format=torch.contiguous_format) for x, y in tensors.items()}
