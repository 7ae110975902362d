"""`check`, `diagnose` and `watch`: measurements of an activation or a network, and the findings that follow."""

from nonlin.diagnostics.accuracy_check import check
from nonlin.diagnostics.diagnosis import diagnose
from nonlin.diagnostics.monitor import watch
from nonlin.diagnostics.report import Finding, Layer, Report

__all__ = ["Finding", "Layer", "Report", "check", "diagnose", "watch"]
