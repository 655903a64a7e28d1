"""One reason why a release may not ship."""

from collections.abc import Sequence
from dataclasses import dataclass

from attncheck.adiffs.results import ResultTable
from attncheck.reference.wording import paragraph


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str  # `docs/gate.md` lists them
    architecture: str
    kernel: str = ""
    headline: str
    details: Sequence[str] = ()
    replay: str = ""
    blocks: bool = True  # the gate makes it False on an experimental architecture

    @property
    def title(self) -> str:
        return f"{self.kind}, {' on '.join(filter(None, [self.kernel, self.architecture]))}"

    def __str__(self) -> str:
        lines = [*self.details, *([f"Replay: {self.replay}"] if self.replay else [])]
        start = "BLOCKS" if self.blocks else "EXPERIMENTAL"
        return paragraph(f"{start} {self.title}: {self.headline}", lines)


def finding(
    results: ResultTable, kind: str, headline: str, details: Sequence[str] = (), replay: str = ""
) -> Finding:
    """Return a finding on one kernel's results."""
    return Finding(
        kind=kind,
        architecture=results.architecture,
        kernel=results.kernel,
        headline=headline,
        details=details,
        replay=replay,
        blocks=not results.is_experimental,
    )
