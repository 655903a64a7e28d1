"""Tensors as text in a reproducer, with their exact bits, strides and surroundings."""

import base64
import textwrap
import zlib
from typing import Any

import torch
from torch import Tensor

from attncheck.properties.calling.layouts import bytes_of
from attncheck.reference.errors import InputError

MOST_BYTES = 2**26
SPREAD = 2**31  # bytes. Only the offsets property makes storage as large as this

_HELPERS = """\
def load(name, dtype, shape, strides, offset=0):
    data = bytearray(zlib.decompress(base64.b64decode(DATA[name])))
    memory = torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True)
    return memory.view(dtype).as_strided(shape, strides, offset)
"""
_SPREADING = """
large = torch.empty({size}, dtype=torch.uint8, device=device)

def spread(values, shape, strides, offset):
    tensor = large.view(values.dtype).as_strided(shape, strides, offset)
    tensor[-len(values):] = values
    return tensor
"""


class Data:
    def __init__(self) -> None:
        self._names: dict[bytes, str] = {}
        self._spread_size = 0

    def expression(self, name: str, value: Any, used_rows: int | None = None) -> str:
        """Return code for the value. Of a mostly unused pool it keeps the last `used_rows`."""
        if not isinstance(value, Tensor):
            return repr(value)
        tensor, size = value.detach(), value.untyped_storage().nbytes()
        place = f"{(*tensor.shape,)}, {tensor.stride()}"
        if size >= SPREAD:
            self._spread_size = size
            values = self.expression(name, tensor[-(used_rows or 0) :].clone().contiguous())
            return f"spread({values}, {place}, {tensor.storage_offset()})"
        if not size:
            return f"torch.empty({(*tensor.shape,)}, dtype={tensor.dtype}, device=device)"
        if size + sum(map(len, self._names)) > MOST_BYTES:
            raise InputError(
                f"a script holds at most {MOST_BYTES >> 20} MiB of tensors; use a smaller case"
            )
        data = bytes_of(tensor).cpu().numpy().tobytes()
        unused = name if name not in self._names.values() else f"{name} {len(self._names)}"
        offset = f", {tensor.storage_offset()}" * bool(tensor.storage_offset())
        return f"load({self._names.setdefault(data, unused)!r}, {tensor.dtype}, {place}{offset})"

    def compact(self, name: str, tensor: Tensor) -> str:
        return self.expression(name, tensor.clone(memory_format=torch.contiguous_format))

    def helpers(self) -> str:
        return _HELPERS + (_SPREADING.format(size=self._spread_size) if self._spread_size else "")

    def table(self) -> str:
        lines = ["DATA = {"]
        for data, name in self._names.items():
            text = base64.b64encode(zlib.compress(data)).decode()
            rows = (text[start : start + 92] for start in range(0, len(text), 92))
            lines.append(f'    {name!r}: """\n{textwrap.indent(chr(10).join(rows), " " * 8)}""",')
        return "\n".join([*lines, "}"])
