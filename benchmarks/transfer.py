"""`auto` on other data, models and threats than it was tuned on, beside another checkout's.

Both sides get the same model, epochs and batch size. The subsets lie under $PHASEGUARD_DATA.
Finished runs are not repeated.
"""

import os
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from command import format_accuracies, run_train_command
from reporting import hardware, print_table
from torch import nn

from phaseguard.models.layers import pooled_head
from phaseguard.models.resnets import PreActBlock

DATA_ROOT = Path(os.environ.get("PHASEGUARD_DATA", ""))
RESNET = {"model": "transfer:build_resnet", "eps": "4/255", "epochs": 6}
CIFAR = {"data": "cifar10", "train_size": 8000}
SETUPS = {
    "cifar100": RESNET | {"data": DATA_ROOT / "cifar100-subset.npz"},
    "svhn": RESNET | {"data": DATA_ROOT / "svhn-subset.npz"},
    "tiny-imagenet": RESNET | {"data": "tiny-imagenet", "image_size": 32, "epochs": 10},
    "l2": RESNET | CIFAR | {"norm": "l2", "eps": 0.5},
    "no-batchnorm": RESNET | CIFAR | {"model": "transfer:build_plain_cnn"},
    "vit": RESNET | CIFAR | {"model": "transfer:build_vit"},
}


def build_resnet(num_classes: int) -> nn.Module:
    blocks = [PreActBlock(*block, nn.ReLU) for block in ((32, 32, 1), (32, 64, 2), (64, 128, 2))]
    stem, head = nn.Conv2d(3, 32, 4, 2, 1, bias=False), pooled_head(128, num_classes)
    return nn.Sequential(stem, *blocks, nn.BatchNorm2d(128), nn.ReLU(), *head)


def build_plain_cnn(num_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.ReLU()]
    classifier = nn.Linear(128, num_classes)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), classifier)


def build_vit(num_classes: int) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(32, 8, 3, num_classes, embed_dim=96, depth=3, num_heads=3, mlp_ratio=2)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(SETUPS)}. By default, all.")
    parser.add_argument("--baseline", type=Path, required=True, help="The other checkout.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2, help="Each has one thread.")
    parser.add_argument("--test-size", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-transfer"))
    options = parser.parse_args()
    benchmark_directory = Path(__file__).parent
    checkouts = {"current": benchmark_directory.parent, "baseline": options.baseline}

    def train(name: str, side: str) -> str:
        paths = [checkouts[side] / "src", benchmark_directory, os.environ.get("PYTHONPATH", "")]
        environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, paths))}
        settings = SETUPS[name] | {"device": options.device, "test_size": options.test_size}
        result = run_train_command(settings, options.out / f"{name}-{side}", None, environment)
        return f"{format_accuracies(result)}, {result['verdict']}"

    with ThreadPoolExecutor(options.workers) as executor:
        futures = {
            name: [executor.submit(train, name, side) for side in checkouts]
            for name in options.names or SETUPS
        }
        print(f"{hardware(options.device)}\n")
        rows = ([name, *(future.result() for future in pair)] for name, pair in futures.items())
        print_table(["Set-up", "`auto`", "Baseline"], rows)


if __name__ == "__main__":
    main()
