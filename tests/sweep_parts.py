"""Parts that workers import by name."""

import os
import signal
from pathlib import Path

import phaseguard as pg


class Kills(pg.Part):
    """In the run with seed 1, kills its worker or its driver: once, if the marker file exists."""

    def after_epoch(self):
        marker = Path(os.environ["KILL_MARKER"])
        if self.run.noise.seed == 1 and self.run.clock.epoch == 2 and marker.exists():
            victim = marker.read_text()
            marker.unlink()
            os.kill(os.getpid() if victim == "worker" else int(victim), signal.SIGKILL)


class FailsOnSeed1(pg.Part):
    def after_step(self, batch):
        if self.run.noise.seed == 1:
            raise InputLike("=HYPERLINK(1) <b>")


class InputLike(pg.InputError):
    pass
