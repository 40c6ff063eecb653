"""The training attack whose strength a controller sets."""

import math
from collections.abc import Hashable

from torch import Tensor

from phaseguard.methods.control import ATTACK_LEVELS
from phaseguard.methods.parts import Batch, Perturbation
from phaseguard.methods.perturbations import SignedGradient
from phaseguard.validated import validated

_MAX_OVERSHOOT = 0.08
"""How far training may exceed eps, as a fraction of the pixel range."""


@validated
class AdaptiveAttack(Perturbation):
    """Signed-gradient steps from a uniform start. A method that has it gets a controller."""

    capturable = True
    shares_masks = True

    def cost(self) -> float:
        return 2

    def setup(self) -> None:
        self.max_eps_scale = self._compute_max_eps_scale()
        self.attacks = [
            SignedGradient(
                steps=level.step_count,
                step_size=level.step_size,
                start_radius=1,
                radius=min(level.radius, self.max_eps_scale),
            )
            for level in ATTACK_LEVELS
        ]
        for attack in self.attacks:
            attack.run = self.run

    def advance(self) -> Hashable:
        run, state = self.run, self.run.controller_state
        eps_scale = min(state.regularization.eps_scale, self.max_eps_scale)
        run.eps.fill_(run.threat.eps * run.eps_fraction * eps_scale)
        return state.attack_level

    def perturb(self, batch: Batch) -> Tensor:
        return self.attacks[self.run.controller_state.attack_level].perturb(batch)

    def _compute_max_eps_scale(self) -> float:
        threat = self.run.threat
        pixel_range = threat.bounds[1] - threat.bounds[0]
        if not (threat.eps and math.isfinite(pixel_range)):
            return 1.0
        value_count = math.prod(self.run.batches.image_shape) if threat.norm == "l2" else 1
        return 1 + _MAX_OVERSHOOT * pixel_range * math.sqrt(value_count) / threat.eps
