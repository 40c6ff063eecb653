"""Signals and probes during training, and the verdict drawn from them."""

from phaseguard.monitoring.monitor import Monitor
from phaseguard.monitoring.probe import Reading
from phaseguard.monitoring.rules import CollapseRule
from phaseguard.monitoring.verdict import Closing, Course, Verdict, judge

__all__ = ["Closing", "CollapseRule", "Course", "Monitor", "Reading", "Verdict", "judge"]
