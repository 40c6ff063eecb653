"""The controller of the default method, and the networks that `model="auto"` chooses from."""

from phaseguard.auto.controller import Controller

__all__ = ["Controller"]
