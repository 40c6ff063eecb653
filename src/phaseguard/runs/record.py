"""All that a run folder says of its run, in today's format whichever release wrote it."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from phaseguard.runs.folder import CHECKPOINTS, INITIAL, RunFolder


@dataclass(frozen=True)
class Record:
    path: Path
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    monitor: dict[str, Any]
    result: dict[str, Any] | None
    """None while the run is unfinished."""
    analysis: dict[str, Any] | None

    @classmethod
    def read(cls, path: str | Path) -> "Record":
        folder = RunFolder(path)
        config, metrics = folder.read_config(), folder.read_metrics()
        result = folder.read_result() if folder.finished else None
        config.setdefault("settings", _settings_of_format_1(config))
        monitor = folder.read_optional("monitor") or monitor_of_format_1(config, metrics)
        return cls(folder.path, config, metrics, monitor, result, folder.read_optional("analysis"))

    def checkpoints(self) -> dict[str, dict[str, Any]]:
        """The epoch and the test figures of each checkpoint that was evaluated."""
        result = self.result or {}
        return {
            which: {"epoch": result[which]["epoch"], **_with_balanced(result[which]["evaluation"])}
            for which in (INITIAL, *CHECKPOINTS)
            if which in result
        }

    @property
    def method(self) -> dict[str, Any]:
        return self.config["identity"]["method"]


def _with_balanced(figures: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 kept only the figures of each class."""
    return {
        f"balanced_{name}": fmean(each[name] for each in figures["per_class"])
        for name in ("clean_accuracy", "robust_accuracy")
    } | figures


def _settings_of_format_1(config: dict[str, Any]) -> dict[str, Any]:
    identity = config["identity"]
    threat, method = identity["threat"], identity["method"]
    settings = config["origins"] | {"eps": threat["eps"], "norm": threat["norm"]}
    if threat["bounds"] != [0, 1]:
        settings["bounds"] = None if "inf" in threat["bounds"] else threat["bounds"]
    if config["image_size"]:
        settings["image_size"] = config["image_size"]
    name = None if method["name"] == "custom" else method["name"]
    return settings | {"method": name, "epochs": method["epochs"], "seed": identity["seed"]}


def monitor_of_format_1(config: dict[str, Any], metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """That format measured every validation image after each epoch, and nothing else."""
    readings = [
        {
            "step": row["step"],
            "images": config["split_sizes"]["val"],
            "strong": row["val_pgd_accuracy"],
            "weak": row["val_fgsm_accuracy"],
            "clean": row["val_clean_accuracy"],
            "train": row["train_accuracy"],
            "constant": row["val_constant"],
            "routine": True,
            "warming_up": row["eps"] < 0.999 * config["identity"]["threat"]["eps"],
        }
        for row in metrics
        if row["val_pgd_accuracy"] is not None
    ]
    nothing: dict[str, Any] = {"signals": [], "turns": [], "interventions": []}
    return {"chance": 1 / config["shape"]["classes"], "passes": 0, "readings": readings, **nothing}
