"""Expectations on disk, where the later kernels of a run find those of the earlier ones."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.problem import Problem
from attncheck.reference.tensors import RESULTS

ROOM = 2**30  # bytes
_PAGE = 4096


@dataclass(frozen=True)
class ExpectationCache:
    folder: Path
    room: int  # up to which this process may fill it; 0 if no later kernel would read more

    def load(self, problem: Problem, arithmetic: Arithmetic) -> Expectation | None:
        if not (file := self._file(problem, arithmetic)).exists():
            return None
        try:
            stored = load_file(file)
        except (OSError, SafetensorError):
            return None
        names = (name for name in RESULTS if name in stored)
        tensors = {name: Expected(stored[name], stored[f"{name} sigma"]) for name in names}
        found = Expectation(tensors, stored["empty rows"], is_screen=bool(stored["is screen"]))
        return found.to(problem.q.device)

    def store(self, problem: Problem, arithmetic: Arithmetic, expectation: Expectation) -> None:
        # Each kernel drops other weights, and has functions of its own.
        if not self.room or problem.keep is not None or problem.case.has_functions:
            return
        if expectation.is_fused or expectation.tensors["out"].rows is not None:
            return  # such a screen is made as quickly as it would be read
        tensors = {
            "empty rows": expectation.empty_rows,
            "is screen": torch.tensor(expectation.is_screen),
        }
        for name, each in expectation.tensors.items():
            tensors |= {name: each.value, f"{name} sigma": each.sigma}
        file = self._file(problem, arithmetic)
        unfinished = file.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError, SafetensorError):  # the next kernel computes its own
            if self._reserve(sum(each.nbytes for each in tensors.values())):
                save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, unfinished)
                unfinished.replace(file)

    def _reserve(self, size: int) -> bool:
        """Take room if there is any. All processes count in one file, with a byte for a page."""
        pages = size // _PAGE + 1
        with open(self.folder / "taken", "ab") as taken:
            return (taken.tell() + pages) * _PAGE <= self.room and bool(taken.write(b"." * pages))

    def _file(self, problem: Problem, arithmetic: Arithmetic) -> Path:
        key = f"{problem.case} {problem.dout is None} {arithmetic}"
        return self.folder / hashlib.sha256(key.encode()).hexdigest()
