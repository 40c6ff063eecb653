import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import phaseguard as pg

HEADER = ["epoch", "train_loss", "test_acc", "test_fgsm_acc", "test_pgd_acc"]
ROWS = [
    [1, 1.9, 0.5, 0.35, 0.31],
    [2, 1.6, 0.7, 0.46, 0.415],
    [3, 1.4, 0.75, 0.5, 0.44],
    [4, 0.6, 0.72, 0.8, 0.012],
    [5, 0.4, 0.74, 0.85, 0.0],
]


def table(header=HEADER, rows=ROWS, separator=",", spell=str):
    lines = [header, *([str(a), spell(b), *map(spell, rest)] for a, b, *rest in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)


@pytest.fixture(scope="module")
def diagnose(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log.txt"

    def run(text, **options):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return pg.diagnose(path, **options).to_dict()

    return run


def essence(result):
    figures = (result[which]["strong"] for which in ("peak", "last"))
    return result["verdict"], result["onset"], *(round(share, 6) for share in figures)


RIGHT = ("catastrophic-overfitting", 4, 0.44, 0)
SPARSE = "epoch,train_loss,val_fgsm,val_pgd\n" + "".join(
    f"{e},{loss},,\n{e},,{weak},{strong}\n" for e, loss, _, weak, strong in ROWS
)


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table().replace("\n", "\r\n").encode("utf-8-sig"),
        table().replace("\n", "\r"),
        "Run 7, CIFAR-10\n\n# lr 0.2\n" + table().replace("\n", "\n,,,,\n\n"),
        "sep=;\n" + table(separator=";", spell=lambda x: str(x).replace(".", ",")),
        table(separator="   ", spell=lambda x: f"{100 * x:.1f}"),
        table(
            ["Epoch", "Train Loss", "Clean (%)", "FGSM Acc", "PGD-20 Acc"],
            spell=lambda x: f"{x:.1%}",
        ),
        table(["epoch", "loss", "err", "fgsmErr", "robustErr"], spell=lambda x: f"{1 - x:.3f}"),
        table(rows=ROWS[:2]) + table(rows=ROWS[2:]),
        table(rows=ROWS[::-1]),
        SPARSE,
        table().replace("\n", "\n-,-,share,share,share\n", 1),
        "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n\n" for row in ROWS),
        json.dumps([{"epoch": r[0], "val": {"fgsm": r[3], "pgd": r[4]}} for r in ROWS], indent=1),
        table(["epoch", "train_loss", "test_acc", "train_robust_acc", "test_robust_acc"]),
    ],
)
def test_logs_as_people_save_them(diagnose, text):
    assert essence(diagnose(text)) == RIGHT


@given(
    st.sampled_from([",", ";", "\t", "|", ", ", " ; "]), st.permutations(range(5)), st.booleans()
)
def test_separators_order_and_quotes_do_not_matter(diagnose, separator, order, quoted):
    lines = ([f'"{row[i]}"' if quoted else str(row[i]) for i in order] for row in [HEADER, *ROWS])
    assert essence(diagnose("\n".join(map(separator.join, lines)))) == RIGHT


MIXED = table(rows=[[*row[:3], 100 * row[3], row[4]] for row in ROWS])
TWO_ATTACKS = table(["epoch", "train_loss", "test_aa", "test_fgsm", "test_pgd"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MIXED, "'test_fgsm_acc' is in percent, but .* never exceeds 1"),
        (TWO_ATTACKS, "'test_aa', 'test_pgd' could be .* --column strong=NAME"),
        (table(list("abcde")), "None of the columns"),
        (table(rows=[*ROWS, [2, 1, 0.1, 0.1, 0.1]]), "Line 7 .* several runs"),
        (table().replace("0.415", "high"), "Line 3: 'high' in the column 'test_pgd_acc'"),
        (table().replace("0.415", "41.5%"), "Only some cells"),
        (table(spell=lambda x: str(1000 * x)), "is no accuracy"),
        (table(spell=lambda x: str(x).replace(".", ",")), "decimal marks"),
        (table().encode("utf-16"), "not UTF-8"),
        ('{"epoch": 1, "pgd": 0.4}\n{"epoch": 2, "pg', "Line 2 is not JSON"),
        ("\n\n", "empty"),
        ("1,2\n3,4\n", "no header"),
    ],
)
def test_what_is_ambiguous_is_named(diagnose, text, message):
    with pytest.raises(pg.InputError, match=message):
        diagnose(text)


@pytest.mark.parametrize(
    ("steps", "onset"),
    [
        ("500 1.000 1.500 2.000 2.500", 2000),
        ("500 1,000 1,500 2,000 2,500", 2000),
        ("1.000 2.000 3.000 4.000 5.000", 4),
    ],
)
def test_steps_with_grouped_thousands(diagnose, steps, onset):
    rows = [[step, *row[1:]] for step, row in zip(steps.split(), ROWS, strict=True)]
    assert diagnose(table(rows=rows, separator=";"))["onset"] == onset


def test_options_settle_it(diagnose):
    assert essence(diagnose(MIXED, scale="mixed")) == RIGHT
    assert essence(diagnose(TWO_ATTACKS, columns={"strong": "TEST_PGD"})) == RIGHT
    assert diagnose(table(), beta=0.15, eta=0.005)["onset"] == 5


def test_the_other_kinds(diagnose):
    lost = table(rows=[*ROWS[:3], [4, "nan", 0.1, 0.1, 0.1], [5, "nan", 0.1, 0.1, 0.1]])
    assert essence(diagnose(lost))[:2] == ("diverged", 4)
    stuck = table(rows=[[n, 2.2, 0.196, 0.196, 0.196] for n in range(1, 5)])
    assert diagnose(stuck)["verdict"] == "constant-predictor"
    assert diagnose(table(rows=ROWS[:3]))["verdict"] == "healthy"
    decays = "".join(f"{n},{50 + n},{56 - abs(n - 10) / 3:.2f}\n" for n in range(31))
    assert essence(diagnose("epoch,train_robust_acc,val_robust_acc\n" + decays))[:2] == (
        "robust-overfitting",
        10,
    )


@pytest.mark.parametrize(
    ("train", "robust", "kind"),
    [
        ("50 53 55 90 95", "30 40 46 15 13", "undetermined"),
        ("50 55 65 80 86", "48 50 56 48 44", "robust-overfitting"),
        ("50 55 60 nan nan", "30 40 46 nan nan", "diverged"),
        ("50 55 60 62 63", "nan 40 nan 46 nan", "healthy"),
        ("70 80 85 88 89", "0 0 0 0 0", "undetermined"),
    ],
)
def test_short_logs_without_fgsm(diagnose, train, robust, kind):
    rows = enumerate(zip(train.split(), robust.split(), strict=True))
    text = "epoch,train_acc,pgd_acc\n" + "".join(f"{n},{a},{b}\n" for n, (a, b) in rows)
    assert diagnose(text)["verdict"] == kind


def test_from_the_command_line(cli, tmp_path):
    (tmp_path / "log.csv").write_text(TWO_ATTACKS)
    assert "--column strong=NAME" in cli("diagnose log.csv", 2)
    said = cli("diagnose log.csv --column strong=test_pgd")
    assert "It began at epoch 4." in said and "Next: phaseguard train" in said


def test_a_run_s_own_metrics_are_a_log(cli):
    run = cli("train --data set.npz --model small-cnn --eps 0.05 --epochs 6 --batch-size 16 --json")
    assert (
        cli(f"diagnose {run['out']}/metrics.jsonl --json")["columns"]["strong"]
        == "val_pgd_accuracy"
    )
