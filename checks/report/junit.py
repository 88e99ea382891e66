"""Reports as JUnit XML: one test for each op, dtype, device and quantity."""

from xml.etree import ElementTree

from checks.core.result import Result
from checks.core.text import printable
from checks.core.words import Verdict
from checks.report.findings import fold
from checks.report.report import Report, is_a_check


def _test(report: Report, results: list[Result]) -> ElementTree.Element:
    first = results[0]
    name = f"{first._call} {first.quantity} [{first.dtype}, {first.device}]"
    test = ElementTree.Element("testcase", classname=printable(f"refops.{first.subject}"), name=printable(name))
    failures = fold(r for r in results if report._fails(r) and not r.known)
    unchecked = not any(map(is_a_check, results))
    if failures:
        tag = "error" if failures[0].verdict == Verdict.ERROR else "failure"
        child = ElementTree.SubElement(test, tag, type=str(failures[0].kind), message=printable(failures[0].message))
        child.text = printable("\n".join(map(str, failures)))
    elif unchecked or any(r.known for r in results):
        ElementTree.SubElement(
            test,
            "skipped",
            message=printable(first.message if unchecked else "Known: " + max(r.known for r in results)),
        )
    if notes := fold(r for r in results if r.verdict == Verdict.NOTE):
        ElementTree.SubElement(test, "system-out").text = printable("\n".join(map(str, notes)))
    return test


def dumps(report: Report) -> str:
    groups: dict[tuple[str, ...], list[Result]] = {}
    for r in report.results:
        groups.setdefault((r.subject, r._call, r.dtype, r.device, r.quantity), []).append(r)
    suite = ElementTree.Element("testsuite", name="refops")
    suite.extend(_test(report, results) for results in groups.values())
    if not report.complete or not report._executed or report._unjudged:
        whole = ElementTree.SubElement(suite, "testcase", classname="refops", name="the run")
        error = ElementTree.SubElement(whole, "error", message=report._headline())
        error.text = printable("\n".join(f"{r.op}: {r.message}" for r in report._unjudged))
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
