"""`diagnose`: the verdict on a run folder, on a bare model, or on another trainer's log."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from phaseguard.closing import weak_accuracies
from phaseguard.data import Split
from phaseguard.errors import InputError, unknown
from phaseguard.evaluation import evaluate
from phaseguard.methods import NoAttack, SignedGradient
from phaseguard.monitoring import Closing, CollapseRule, Course, Reading, Verdict, judge
from phaseguard.monitoring.columns import ROLES, Scale, course_of, names_an_attack
from phaseguard.monitoring.logs import read_rows
from phaseguard.monitoring.remedies import Setup, with_next_step
from phaseguard.monitoring.verdict import collapse_verdict
from phaseguard.runs import Record
from phaseguard.threat import UNIT, Bounds, Threat
from phaseguard.validated import Count, NonNegative, Positive, Share, validated

_PLACEHOLDERS = Setup({"model": "MODEL", "data": "DATA", "eps": "EPS"})


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    figures: dict[str, Any] = field(repr=False)
    """What it rests on: evaluations as `best` and `final`, or a log's `columns` and readings."""

    def to_dict(self) -> dict[str, Any]:
        return self.verdict.to_dict() | self.figures


def diagnose(
    source: str | Path | nn.Module,
    *images_labels_eps: Any,
    beta: float | None = None,
    eta: float | None = None,
    **options: Any,
) -> Diagnosis:
    """Say what went wrong: `diagnose(folder)`, `diagnose(log)` or `diagnose(model, x, y, eps)`.

    With `beta` and `eta`, collapse is judged by Definition 2.1 of the CO paper. For a model, the
    options are `norm`, `bounds`, `seed`, `progress`, and its training attack's `steps`,
    `step_size` and `start_radius`. For a log they are `columns`, `scale`, `images` and `chance`.
    """
    rule = CollapseRule(beta=beta, eta=eta)
    if isinstance(source, nn.Module):
        given = dict(zip(("x", "y", "eps"), images_labels_eps, strict=False))
        return of_model(source, rule, ModelOptions(**given, **options))
    if images_labels_eps or not isinstance(source, str | Path):
        raise InputError("Give a run folder, a log, or a model with its images, labels and eps.")
    path = Path(source).expanduser()
    if not path.is_dir():
        return _of_log(path, rule, _LogOptions(**options))
    for name in options:
        raise InputError(f"{name} does not apply to a run folder.")
    return _of_run(Record.read(path), rule)


@validated
class ModelOptions:
    x: Any
    y: Any
    eps: Any
    norm: Any = "linf"
    bounds: Bounds | None = UNIT
    steps: Count = 1
    step_size: Positive | None = None
    start_radius: NonNegative = 0
    seed: int = 0
    progress: bool = True


def of_model(
    model: nn.Module,
    rule: CollapseRule,
    given: ModelOptions,
    names: Mapping[str, Any] | None = None,
) -> Diagnosis:
    """`names` holds what the command line called the model and the data."""
    threat = Threat.parse(given.eps, given.norm, given.bounds)
    split = Split.as_given(given.x, given.y, threat.bounds)
    options = asdict(threat) | {"seed": given.seed, "progress": given.progress}
    evaluation = evaluate(model, split.images, split.labels, **options)
    size = given.step_size or 1 / given.steps
    attack = SignedGradient(steps=given.steps, step_size=size, start_radius=given.start_radius)
    weak = weak_accuracies(model, split, threat, attack)
    name = "FGSM" if attack == SignedGradient() else "its training attack"
    verdict = judge(Course(rule=rule), Closing(evaluation, weak["training"], name))
    if (evaluation.predictions < 0).all():
        verdict = Verdict(
            "diverged", "The logits are NaN for every image.", "Lower the learning rate."
        )
    if verdict.kind == "healthy":
        evidence = "No collapse was seen. One checkpoint cannot show robust overfitting."
        verdict = replace(verdict, evidence=evidence)
    elif verdict.kind != "undetermined":
        verdict = replace(verdict, evidence=f"{verdict.evidence} One checkpoint cannot date it.")
    figures = {"final": evaluation.to_dict(), "weak": weak, "class_names": []}
    return Diagnosis(with_next_step(verdict, Setup.of_threat(threat, **names or {})), figures)


