"""Whether the timing of sensors can be trusted. docs/probe.md has the rule for each finding."""

from sensorloop.probe.findings import KINDS, Finding, Limits
from sensorloop.probe.report import Report, examine
from sensorloop.probe.sources import of_bus, of_recording

__all__ = ["KINDS", "Finding", "Limits", "Report", "examine", "of_bus", "of_recording"]
