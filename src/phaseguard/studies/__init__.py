"""Many runs at once: sweeps and the search for the critical budget."""

from phaseguard.studies.critical import CriticalBudget, critical_eps
from phaseguard.studies.sweeping import Sweep, sweep

__all__ = ["CriticalBudget", "Sweep", "critical_eps", "sweep"]
