"""What bf16 does to attacks, and to the robustness that training ends with.

Each model is trained by `auto` in both precisions. The fp32 one is then attacked in both, on 1,000
test images and in the mode that training uses. The command resumes.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from batch import parser_for, robust, run_all
from reporting import hardware, print_table

import phaseguard as pg
from phaseguard.accel import eager_net, full_precision
from phaseguard.attacks import cross_entropy
from phaseguard.data import load_split
from phaseguard.runs import Record

SETUPS = {
    "small-cnn, mnist": ("small-cnn", "mnist", "0.3", 3),
    "small-cnn, cifar10": ("small-cnn", "cifar10", "8/255", 3),
    "wideresnet-10-1, cifar10": ("wideresnet-10-1", "cifar10", "8/255", 1),
}
ON_A_GPU = {"preactresnet18, cifar10": ("preactresnet18", "cifar10", "8/255", 1)}
PRECISIONS = ("fp32", "bf16")
SIZES = {"train_size": 8000, "test_size": 1000, "epochs": 4}


@full_precision()
def on_gradients(run: Record, data: str, device: str) -> list[str]:
    test = load_split(data, "test").at_most(SIZES["test_size"])
    x, y = test.pixels().to(device), test.labels.to(device)
    net = eager_net(pg.load(run.path), x[:2])
    full, half = (
        torch.cat(
            [
                each.input_gradient(images, partial(cross_entropy, targets=labels), train=True)[0]
                for images, labels in zip(x.split(125), y.split(125), strict=True)
            ]
        )
        for each in (net, replace(net, bf16=True))
    )
    agreement = (full.sign() == half.sign()).float().mean()
    kept = (full * half.sign()).sum() / full.abs().sum()
    zeros = " / ".join(f"{(each == 0).float().mean():.2%}" for each in (full, half))
    return [f"{agreement:.1%}", f"{kept:.1%}", zeros]


def main() -> None:
    options = parser_for(__doc__, "precision").parse_args()
    setups = SETUPS | ({} if options.device == "cpu" else ON_A_GPU)
    jobs = {
        (model, data, precision, seed): SIZES
        | {"model": model, "data": data, "eps": eps, "precision": precision, "seed": seed}
        for model, data, eps, seeds in setups.values()
        for precision in PRECISIONS
        for seed in range(seeds)
    }
    runs = run_all(jobs, options)

    def row(name: str) -> list[str]:
        model, data, _, seeds = setups[name]
        scores = [[robust(runs[model, data, p, seed]) for seed in range(seeds)] for p in PRECISIONS]
        trained = [f"{fmean(s):.1f} ({', '.join(f'{each:.1f}' for each in s)})" for s in scores]
        return [name, *on_gradients(runs[model, data, "fp32", 0], data, options.device), *trained]

    print(f"{hardware(options.device)}\n")
    header = ["Model, data", "Signs that agree", "Gain kept", "Zero gradients, fp32 / bf16"]
    print_table([*header, "Robust, trained in fp32", "In bf16"], map(row, setups))


if __name__ == "__main__":
    main()
