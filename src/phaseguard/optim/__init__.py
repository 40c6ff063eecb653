"""Optimisers that torch lacks."""

from phaseguard.optim.muon import Muon

__all__ = ["Muon"]
