"""From the files and options of `attncheck compare` to the arguments of a comparison."""

import dataclasses
import difflib
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attncheck.cli.tensor_files import Item, Stored, items_of
from attncheck.compare import compare, compare_kernel
from attncheck.properties.captured.capture import REQUIRED, SETTINGS, TENSOR_NAMES
from attncheck.properties.captured.values import FORMAT_OF, as_tensor, dtype_name, exactly
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.fields import require_version, word
from attncheck.reference.formats import FORMATS, FP8_FORMATS, format_name
from attncheck.running.report import Report
from attncheck.suites.workers import devices
from attncheck.watching.saving.folder import WATCH_VERSION

_NAMES = (*TENSOR_NAMES, *SETTINGS)
_INPUTS = ("q", "k", "v", "dout")
# The tensors that may be in the kernel's own dtype.
_NARROW = (*_INPUTS, "out", "dq", "dk", "dv", "bias", "dbias")
_MOST_LISTED = 12


def compare_files(
    paths: Sequence[Path],
    options: Mapping[str, Any],
    *,
    names: Sequence[str],
    ignored: Sequence[str],
    dtypes: Sequence[str],
    arithmetic: Sequence[str],
    device: str | None,
    kernel: str | None = None,
) -> Report:
    """Judge the tensors in the files. The settings in `options` override those in the files."""
    with about("--name"):
        renamed = _pairs(names, _NAMES)
    with about("--arithmetic"):
        fields: dict[str, Any] = _pairs(
            [part for each in arithmetic for part in each.split(",")],
            [field.name for field in dataclasses.fields(Arithmetic)],
        )
    if kernel and fields:
        raise InputError("a kernel declares its own arithmetic, so leave out --arithmetic")
    chosen = devices.resolve(device)
    with about("--dtype"):
        formats = _formats(dtypes)

    items = [item for path in dict.fromkeys(paths) for item in items_of(path)]
    from_a_watch = [item for item in items if item.is_metadata and item.name == "attncheck"]
    declared = Arithmetic(**_saved_arithmetic(from_a_watch) | fields)
    with about("--ignore"):
        dropped = [item for name in ignored for item in _named(name, items, needed=True)]
    items = [item for item in items if item not in (*dropped, *from_a_watch)]
    found = _match(items, renamed)
    used = {item for each in found.values() for item in each}
    notes = list(_unused([item for item in items if item not in used], found))
    try:
        if missing := [x for x in ("qkv" if kernel else REQUIRED) if x not in found]:
            raise InputError(
                f"the files have no {' or '.join(missing)}; if it has another name there, "
                f"give --name {missing[0]}=THAT_NAME"
            )
        tensors = {name: _tensor(name, found, formats) for name in TENSOR_NAMES if name in found}
        settings = {
            name: options[name] if name in options else _setting(name, found[name])
            for name in SETTINGS
            if name in options or name in found
        }
        notes += [f"The options override {found[name][0]}." for name in options if name in found]
        if isinstance(window := settings.get("window"), str):
            settings["window"] = _window(window)
        if kernel:
            return compare_kernel(kernel, tensors, settings, chosen)
        return compare(tensors, settings, declared, chosen, as_command=True, notes=notes)
    except InputError as error:
        raise InputError("\n".join([str(error), *notes])) from None


def _saved_arithmetic(items: Sequence[Item]) -> dict[str, Any]:
    """Return the arithmetic of the backend that made a call which `watch` saved."""
    for item in items:
        try:
            saved = json.loads(str(item.read()))
            with about(str(item)):
                require_version("a saved call", saved["version"], WATCH_VERSION)
            return Arithmetic(**saved["arithmetic"]).departures()
        except (json.JSONDecodeError, KeyError, TypeError):
            raise InputError(f"{item} is not as attncheck watch wrote it") from None
    return {}


