"""Running `phaseguard train` as a user does: in a new process, with a compile cache of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def run_train_command(
    settings: Mapping[str, Any],
    output_directory: Path,
    cache_directory: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The command's JSON document. A finished run is not repeated."""
    result_path = output_directory.with_name(f"{output_directory.name}.json")
    if not result_path.exists():
        command = [sys.executable, "-m", "phaseguard", "train", "--json"]
        for name, value in {**settings, "out": output_directory}.items():
            command += [f"--{name.replace('_', '-')}", str(value)]
        cache_directory = cache_directory or output_directory.with_name(
            f"{output_directory.name}.cache"
        )
        variables = {
            **os.environ,
            "TORCHINDUCTOR_CACHE_DIR": str(cache_directory.absolute()),
            **(environment or {}),
        }
        start_time = time.perf_counter()
        process = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True)
        result = json.loads(process.stdout) | {"wall_seconds": time.perf_counter() - start_time}
        result_path.write_text(json.dumps(result))
    return json.loads(result_path.read_text())


def format_accuracies(result: Mapping[str, Any]) -> str:
    best = result["best"]
    return f"{100 * best['clean_accuracy']:.1f} / {100 * best['robust_accuracy']:.1f}"
