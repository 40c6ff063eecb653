import random
import shlex

import pytest
import torch
from helpers import quick
from hypothesis import given
from hypothesis import strategies as st

import phaseguard as pg
from phaseguard.monitoring import Closing, CollapseRule, Course, Reading, Verdict, judge
from phaseguard.monitoring.remedies import Setup, with_next_step
from phaseguard.threat import Threat

LABELS = torch.arange(1000) % 10
COLLAPSE, DECAY = "catastrophic-overfitting", "robust-overfitting"


def evaluation(robust, clean=0.9, predictions=None, reasons=()):
    place = torch.arange(1000) / 1000
    if predictions is None:
        predictions = torch.where(place < clean, LABELS, (LABELS + 1) % 10)
    held = (place < robust) & (predictions == LABELS)
    return pg.Evaluation(Threat(0.1), "cascade", LABELS, predictions, held, LABELS, (), reasons)


@pytest.mark.parametrize(
    ("best", "final", "fgsm", "attacked", "kind"),
    [
        (evaluation(0.5), evaluation(0.495), 0.56, True, "healthy"),
        (evaluation(0.4), evaluation(0.0), 0.8, True, COLLAPSE),
        (evaluation(0.0), evaluation(0.0), 0.3, False, "healthy"),
        (evaluation(0.4), evaluation(0.4), 0.88, True, COLLAPSE),
        (evaluation(0.21), evaluation(0.21), 0.38, True, "healthy"),
        (evaluation(0.56), evaluation(0.49), 0.58, True, DECAY),
        (evaluation(0.56), evaluation(0.49), 0.64, True, "undetermined"),
        (evaluation(0.3), evaluation(1, predictions=LABELS * 0), 0.1, True, "constant-predictor"),
        (evaluation(0.5), evaluation(0.5, reasons=("It is random.",)), 0.55, True, "undetermined"),
        (evaluation(0.1, 0.11), evaluation(0.1, 0.11), 0.1, True, "undetermined"),
    ],
)
def test_the_closing_evaluation_has_the_last_word(best, final, fgsm, attacked, kind):
    readings = [Reading(10, 1000, 0.6, 0.63, train=0.5), Reading(20, 1000, fgsm, fgsm, train=0.8)]
    verdict = judge(
        Course(readings, 0.1, attacked=attacked), Closing(final, fgsm, "FGSM", best, 10)
    )
    assert verdict.kind == kind
    assert ("probes during training did not show it" in verdict.evidence) == (kind == COLLAPSE)


def test_a_false_alarm_is_overruled_and_mentioned():
    course = Course([Reading(10, 1000, 0.1, 0.8)], 0.1)
    verdict = judge(course, Closing(evaluation(0.7), 0.8))
    assert (judge(course).kind, verdict.kind) == (COLLAPSE, "healthy")
    assert "collapse at step 10" in verdict.evidence


def course(strong, weak=None, chance=0.1, images=1000, **more):
    weak = weak or [share * 1.1 for share in strong]
    pairs = enumerate(zip(strong, weak, strict=True), 1)
    readings = [Reading(100 * n, images, s, w, train=0.3 + n / 500) for n, (s, w) in pairs]
    return Course(readings, chance, **more)


def test_a_collapse_is_dated_by_the_first_sign_after_the_last_sound_reading():
    strong, weak = [0.3, 0.4, 0.42, 0.02, 0.0], [0.35, 0.46, 0.5, 0.7, 0.8]
    assert judge(course(strong, weak)).onset == 400
    assert judge(course(strong, weak, turns=[150, 330, 360, 420])).onset == 330
    assert judge(course([*strong, 0.44], [*weak, 0.5])).kind == "healthy"


def test_thresholds_follow_the_peak_and_chance():
    dies = course([0.08, 0.15, 0.15, 0.005], [0.1, 0.17, 0.18, 0.1], chance=0.01)
    assert (judge(dies).kind, judge(dies).onset) == (COLLAPSE, 400)
    assert judge(course([0.02, 0.03, 0.03], [0.04, 0.06, 0.07], chance=0.01)).kind == "healthy"


@pytest.mark.parametrize(("train", "kind"), [(0.96, COLLAPSE), (0.08, "undetermined")])
def test_no_robustness_at_all_is_never_healthy(train, kind):
    seen = Course([Reading(310, 256, 0.0, 0.004, 0.875, train)], 0.1)
    for verdict in (judge(seen), judge(seen, Closing(evaluation(0.0), 0.004))):
        assert verdict.kind == kind
        assert ("96% under attack in training" in verdict.evidence) == (kind == COLLAPSE)


