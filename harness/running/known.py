"""The adiffs entries for this machine, applied while a run goes on."""

from dataclasses import replace

import torch

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.predicate import facts_of
from attncheck.adiffs.ruling import rule
from attncheck.kernels.architecture import architecture
from attncheck.kernels.contract import Kernel
from attncheck.properties.verdict.result import Result
from attncheck.suites.workers import devices


class KnownHere:
    def __init__(self, adiffs: Adiffs, device: torch.device) -> None:
        self._all = adiffs.of(architecture(device)).entries
        self._versions = devices.versions(device)
        self._by_kernel: dict[str, list[Entry]] = {}

    def entries(self, kernel: Kernel) -> list[Entry]:
        if kernel.name not in self._by_kernel:
            versions = {**self._versions, **kernel.versions}
            entries = [x for x in self._all if x.applies(kernel.identity, versions)]
            self._by_kernel[kernel.name] = entries
        return self._by_kernel[kernel.name]

    def expects_trouble(self, kernel: Kernel, result: Result) -> bool:
        """Return whether an entry is about the case, and the result that is nearest its limit."""
        nearest = max(result.measurements, key=lambda name: result.measurements[name].load)
        facts = facts_of(result.case, result.empty_rows)
        entries = (x for x in self.entries(kernel) if x.is_about(None) and nearest in x.tensors)
        return any(each.when.holds(facts) for each in entries)

    def mark(self, kernel: Kernel, result: Result) -> Result:
        """Return the result, with the status `known` if it is a failure that entries cover."""
        if not result.failed or not (ruling := rule(result, self.entries(kernel))).covered:
            return result
        names = tuple(entry.name for entry in ruling.entries)
        return replace(result, status="known", known=names, under_defect=ruling.has_defect)
