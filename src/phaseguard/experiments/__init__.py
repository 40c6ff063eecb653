"""Each figure and table of the papers, declared over sweeps and analyses."""

from phaseguard.experiments.running import EXPERIMENTS, dry_run, reproduce

__all__ = ["EXPERIMENTS", "dry_run", "reproduce"]
