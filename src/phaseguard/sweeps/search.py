"""The search for the budget at which half of the runs collapse."""

from collections.abc import Callable, Sequence

from phaseguard.sweeps.posterior import Posterior
from phaseguard.threat import format_eps

LEAST_ROUNDS = 3

Trial = Callable[[Sequence[float], int], Sequence[bool | None]]
"""Trains a run at each budget, the first of them the search's n-th, and says which collapsed."""


def search(
    trial: Trial, low: float, high: float, *, tolerance: float, max_runs: int, at_once: int = 1
) -> Posterior:
    posterior, at_once = Posterior(low, high), max(1, min(at_once, max_runs // LEAST_ROUNDS))
    while (done := len(posterior.outcomes)) < max_runs and not posterior.is_settled(tolerance):
        budgets = [
            float(f"{eps:.6g}") for eps in posterior.next_budgets(min(at_once, max_runs - done))
        ]
        posterior.outcomes += zip(budgets, trial(budgets, done), strict=True)
    return posterior


def finding(posterior: Posterior, tolerance: float) -> str:
    collapsed, safe, void = (posterior.budgets_with(outcome) for outcome in (True, False, None))
    if posterior.is_bracketed():
        low, middle, high = (f"{eps:.4g}" for eps in posterior.quantiles(0.05, 0.5, 0.95))
        said = f"Half of the runs collapse at ε = {middle} (90% interval {low} to {high})."
        if not posterior.is_settled(tolerance):
            said += f" That is wider than the tolerance of {tolerance:.3g}; raise max_runs."
    elif not (collapsed or safe):
        return "Every run diverged or failed to learn, so none says anything about collapse."
    elif not collapsed:
        said = f"No run collapsed, up to ε = {format_eps(max(safe))}."
    elif not safe:
        said = f"Every run collapsed, down to ε = {format_eps(min(collapsed))}."
    elif posterior.quantiles(0.5)[0] > posterior.high:
        said = f"Fewer than half of the runs collapse even at ε = {format_eps(posterior.high)}."
    else:
        said = f"Most runs collapse even at ε = {format_eps(posterior.low)}."
    if void:
        said += (
            f" Left out: {len(void)} that diverged or failed to learn, from "
            f"ε = {format_eps(min(void))} up."
        )
    return said
