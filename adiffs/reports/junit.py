"""JUnit XML: a test for each case, and one for each finding of the gate."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.results import ResultTable, counted
from attncheck.reference.wording import printable

_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def report(gate: Gate) -> str:
    """Return the report as XML, which has a failure if, and only if, the gate blocks."""
    root = Element("testsuites", name="attncheck")
    suite = SubElement(root, "testsuite", name="gate")
    for finding in gate.findings:
        name = f"{finding.title}: {finding.headline}"
        tag = "failure" if finding.blocks else "skipped"
        _outcome(_case(suite, "gate", name), tag, finding.headline, str(finding))
    for name in gate.architectures:
        if gate.verdict_on(name) == "passes":
            _case(suite, "gate", name)
    root.extend(map(_suite, gate.results))
    for each in (*root, root):
        for name, tag in _TOTALS.items():
            each.set(name, str(sum(1 for _ in each.iter(tag))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _suite(results: ResultTable) -> Element:
    name = f"{results.architecture}.{results.kernel}"
    suite, experimental = Element("testsuite", name=printable(name)), results.is_experimental
    failures = {failure.row: failure for failure in counted(results.failures)}
    for row, (text, status) in enumerate(zip(results.cases, results.status.tolist(), strict=True)):
        case = _case(suite, name, text)
        if failure := failures.get(row):
            message = failure.result.message
            detail = "\n".join([message, *failure.result.diagnosis, f"Replay: {failure.replay}"])
            if failure.ruling.outcome == "known":
                reasons = (f"{x.name}: {x.reason} {x.source}" for x in failure.ruling.entries)
                _outcome(case, "skipped", f"known: {' '.join(reasons)}".strip(), detail)
            elif experimental:
                why = f"fails, on an experimental architecture: {message}"
                _outcome(case, "skipped", why, detail)
            else:
                _outcome(case, "failure", message, detail)
        elif status != "pass":
            _outcome(case, "skipped", status, "")
    return suite


def _case(suite: Element, group: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=printable(group), name=printable(name))


def _outcome(case: Element, tag: str, message: str, detail: str) -> None:
    SubElement(case, tag, message=printable(message.partition("\n")[0])).text = printable(detail)
