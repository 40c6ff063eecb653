"""A look inside the ball, where searches that make for its boundary never stop."""

import math

import torch
from torch import Tensor

from phaseguard.accel import Net
from phaseguard.attacks.pool import Hunt, Slots, keep_better, run_pool
from phaseguard.randomness import Noise
from phaseguard.threat import Threat, per_example


def search_rays(
    net: Net,
    hunt: Hunt,
    images: Tensor,
    threat: Threat,
    *,
    queries: int,
    noise: Noise,
    batch_size: int,
) -> None:
    """Try points ever further out, in turn towards the worst point so far and at random."""

    def begin(jobs: Tensor) -> Slots:
        x = hunt.pixels(images[jobs])
        worst = hunt.points[images[jobs].cpu()].to(x)
        margins = hunt.margins.new_full((len(jobs),), math.inf)
        state = {"clean": x, "way": worst - x, "point": x.clone(), "margin": margins}
        return state | {"query": torch.zeros_like(jobs)}

    def advance(slots: Slots) -> Tensor:
        x, query = slots["clean"], slots["query"]
        random = noise.normal("rays", x.shape).to(x)
        way = threat.direction(slots["way"].where(per_example(query % 2 == 0, x), random))
        # Jittered, so that no period of the model can hide between the points.
        reach = (query + noise.uniform("rays", (len(x),)).to(x)) / queries
        candidate = threat.clip(x + threat.eps * per_example(reach, x) * way)
        keep_better(slots, candidate, hunt.score(slots["image"], net.logits(candidate)))
        slots["query"] += 1
        return slots["query"] >= queries

    run_pool(hunt, images, batch_size, begin, advance, lambda rows, slots: None)
