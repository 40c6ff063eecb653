"""Matching a requested run to what its run directory has stored."""

import json
import re
from dataclasses import fields, replace
from typing import Any

from phaseguard.errors import InputError
from phaseguard.methods import Method
from phaseguard.progress import announce
from phaseguard.training.config import ATTACK_SETTINGS
from phaseguard.training.plan import MUON_REVISION_KEY, Plan, TimePlan

_METHOD_SETTINGS = {"parts", "protocol", *ATTACK_SETTINGS, *(f.name for f in fields(Method))}


def apply_stored_choices(plan: Plan, config: dict[str, Any]) -> Plan:
    """The network and the length are chosen once, so that resuming is exact."""
    if plan.has_auto_model:
        plan = plan.with_model(config["origins"]["model"])
    return plan.with_time_plan(TimePlan(**config["time_plan"])) if "time_plan" in config else plan


def accept_previous_revision(plan: Plan, config: dict[str, Any], is_finished: bool) -> Plan:
    """A finished run of the first revision of `auto` or `muon` still returns its result."""
    identity = config["identity"]
    is_auto = identity["method"]["perturbation"]["kind"] == "Escalating"
    is_muon = identity["method"]["optimizer"] == "muon" and MUON_REVISION_KEY not in identity
    if not ((is_auto or is_muon) and _is_same_request(plan, config)):
        return plan
    subject = "the method 'auto'" if is_auto else "the optimizer 'muon'"
    if not is_finished:
        raise InputError(
            f"This run began with a previous revision of {subject}, and cannot resume under the "
            "current one. pg.load still reads its best weights. Train into a new directory, or "
            "finish it with the release that began it."
        )
    announce(f"This run was trained with a previous revision of {subject}.")
    return replace(plan, fixed_identity=identity)


def _is_same_request(plan: Plan, config: dict[str, Any]) -> bool:
    def get_comparable(identity: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        ignored = {"method", MUON_REVISION_KEY}
        return (
            {name: value for name, value in identity.items() if name not in ignored}
            | {name: value for name, value in settings.items() if name in _METHOD_SETTINGS}
            | {"method": settings.get("method", "auto")}
        )

    requested = get_comparable(plan.identity, plan.settings())
    # None stands for a Python object, and "module:name" for code that may have changed.
    settings = [requested[name] for name in requested.keys() & {"method", *_METHOD_SETTINGS}]
    is_comparable = None not in settings and not re.search(r"\w:\w", json.dumps(settings))
    return is_comparable and requested == get_comparable(config["identity"], config["settings"])
