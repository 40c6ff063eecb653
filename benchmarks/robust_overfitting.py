"""`auto` against PGD-AT where robust overfitting is quick and severe.

The first 4,096 CIFAR-10 images, no augmentation, 40 epochs at 8/255, three seeds, and all 10,000
test images. The last 1,000 training images are the validation split. The command resumes.
"""

from statistics import fmean

import numpy as np
from batch import folder_of, parser_for, robust, run_all
from reporting import hardware, print_table

from phaseguard.data import load_source
from phaseguard.methods import Averaging, Method, Piecewise, SignedGradient

SEEDS, IMAGES, EPOCHS = (0, 1, 2), 4096, 40


def pgd_at() -> Method:
    attack = SignedGradient(steps=4, step_size=0.5, start_radius=1)
    return Method(perturbation=attack, hooks=[Averaging(start=0.525)], lr=0.1, schedule=Piecewise())


def main() -> None:
    options = parser_for(__doc__, "robust-overfitting").parse_args()
    source, data = load_source("cifar10"), folder_of(options) / "data.npz"
    splits = {"train": source.train[:IMAGES], "val": source.train[-1000:], "test": source.test}
    folder_of(options).mkdir(parents=True, exist_ok=True)
    arrays = {f"x_{name}": split.images for name, split in splits.items()}
    np.savez(data, **arrays, **{f"y_{name}": split.labels for name, split in splits.items()})
    shared = {
        "model": "phaseguard.experiments.narrow:four_layers",
        "data": str(data),
        "eps": "8/255",
    }
    methods = {"auto": "auto", "pgd-at": "robust_overfitting:pgd_at"}
    jobs = {
        (name, seed): shared | {"method": method, "seed": seed, "epochs": EPOCHS}
        for seed in SEEDS
        for name, method in methods.items()
    }
    runs = run_all(jobs, options)

    def row(name: str) -> list[str]:
        mine = [runs[name, seed] for seed in SEEDS]
        figures = [[robust(run, which) for run in mine] for which in ("best", "final")]
        return [
            name,
            *(f"{fmean(each):.1f} ({', '.join(f'{x:.1f}' for x in each)})" for each in figures),
            ", ".join(str(run.result["best"]["epoch"]) for run in mine),
            f"{fmean(run.result['final']['evaluation']['clean_accuracy'] for run in mine):.1%}",
            f"{fmean(run.result['passes'] for run in mine) / IMAGES / EPOCHS:.1f}",
            ", ".join(run.result["verdict"]["kind"] for run in mine),
        ]

    print(f"{hardware(options.device)}\n")
    header = ["Method", "Robust, best", "Robust, last", "Best epoch", "Clean, last"]
    print_table([*header, "Passes an image", "Verdicts"], map(row, methods))


if __name__ == "__main__":
    main()
