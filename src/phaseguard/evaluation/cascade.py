"""The default attack: ever longer searches, each only where it could change the answer.

Distances are gaps between logits over what an attack can do to such gaps, so no rule depends on
the logits' scale. Where gradients are sound, longer searches gain next to nothing and the cascade
ends early. Where they mislead, it spreads by itself.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from phaseguard.attacks.rays import search_rays
from phaseguard.attacks.squares import search_squares
from phaseguard.attacks.targeted import close_gaps
from phaseguard.evaluation.campaign import Campaign
from phaseguard.evaluation.subject import MAX_TARGETS
from phaseguard.evaluation.widening import Round, widen


class Search(NamedTuple):
    steps: int
    first_step: float
    start: Literal["clean", "random", "bright", "corner", "best"]
    softness: float = 0.0

    def __str__(self) -> str:
        kind = "softened gradient" if self.softness else "gradient"
        return f"{kind}, {self.steps} steps from {self.start}"


_SURVEY = Search(2, 1, "clean")
_SECOND_LOOK = Search(8, 2, "random")
_SOFTENED = Search(20, 1.5, "clean", softness=0.3)
_LADDER = (_SOFTENED, Search(25, 0.5, "bright"), Search(50, 2, "random"))
_POLISH = Search(25, 0.5, "best")
_RESTARTS = (Search(80, 2, "random", softness=0.3), Search(40, 1, "corner"), _POLISH)
_MAX_RESTARTS = 6
_QUERIES = (200, 1000, 5000, 5000)
_RAY_QUERIES = 20
_PROMISING_GAIN, _TOLERATED_LEAD = 0.01, 0.25

_FIRST_WAVE_SHARE, _FIRST_WAVE_LEAST = 0.04, 20
_PAIRS_PER_IMAGE = 3
_BATCHES_OF_SQUARES = 4
_TOLERATED_BLIND_SHARE, _TOLERATED_MASKED_SHARE = 0.002, 0.01


def cascade(campaign: Campaign) -> None:
    _Cascade(campaign).run()


class _Cascade:
    def __init__(self, campaign: Campaign) -> None:
        self.campaign, self.hunt, self.subject = campaign, campaign.hunt, campaign.subject
        self.gaps = self.subject.gaps.clone()
        """The lowest gap reached for each image and target."""
        self.credit = torch.zeros_like(self.gaps)
        """How much closer a pair might be, had it been given the searches that it missed."""
        self.blind = torch.ones_like(self.gaps).bool()
        """Whether a pair has shown no gradient yet."""
        self.scale = torch.ones_like(self.hunt.margins)
        """For each image, how far an attack can move its gaps."""
        # The budgets of a curve share the least wave, as they share the images.
        least = _FIRST_WAVE_LEAST * max(0.3, campaign.standing / int(self.subject.correct.sum()))
        self.first_wave = math.ceil(max(least, _FIRST_WAVE_SHARE * campaign.standing))
        self.missed_by_gradients = 0
        self.black_box_lead = 0.0

    def run(self) -> None:
        campaign = self.campaign
        self.survey()
        self.gradient_round(_SECOND_LOOK)
        self.revisit_blind_pairs()
        standing, campaign.done = campaign.standing, 0.5
        reach = max(self.gradient_round(search) for search in _LADDER)
        if campaign.standing < standing:
            campaign.done = 0.7
            self.restart(reach)
        self.search_without_gradients()
        self.look_inside()
        self.report_doubts()

    def revisit_blind_pairs(self) -> None:
        """Units that are off explain many zero gradients, and softening sees through those."""
        with self.campaign.stage("zero gradients", lambda: len(images.unique())):
            images, ranks = (self.blind & self.campaign.alive[:, None]).nonzero().unbind(1)
            self.attack_pairs(images, ranks, _SOFTENED._replace(steps=_SECOND_LOOK.steps))

    def restart(self, reach: float) -> None:
        for _ in range(_MAX_RESTARTS):
            standing = self.campaign.standing
            reach = max(self.gradient_round(search, 2 * reach) for search in _RESTARTS)
            if self.campaign.standing == standing:
                break

    def survey(self) -> None:
        """A short search towards every target: a far class can be the easiest to reach."""
        campaign, targets = self.campaign, self.gaps.shape[1]
        with campaign.stage("survey"):
            for rank in range(targets):
                campaign.done = 0.4 * rank / targets
                images = campaign.survivors()
                self.attack_pairs(images, torch.full_like(images, rank), _SURVEY)

    def update_scale(self) -> None:
        """At least the typical gain, since an image that hides its gradients shows none."""
        gains = (self.subject.gaps - self.gaps).amax(1)
        typical = gains[self.campaign.wanted].median().nan_to_num()
        least = 1e-6 * self.subject.sizes + torch.finfo(gains.dtype).tiny
        self.scale = gains.maximum(typical).maximum(least)

    def attack_pairs(
        self, images: Tensor, ranks: Tensor, search: Search, starts: Tensor | None = None
    ) -> Tensor:
        threat, noise = self.campaign.threat, self.campaign.noise

        def start(jobs: Tensor, x: Tensor) -> Tensor:
            if starts is not None:
                return starts[jobs]
            if search.start == "best":
                return self.hunt.points[images[jobs].cpu()].to(x)
            if search.start == "random":
                return x + threat.sample(x, threat.eps, noise, "start")
            if search.start == "corner":
                return x + threat.eps * threat.direction(threat.sample(x, 1, noise, "start"))
            return x + threat.eps if search.start == "bright" else x

        reached = close_gaps(
            self.subject.net,
            self.hunt,
            images,
            self.subject.targets[images, ranks],
            threat,
            steps=search.steps,
            first_step=search.first_step,
            softness=search.softness,
            start=start,
            batch_size=self.subject.batch_size,
        )
        pairs = images, ranks
        self.blind[pairs] &= reached.blind
        self.gaps[pairs] = self.gaps[pairs].minimum(reached.lowest)
        return reached.lowest

    def gradient_round(self, search: Search, reach: float = math.inf) -> float:
        """Run one search on the pairs within reach, and return the reach that it showed."""
        self.update_scale()
        targets = self.gaps.shape[1]

        def attack(pairs: Tensor) -> Tensor:
            images = pairs // targets
            return self.attack_pairs(images, pairs % targets, search) / self.scale[images]

        outcome = self.spread(
            str(search), self.gaps / self.scale[:, None], self.credit, attack, reach
        )
        missed = self.credit + max(outcome.usual_gain, 0)
        self.credit = missed.masked_fill(outcome.attacked.view_as(missed), 0)
        return outcome.reach

    def search_without_gradients(self) -> None:
        """Longer searches follow while the last one broke an image or beat the gradients."""
        campaign, reach = self.campaign, math.inf
        for number, queries in enumerate(_QUERIES):
            campaign.done = 0.8 + 0.2 * number / len(_QUERIES)
            standing, previous_margins = campaign.standing, self.hunt.margins.clone()
            distances = (self.hunt.margins / self.scale)[:, None]

            def attack(images: Tensor, queries: int = queries) -> Tensor:
                chunks = images.split(_BATCHES_OF_SQUARES * self.subject.batch_size)
                lowest = torch.cat([self.squares_then_gradients(each, queries) for each in chunks])
                return lowest / self.scale[images]

            name = f"black-box, {queries} queries"
            outcome = self.spread(name, distances, torch.zeros_like(distances), attack, reach)
            reach = 2 * outcome.reach
            self.record_gradient_misses(previous_margins)
            promising = queries < _QUERIES[-1] and outcome.usual_gain > _PROMISING_GAIN
            self.black_box_lead = max(self.black_box_lead, outcome.usual_gain)
            if campaign.standing < standing:
                self.restart(outcome.reach)
            elif not promising:
                break

    def look_inside(self) -> None:
        """A model can be right on the whole boundary of the ball, and wrong within it."""
        campaign, subject = self.campaign, self.subject
        previous_margins = self.hunt.margins.clone()

        def attack(images: Tensor) -> Tensor:
            options = {"queries": _RAY_QUERIES, "batch_size": subject.batch_size}
            search_rays(
                subject.net, self.hunt, images, campaign.threat, noise=campaign.noise, **options
            )
            return (self.hunt.margins / self.scale)[images]

        distances = (self.hunt.margins / self.scale)[:, None]
        self.spread("inside the ball", distances, torch.zeros_like(distances), attack)
        self.record_gradient_misses(previous_margins)

    def record_gradient_misses(self, previous_margins: Tensor) -> None:
        """Count sign changes: a margin in [-tolerance, 0) is active, but already misclassified."""
        self.missed_by_gradients += int(((previous_margins >= 0) & (self.hunt.margins < 0)).sum())

    def squares_then_gradients(self, images: Tensor, queries: int) -> Tensor:
        """Random search finds another valley, and gradients then find its floor much faster."""
        campaign, subject = self.campaign, self.subject
        lowest, points = search_squares(
            subject.net,
            self.hunt,
            images,
            campaign.threat,
            queries=queries,
            noise=campaign.noise,
            batch_size=subject.batch_size,
        )
        logits = torch.cat([subject.net.logits(each) for each in points.split(subject.batch_size)])
        ranks = logits.gather(1, subject.targets[images, :MAX_TARGETS]).argmax(1)
        return lowest.minimum(self.attack_pairs(images, ranks, _POLISH, starts=points))

    def spread(
        self,
        name: str,
        distances: Tensor,
        credit: Tensor,
        attack: Callable[[Tensor], Tensor],
        reach: float = math.inf,
    ) -> Round:
        """One stage, over a row of candidates for each image."""
        campaign = self.campaign
        with campaign.stage(name, lambda: int(outcome.attacked.view_as(distances).any(1).sum())):
            outcome = widen(
                distances.flatten(),
                credit.flatten(),
                attack,
                lambda candidates: campaign.alive[candidates // distances.shape[1]],
                first_wave=self.first_wave * min(_PAIRS_PER_IMAGE, distances.shape[1]),
                reach=reach,
            )
        return outcome

    def report_doubts(self) -> None:
        campaign, samples = self.campaign, len(self.gaps)
        blind = int((self.blind.any(1) & campaign.alive).sum())
        if blind > _TOLERATED_BLIND_SHARE * samples:
            campaign.reasons.append(
                f"The gradient was zero on {blind} surviving images. The model has a "
                "non-differentiable or saturated step, or ignores its input."
            )
        if spoilt := int(self.hunt.saw_nan[:, 1].sum()):
            campaign.reasons.append(f"The gradient held NaN for {spoilt} images.")
        if self.missed_by_gradients > max(1, _TOLERATED_MASKED_SHARE * samples):
            campaign.reasons.append(
                f"The model masks its gradients: black-box search broke "
                f"{self.missed_by_gradients} images that gradient search had missed."
            )
        elif self.black_box_lead > _TOLERATED_LEAD:
            campaign.reasons.append(
                "The model masks its gradients: black-box search got much closer to breaking "
                "its images than gradient search did."
            )
