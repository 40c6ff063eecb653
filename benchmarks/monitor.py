"""How often the monitor names a collapse before the closing evaluation, and how early.

It trains small-cnn on 4,000 MNIST digits with four cheap attacks at four budgets, and also counts
the finished runs of named methods in the folders given with --also. The closing evaluation says
which runs collapsed. The command resumes.
"""

from pathlib import Path
from statistics import median

from batch import parser_for, run_all
from reporting import hardware, print_table

from phaseguard.monitoring import Course, judge
from phaseguard.runs import Record

COLLAPSE = "catastrophic-overfitting"
METHODS = {
    "fgsm": {"method": "fgsm"},
    "fgsm-cosine": {"method": "fgsm", "schedule": "cosine", "lr": 0.1},
    "rs-fgsm": {"method": "rs-fgsm"},
    "two-steps": {"method": "fgsm", "steps": 2, "step_size": 0.5},
}
SHARED = {"model": "small-cnn", "data": "mnist", "epochs": 10, "train_size": 4000, "test_size": 500}


def main() -> None:
    parser = parser_for(__doc__, "monitor")
    parser.add_argument("--seeds", nargs="*", type=int, default=[4, 5])
    parser.add_argument("--also", nargs="*", type=Path, default=[])
    options = parser.parse_args()
    jobs = {
        (name, eps, seed): SHARED | settings | {"eps": eps, "seed": seed}
        for seed in options.seeds
        for name, settings in METHODS.items()
        for eps in (0.15, 0.2, 0.25, 0.3)
    }
    runs = list(run_all(jobs, options).values())
    runs += [
        Record.read(each.parent) for folder in options.also for each in folder.glob("*/result.json")
    ]
    runs = [run for run in runs if run.method["name"] != "auto"]

    def row(data: str, kind: str) -> list[object]:
        chosen = [run for run in runs if run.result["verdict"]["kind"] == kind]
        chosen = [
            run for run in chosen if ("mnist" in run.config["origins"]["data"]) == (data == "MNIST")
        ]
        courses = [Course.from_record(run.monitor) for run in chosen]
        named = [course for course in courses if judge(course).kind == COLLAPSE]
        when = [course.collapse()[0].step / course.readings[-1].step for course in named]
        spread = f"{median(when):.0%} ({min(when):.0%} to {max(when):.0%})" if when else ""
        return [
            data,
            kind,
            len(chosen),
            sum(any(each.flags()) for each in courses),
            len(named),
            spread,
        ]

    print(f"{hardware(options.device)}\n")
    header = ["Data", "Closing verdict", "Runs", "Ever warned", "Named a collapse at the end"]
    kinds = sorted({run.result["verdict"]["kind"] for run in runs})
    rows = (row(data, kind) for data in ("MNIST", "others") for kind in kinds)
    print_table([*header, "Share of the run done when named"], (each for each in rows if each[2]))


if __name__ == "__main__":
    main()
