"""What the monitor reports to the controller."""

from dataclasses import dataclass

from phaseguard.monitoring.probe import Reading
from phaseguard.monitoring.signals import Signals


@dataclass(frozen=True)
class Observation:
    """Most steps yield an empty one: the signals stay on the device until a window ends."""

    signals: Signals | None = None
    """Of the window that ended with this step."""
    probe: Reading | None = None
    """The epoch's routine probe, or a check after an alarm."""
    is_collapsed: bool = False
    """Whether `probe` shows catastrophic overfitting."""
    best_probe: Reading | None = None
    """The routine probe of the best checkpoint, which a rollback would restore."""
    eps_fraction: float = 1.0
    """The smallest fraction of eps, under a warm-up, in the steps that this covers."""
