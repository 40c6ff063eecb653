"""Time one training step of Phaseguard beside a plain loop, torchattacks and ART.

Every contestant does the same work: a random start, the attack's steps with BatchNorm in the same
mode, and one SGD update. Each has a process of its own, so that none gains from another's
settings, and they take turns, so that all see the same noise of the machine. On a GPU, a
"tuned" peer is also given bf16, channels-last and its data on the device.
"""

import json
import math
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import median

from reporting import hardware, print_table

HERE = Path(__file__).resolve().parent
PEER_PACKAGES = ("torchattacks", "adversarial-robustness-toolbox")
SECONDS_ON_A_GPU = 60
IMAGE_SHAPES = {"small-cnn": (1, 28, 28), "preactresnet18": (3, 32, 32)}


def peer_python(folder: Path) -> Path:
    """An environment for the peers, whose pins must stay out of ours. It borrows our torch."""
    python = folder / "bin/python"
    if not (folder / ".installed").exists():
        venv.create(folder, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        borrowed = [sysconfig.get_path("purelib"), str(HERE.parent / "src")]
        (packages / "borrowed.pth").write_text("\n".join(borrowed))
        install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*install, *PEER_PACKAGES], check=True)
        (folder / ".installed").touch()
    return python


class Worker:
    def __init__(self, python: Path | str, job: dict, cache: str) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [python, HERE / "step_worker.py", json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache},
        )
        self.setup = self.read()["setup"]
        self.answers: list[dict] = []

    def read(self) -> dict:
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            sys.exit(self.log.read())
        return json.loads(line)

    def ask(self, request: str = "") -> dict:
        time.sleep(0.05)  # let the last worker's threads stop spinning
        print(request, file=self.process.stdin, flush=True)
        return self.read()


def measure(options: Namespace, model: str, steps: int, peers: Path) -> list[list[str]]:
    slow = model != "small-cnn" and options.device == "cpu"
    job = {
        "model": model,
        "image_shape": IMAGE_SHAPES[model],
        "steps": steps,
        "step_size": 1.25 if steps == 1 else 0.25,
        "attack_mode": options.attack_mode,
        "device": options.device,
        "batch_size": options.batch_size,
        "batches": 1 if slow else 20 if steps == 1 else 5,
        "rounds": options.rounds or (5 if slow else 60),
        "warm_up": 1,
    }
    # ART always attacks in eval mode.
    libraries = ["torchattacks", *["art"] * (options.attack_mode == "eval")]
    names = ["phaseguard", "plain", *([] if options.offline else libraries)]
    if options.device != "cpu":  # ART takes its batches from NumPy, whatever it is given
        names += [f"{name}, tuned" for name in names if name in ("plain", "torchattacks")]
    with tempfile.TemporaryDirectory() as cold_cache:
        workers = {
            name: Worker(
                sys.executable if name == "phaseguard" else peers,
                job | {"contestant": name.partition(",")[0], "tuned": "tuned" in name},
                cold_cache,
            )
            for name in names
        }
        deadline = time.monotonic() + (math.inf if options.device == "cpu" else SECONDS_ON_A_GPU)
        for _ in range(job["rounds"]):
            for worker in workers.values():
                worker.answers.append(worker.ask())
            if time.monotonic() > deadline:
                break
        shares = workers["phaseguard"].ask("profile") if options.device == "cpu" else {}
        for worker in workers.values():
            worker.process.communicate()
    seconds = {name: median(each["step"] for each in w.answers) for name, w in workers.items()}
    return [
        [
            f"{model}, {steps}",
            name,
            f"{1000 * seconds[name]:,.1f}",
            f"{seconds[name] / seconds['phaseguard']:.2f}x",
            f"{worker.setup:.0f}",
            f"{worker.answers[-1]['megabytes']:,.0f}",
            ", ".join(
                f"{kind} {share:.0%}" for kind, share in shares.items() if name == "phaseguard"
            ),
        ]
        for name, worker in workers.items()
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", choices=IMAGE_SHAPES)
    parser.add_argument("--steps", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--attack-mode", default="eval", choices=["eval", "train"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers")
    parser.add_argument("--offline", action="store_true", help="Only the plain loop as a peer.")
    options = parser.parse_args()
    options.models = options.models or (
        IMAGE_SHAPES if options.device == "cpu" else ["preactresnet18"]
    )
    peers = Path(sys.executable) if options.offline else peer_python(options.peers)
    print(f"{hardware(options.device)}; attacks in {options.attack_mode} mode\n")
    header = [
        "Model, steps",
        "Trainer",
        "Step, ms",
        "Against ours",
        "Compile, warm-up, s",
        "Peak MB",
        "Profile",
    ]
    workloads = [(model, steps) for model in options.models for steps in options.steps]
    print_table(header, (row for each in workloads for row in measure(options, *each, peers)))


if __name__ == "__main__":
    main()
