"""Outcomes as JUnit XML, which CI servers show."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from sensorloop_cli.check.results import Outcome
from sensorloop_cli.output import printable


def junit(outcomes: Sequence[Outcome]) -> bytes:
    """A suite for each run, or for a case's searches, whose single runs are meant to fail too."""
    root = Element("testsuites", name="sensorloop check")
    for outcome in outcomes:
        for run in () if outcome.boundaries else outcome.runs:
            name = f"{outcome.name} [{run.title}]" if run.parameters else outcome.name
            suite = _suite(root, name, run.seconds)
            for verdict in run.verdicts:
                _test(
                    suite,
                    verdict.name,
                    "" if verdict.passed else "failure",
                    verdict.detail,
                    run.log,
                )
            SubElement(suite, "system-out").text = _lines(run.log)
        if outcome.boundaries or outcome.error:
            seconds = sum(run.seconds for run in outcome.runs if outcome.boundaries)
            suite = _suite(root, outcome.name, seconds)
            for each in outcome.boundaries:
                log = each.fails.log if each.fails else ""
                _test(suite, each.name, "" if each.passed else "failure", each.detail, log)
            if outcome.error:
                _test(suite, "can be run", "error", outcome.error, "")
    for element in root, *root:
        for name, tag in ("tests", "testcase"), ("failures", "failure"), ("errors", "error"):
            element.set(name, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _suite(root: Element, name: str, seconds: float) -> Element:
    return SubElement(root, "testsuite", name=printable(name), time=f"{seconds:.3f}")


def _test(suite: Element, name: str, trouble: str, detail: str, log: str) -> None:
    test = SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(name))
    if trouble:
        SubElement(test, trouble, message=printable(detail)).text = _lines(f"{detail}\n{log}")
    else:
        SubElement(test, "system-out").text = printable(detail)


def _lines(text: str) -> str:
    """XML has no way to hold most control characters."""
    return "\n".join(map(printable, text.expandtabs().splitlines()))
