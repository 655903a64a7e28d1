"""Expectations on disk, where the later kernels of a run find those of the earlier ones."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.fields import TENSORS
from attncheck.reference.problem import Problem

ROOM = 2**30  # bytes, for a whole run


@dataclass
class Shelf:
    folder: Path
    room: int  # the bytes that this process may still write; 0 if no later kernel would read them

    def take(self, problem: Problem, arithmetic: Arithmetic) -> Expectation | None:
        if not (file := self._file(problem, arithmetic)).exists():
            return None
        try:
            stored = load_file(file)
        except (OSError, SafetensorError):
            return None
        names = (name for name in TENSORS if name in stored)
        tensors = {name: Expected(stored[name], stored[f"{name} sigma"]) for name in names}
        return Expectation(tensors, stored["empty rows"]).to(problem.q.device)

    def put(self, problem: Problem, arithmetic: Arithmetic, expectation: Expectation) -> None:
        if problem.keep is not None:  # each kernel drops other weights
            return
        tensors = {"empty rows": expectation.empty_rows}
        for name, each in expectation.tensors.items():
            tensors |= {name: each.value, f"{name} sigma": each.sigma}
        if (size := sum(each.nbytes for each in tensors.values())) > self.room:
            return
        self.room -= size
        file = self._file(problem, arithmetic)
        unfinished = file.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError, SafetensorError):  # the next kernel computes its own
            save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, unfinished)
            unfinished.replace(file)

    def _file(self, problem: Problem, arithmetic: Arithmetic) -> Path:
        key = f"{problem.case} {problem.dout is None} {arithmetic}"
        return self.folder / hashlib.sha256(key.encode()).hexdigest()
