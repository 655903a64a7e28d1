"""What a run records about a kernel, so that a later run or the gate can tell what has changed."""

import dataclasses
from typing import Any

from attncheck.kernels import sources
from attncheck.kernels.contract import Kernel
from attncheck.suites import claims, files
from attncheck.suites.drawing.claim_cases import refused_by_predicates


def record_of_kernel(kernel: Kernel) -> dict[str, Any]:
    """Return the part of its table in `run.json` that depends on the kernel alone."""
    file = sources.file_of(kernel)
    return {
        "op": kernel.op,
        "address": kernel.address,
        "aliases": [each for each in kernel.aliases if each != kernel.address],
        "source_digest": file and files.digest(file.read_bytes()),
        "sources": {name: sources.digest(x) for name, x in sources.files_of(kernel).items()},
        "arithmetic": dataclasses.asdict(kernel.arithmetic),
        "versions": kernel.versions,
        "exempt": list(kernel.exempt),
        "declared": claims.declarations(kernel),
        "claims": kernel.choices.written(),
        "refused": [*map(str, refused_by_predicates(kernel))] or None,
    }
