"""The robust accuracy that `phaseguard train --data cifar10 --train-minutes M` reaches.

CPU targets are fractions of R: the minutes that RS-FGSM takes for 30 epochs of PreActResNet-18 in a
plain loop on the same cores, where it reaches 43.2%. Finished runs are not repeated.
"""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import NamedTuple

from command import format_accuracies, run_train_command
from reporting import hardware, print_table


class Record(NamedTuple):
    eps: str
    minutes: float
    target: str = ""
    shares_cache_with: str | None = None


def get_records(device: str, reference_minutes: float | None) -> dict[str, Record]:
    if device == "cuda":
        return {
            "large-eps": Record("16/255", 2, "65 / 28"),
            "1": Record("8/255", 1, "82 / 50", shares_cache_with="large-eps"),
            "5": Record("8/255", 5),
            "10": Record("8/255", 10, "53"),
            "15": Record("8/255", 15),
        }
    if reference_minutes is None:
        raise SystemExit("Give --reference-minutes: R, measured on these cores.")
    return {
        "1": Record("8/255", 1),
        "short": Record("8/255", round(reference_minutes / 250, 1), "39"),
        "long": Record("8/255", round(reference_minutes / 60, 1), "43.2"),
        "large-eps": Record("16/255", round(reference_minutes / 60, 1), "22"),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="By default, all records for the device.")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--reference-minutes", type=float)
    parser.add_argument("--test-size", type=int, default=10_000)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-time-to-robustness"))
    options = parser.parse_args()
    records = get_records(options.device, options.reference_minutes)

    def measure_record(name: str) -> list[object]:
        eps, minutes, target, shared_name = records[name]
        settings = {"data": "cifar10", "eps": eps, "train_minutes": minutes}
        settings |= {"device": options.device, "test_size": options.test_size}
        cache_directory = options.out / f"{shared_name or name}.cache"
        result = run_train_command(settings, options.out / name, cache_directory)
        config = json.loads((options.out / name / "config.json").read_text())
        return [
            eps,
            minutes,
            f"{result['training_seconds'] / 60:.2f}",
            config["origins"]["model"],
            result["final"]["epoch"],
            format_accuracies(result),
            result["verdict"],
            target,
        ]

    print(f"{hardware(options.device)}; {options.test_size:,} test images\n")
    header = ["ε", "Minutes", "Taken", "Network", "Epochs", "Clean / robust", "Verdict", "Target"]
    print_table(header, map(measure_record, options.names or records))


if __name__ == "__main__":
    main()
