"""What safetensors, npz and npy files hold. Nothing is unpickled, or read before it is wanted."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray

from attncheck.properties.expectations.memory import free_bytes
from attncheck.reference.errors import InputError, brief

# Deflate packs zeros 1,000 to 1, and measured values hardly at all. A small array may do either.
_LARGEST_RATIO = 100
_SMALL = 2**28
_PICKLE = (
    "is a pickle, as torch.save writes, and reading one can run code; save the tensors with "
    "safetensors.torch.save_file or numpy.savez"
)

Stored = torch.Tensor | NDArray[Any] | str


@dataclass(frozen=True)
class Item:
    """A tensor, or a string of safetensors metadata."""

    name: str
    path: Path
    read: Callable[[], Stored]
    is_metadata: bool = False

    def __str__(self) -> str:
        return f"{brief(self.name)} in {self.path}"


def items_of(path: Path) -> list[Item]:
    """Return the items in a file. Its format is told from the contents, whatever the suffix."""
    if not path.is_file():
        what = "is not a file; name the files that hold the tensors"
        raise InputError(f"{path} {what}" if path.exists() else f"there is no file {path}")
    with _reading(str(path)):
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"\x93NUMPY"):
            return [Item(path.stem, path, partial(_read_npy, path))]
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _npz_items(path)
        if start[8:] == b"{":
            return _safetensors_items(path)
    if start.startswith(b"\x80") and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise InputError(f"{path} {_PICKLE}")
    raise InputError(f"{path} is {'not a safetensors, npz or npy file' if start else 'empty'}")


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    """Turn any error into `InputError`, as the readers raise almost any type on a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {subject}: {error.strerror or error}") from None
    except Exception as error:
        said = str(error).partition("\n")[0][:200]
        if "allow_pickle" in said and "Object" in said:
            raise InputError(
                f"{subject} holds Python objects, which only unpickling could read; save numbers "
                "instead of None, with -1 for an unbounded side of a window"
            ) from None
        if "'<f1'" in said:  # what numpy writes for the float8_e5m2 of ml_dtypes
            raise InputError(
                f"{subject} has a dtype that numpy cannot read back; save its .view(numpy.uint8), "
                "and give --dtype e5m2"
            ) from None
        raise InputError(f"{subject} is damaged or cut short: {said}") from None


def _safetensors_items(path: Path) -> list[Item]:
    file: Any = safetensors.safe_open(path, "pt")

    def read(name: str) -> Stored:
        with _reading(f"{brief(name)} in {path}"):
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    names, metadata = file.keys(), file.metadata() or {}
    return [Item(name, path, partial(read, name)) for name in names] + [
        Item(name, path, partial(str, value), is_metadata=True)
        for name, value in sorted(metadata.items())
        if name != "format"  # which library wrote the file
    ]


def _npz_items(path: Path) -> list[Item]:
    with zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if not each.is_dir()]
    if any(each.filename.endswith("data.pkl") for each in members):
        raise InputError(f"{path} {_PICKLE}")
    names = (each.filename.rpartition("/")[2].removesuffix(".npy") for each in members)
    return [
        Item(name, path, partial(_read_member, path, member))
        for name, member in zip(names, members, strict=True)
    ]


def _read_member(path: Path, member: zipfile.ZipInfo) -> Stored:
    subject = f"{brief(member.filename.removesuffix('.npy'))} in {path}"
    remedy = "if it is genuine, save it with numpy.savez, which does not compress"
    # zipfile bounds what it unpacks at a time only for these two.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{subject} is compressed in a way that numpy does not write; {remedy}")
    packed = min(member.compress_size, path.stat().st_size)
    if member.file_size > max(_SMALL, _LARGEST_RATIO * packed):
        sizes = f"from {packed:,} bytes to {member.file_size:,}"
        raise InputError(f"{subject} would unpack {sizes}, like a zip bomb; {remedy}")
    with _reading(subject), zipfile.ZipFile(path) as archive, archive.open(member) as file:
        return _read_array(file, member.file_size, subject)


def _read_npy(path: Path) -> Stored:
    with _reading(str(path)), path.open("rb") as file:
        return _read_array(file, path.stat().st_size, str(path))


def _read_array(file: IO[bytes], size: int, subject: str) -> Stored:
    if size > _SMALL and size > free_bytes(torch.device("cpu")):
        raise InputError(f"{subject} has {size / 2**30:,.1f} GiB, which is too large for memory")
    array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):  # a zip's checksum is only checked at the end
        raise ValueError("it is longer than its header says")
    return array