def _pairs(given: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for each in given:
        key, _, value = each.partition("=")
        if not value.strip():
            raise InputError(f"expected two words with = between them, got {brief(each)}")
        if word(key) not in known:
            raise unknown("name", key, known)
        if pairs.setdefault(word(key), value.strip()) != value.strip():
            raise InputError(f"{word(key)} is given twice")
    return pairs


def _formats(given: Sequence[str]) -> dict[str, str]:
    """Return each tensor's format. One given without a tensor is under `fp8` or `plain`."""
    parts = [part for each in given for part in each.split(",")]
    named = _pairs([each for each in parts if "=" in each], _NARROW)
    formats = {name: format_name(each) for name, each in named.items()}
    for each in (format_name(each) for each in parts if "=" not in each):
        if (first := formats.setdefault("fp8" if each in FP8_FORMATS else "plain", each)) != each:
            raise InputError(f"both {first} and {each} are given; name the tensor, as in k={each}")
    return formats


def _named(name: str, items: Sequence[Item], *, needed: bool) -> list[Item]:
    """Return the items of this name, in any letter case.

    If it is `needed`, as when an option names it, an exact match wins and no match is an error.
    """
    exact = [item for item in items if item.name == name and needed]
    found = exact or [item for item in items if word(item.name) == word(name)]
    if needed and not found:
        raise InputError(f"the files have no {brief(name)}; they have {_listed(items)}")
    return found


def _match(items: Sequence[Item], renamed: Mapping[str, str]) -> dict[str, list[Item]]:
    with about("--name"):
        found = {ours: _named(theirs, items, needed=True) for ours, theirs in renamed.items()}
    spoken_for = {item for each in found.values() for item in each}
    rest = [item for item in items if item not in spoken_for]
    for name in _NAMES:
        usable = [item for item in rest if name in SETTINGS or not item.is_metadata]
        if name not in found and (matching := _named(name, usable, needed=False)):
            found[name] = matching
    return found


def _listed(items: Sequence[Item]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return (", ".join(brief(item.name) for item in items[:_MOST_LISTED]) or "nothing") + more


def _unused(items: Sequence[Item], found: Mapping[str, object]) -> Iterator[str]:
    wanted = [name for name in _NAMES if name not in found]
    guesses = {}
    for item in items[:1000]:
        name = word(item.name)
        within = [each for each in wanted if each in re.split(r"[\W_]", name)]
        if nearest := within or difflib.get_close_matches(name, wanted, n=1, cutoff=0.7):
            guesses[item] = nearest[0]
    if items:
        yield f"Not used: {_listed(items)}."
    for item, name in list(guesses.items())[:_MOST_LISTED]:
        yield f"If {brief(item.name)} is {name}, give --name {shlex.quote(f'{name}={item.name}')}."


def _differing(name: str, first: Item, second: Item) -> InputError:
    return InputError(f"{first} and {second} differ, and either could be {name}; keep one")


def _tensor(name: str, found: Mapping[str, Sequence[Item]], formats: Mapping[str, str]) -> Tensor:
    """Return the tensor of this name. Several files may hold it, if they agree on it."""
    first, *others = found[name]
    scaled = f"{name}_descale" in found
    tensor = _decoded(name, first, formats, scaled=scaled)
    for item in others:
        other = _decoded(name, item, formats, scaled=scaled)
        same = other.dtype == tensor.dtype and other.shape == tensor.shape
        if not same or not torch.equal(*(x.flatten().view(torch.uint8) for x in (tensor, other))):
            raise _differing(name, first, item)
    return tensor


def _decoded(name: str, item: Item, formats: Mapping[str, str], *, scaled: bool) -> Tensor:
    """Return the tensor in the format that it stands for, which a file cannot always say."""
    stored = item.read()
    if isinstance(stored, np.ndarray) and stored.dtype in (np.dtype("V1"), np.dtype("V2")):
        stored = stored.view(f"u{stored.itemsize}")  # how numpy saves the types of ml_dtypes
    tensor = as_tensor(str(item), stored)
    if name not in _NARROW or tensor.dtype == torch.bool or tensor.is_complex():
        return tensor
    width = tensor.element_size()
    fp8 = name in ("q", "k", "v") and (width == 1 or scaled)
    wanted = formats.get(name) or formats.get("fp8" if fp8 else "plain")
    held = f"{item} has dtype {dtype_name(tensor)}"

    if not tensor.is_floating_point():
        if width > 2:
            return tensor
        if wanted is None or FORMATS[wanted].dtype.itemsize != width:
            example = "bf16" if width == 2 else "e4m3fn" if fp8 else f"{name}=e4m3fn"
            raise InputError(
                f"{item} holds raw {8 * width}-bit values; give their format, "
                f"as in --dtype {example}"
            )
        return tensor.view(FORMATS[wanted].dtype)
    if wanted is None:
        if name in ("q", "k", "v") and (tensor.dtype not in FORMAT_OF or (scaled and width > 1)):
            example = f"{name}=e4m3fn" if scaled else "fp32"
            raise InputError(f"{held}; say what the kernel read, as in --dtype {example}")
        return tensor
    if (exact := exactly(tensor, FORMATS[wanted].dtype)) is not None:
        return exact
    if name in _INPUTS or name in formats:
        raise InputError(
            f"{held}, with values that {wanted} cannot hold; save it as the kernel had it, "
            "after rounding"
        )
    return tensor  # a result or a bias may be wider than the inputs


def _setting(name: str, items: Sequence[Item]) -> Any:
    first, *others = (_scalar(name, item, item.read()) for item in items)
    for item, other in zip(items[1:], others, strict=True):
        if word(other) != word(first):
            raise _differing(name, items[0], item)
    return first


def _scalar(name: str, item: Item, stored: Stored) -> Any:
    if isinstance(stored, str):
        return stored
    size = math.prod(stored.shape)
    if size != (2 if name == "window" else 1):
        wanted = "a left and a right bound" if name == "window" else "one value"
        raise InputError(f"{item} has shape {tuple(stored.shape)}, but {name} is {wanted}")
    read = [
        x.decode(errors="replace") if isinstance(x, bytes) else x for x in stored.ravel().tolist()
    ]
    if name == "causal" and read[0] in (0, 1):  # perhaps as a float
        return bool(read[0])
    return read if name == "window" else read[0]


def _window(text: str) -> list[str] | None:
    """Return the bounds in `64,none`, or in what Python's `str` or JSON makes of a pair."""
    bounds = [word(each).replace("null", "none") for each in text.strip(" ()[]").split(",")]
    if bounds == ["none"]:
        return None
    if len(bounds) != 2:
        raise InputError(f"window: expected LEFT,RIGHT such as 64,0 or 64,none, got {brief(text)}")
    return bounds
