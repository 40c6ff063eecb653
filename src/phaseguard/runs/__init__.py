"""The run folder: config, metrics, weights, result."""

from phaseguard.runs.folder import CHECKPOINTS, INITIAL, RunFolder
from phaseguard.runs.identity import describe, describe_model, digest, hash_split
from phaseguard.runs.loading import load
from phaseguard.runs.record import Record
from phaseguard.runs.storage import read_weights

__all__ = [
    "CHECKPOINTS",
    "INITIAL",
    "Record",
    "RunFolder",
    "describe",
    "describe_model",
    "digest",
    "hash_split",
    "load",
    "read_weights",
]