@validated
class _LogOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    scale: Scale | None = None
    images: Count = 1000
    chance: Share = 0.1


def _of_log(path: Path, rule: CollapseRule, given: _LogOptions) -> Diagnosis:
    for role in set(given.columns) - set(ROLES):
        raise unknown("role for a column:", role, ROLES)
    assumed: dict[str, Any] = {"images": given.images, "chance": given.chance}
    course, columns = course_of(
        read_rows(path), given.columns, scale=given.scale, rule=rule, **assumed
    )
    if rule.is_definition and "weak" not in columns:
        raise InputError("beta needs the weak attack's accuracy. Name it with --column weak=NAME.")
    if "weak" not in columns:
        course = _with_training_as_weak(course, names_an_attack(columns.get("train", "")))
    verdict = judge(course)
    figures: dict[str, Any] = {"unit": course.unit, "columns": columns, **assumed}
    if series := course.series:
        top = max(series, key=lambda reading: reading.strong)
        figures |= {"peak": asdict(top), "last": asdict(series[-1])}
    return Diagnosis(with_next_step(verdict, _PLACEHOLDERS), figures)


def _with_training_as_weak(course: Course, attacked: bool) -> Course:
    """Most logs lack FGSM. Training accuracy stands in, but only once robustness is all but gone,
    since a smaller gap between the two is ordinary overfitting. A run that was never robust is
    taken for standard training, unless the column says that it was `attacked`."""
    peak, readings = 0.0, []
    for reading in course.readings:
        peak = max(peak, reading.strong)
        gone = reading.strong < max(peak, course.chance) / 4 and (attacked or peak > course.chance)
        readings.append(replace(reading, weak=reading.train) if gone else reading)
    return replace(course, readings=readings, weak_attack="its training attack")


def _of_run(record: Record, rule: CollapseRule) -> Diagnosis:
    monitor, result = record.monitor, record.result
    attacked = record.method["perturbation"]["kind"] != NoAttack.__name__
    course = Course.from_record(monitor, attacked=attacked, rule=rule)
    figures = {
        "class_names": record.config["class_names"],
        "interventions": monitor["interventions"],
    }
    if result is None:
        verdict = judge(course)
        verdict = replace(verdict, evidence=f"The run is unfinished. {verdict.evidence}")
    else:
        figures |= record.checkpoints()
        figures["weak"] = result.get("weak")
        verdict = Verdict(**result["verdict"])
        if rule.is_definition and verdict.kind not in ("diverged", "constant-predictor"):
            verdict = _by_definition(verdict, result, course)
    setup = Setup(record.config["settings"], record.method, str(record.path))
    return Diagnosis(with_next_step(verdict, setup), figures)


def _by_definition(usual: Verdict, result: dict[str, Any], course: Course) -> Verdict:
    final = result["final"]["evaluation"]
    # Format 1 kept only FGSM's accuracy on the validation images.
    weak = result["weak"]["training"] if "weak" in result else course.series[-1].weak
    now = Reading(0, final["samples"], final["robust_accuracy"], weak)
    if course.rule.holds(now, course.chance):
        return collapse_verdict(course, now, "its training attack", course.chance)
    if usual.kind != "catastrophic-overfitting":
        return usual
    return Verdict(
        "undetermined",
        f"{weak:.0%} under the training attack and {now.strong:.0%} robust do not meet Definition "
        f"2.1 with β = {course.rule.beta:g} and η = {course.rule.eta:g}, but the default rule "
        "finds a collapse.",
    )