def test_a_few_images_prove_nothing():
    assert judge(course([0.5], [0.875], images=8)).kind == "healthy"
    assert judge(course([0.5], [0.875], images=800)).kind == COLLAPSE


def test_a_majority_class_predictor_is_neither_kind_of_overfitting():
    readings = [Reading(n, 1000, 0.23, 0.23, 0.23, constant=n > 1) for n in (1, 2, 3)]
    verdict = judge(Course(readings, 0.23))
    assert (verdict.kind, verdict.onset) == ("constant-predictor", 2) and "Warm" in verdict.advice


def test_a_decay_after_a_drop_of_the_rate_is_reported_with_its_interval():
    noise = random.Random(0)
    trend = [0.48] * 100 + [0.56 - 0.07 * n / 99 for n in range(100)]
    verdict = judge(course([share + noise.gauss(0, 0.005) for share in trend]))
    assert verdict.kind == DECAY and 10_000 < verdict.onset < 11_500
    assert "95% interval" in verdict.evidence


@pytest.mark.parametrize(("epochs", "spread"), [(10, 0.01), (30, 0.02), (200, 0.01), (200, 0.03)])
def test_flat_and_noisy_curves_are_left_alone(epochs, spread):
    noise = random.Random(1)
    curves = ([noise.gauss(0.5, spread) for _ in range(epochs)] for _ in range(60))
    assert sum(judge(course(curve)).kind != "healthy" for curve in curves) <= 3


shares = st.integers(0, 100)


@given(shares, shares, shares, shares)
def test_definition_2_1(weak, strong, beta, eta):
    rule = CollapseRule(beta=beta / 100, eta=eta / 100)
    holds = rule.holds(Reading(0, 100, strong / 100, weak / 100), chance=0.1)
    assert holds == (weak >= 100 - beta and strong <= eta)


@given(shares, shares, shares)
def test_less_robustness_never_clears_a_collapse(weak, first, second):
    lower, higher = (
        CollapseRule().holds(Reading(0, 500, strong / 100, weak / 100), chance=0.1, peak=0.4)
        for strong in sorted((first, second))
    )
    assert lower >= higher


@pytest.mark.parametrize(
    ("kind", "name", "ending"),
    [
        (COLLAPSE, "fgsm", "--train-size 500 --epochs 8 --method auto"),
        (COLLAPSE, "auto", "--epochs 8 --method pgd --protocol cyclic"),
        ("constant-predictor", "fgsm", "--steps 2 --no-clip --train-size 500 --eps-warmup 0.5"),
        ("diverged", "fgsm", "--max-gradient-norm 1 --lr 0.05"),
    ],
)
def test_the_next_step_is_a_command(kind, name, ending):
    settings = {"model": "small-cnn", "data": "my data; rm x", "eps": "8/255", "steps": 2}
    settings |= {"clip": False, "train_size": 500}
    setup = Setup(settings, {"name": name, "epochs": 8, "lr": 0.2, "eps_warmup": 0})
    command = with_next_step(Verdict(kind, ""), setup).next_step
    assert command.endswith(ending) and shlex.split(command)[4:6] == ["--data", "my data; rm x"]


@pytest.mark.parametrize(
    ("kind", "ending"),
    [(COLLAPSE, "4 --method pgd --protocol cyclic"), ("robust-overfitting", "minutes 2.0")],
)
def test_the_next_step_of_a_timed_run_has_no_epochs(kind, ending):
    settings = {"model": "small-cnn", "data": "mnist", "eps": 0.3, "train_minutes": 4}
    setup = Setup(settings, {"name": "auto", "epochs": 8})
    assert with_next_step(Verdict(kind, ""), setup).next_step.endswith(ending)


def test_a_pasted_command_cures_the_run(cli):
    train = "train --data set.npz --model small-cnn --eps 0.05 --batch-size 16 --epochs 4"
    failed = cli(f"{train} --method fgsm --optimizer adam --no-normalise --lr 1e30 --json")
    assert failed["verdict"] == "diverged"
    command = failed["next_step"].removeprefix("phaseguard ").replace("2.5e+29", "0.01")
    assert cli(f"{command} --json")["verdict"] == "healthy"


def test_a_run_on_python_objects_gets_python():
    line = quick(lr=1e30).verdict.next_step
    assert line.startswith("pg.train(model=model, data=data, eps='0.05', method='rs-fgsm'")
    compile(line, "next step", "eval")
