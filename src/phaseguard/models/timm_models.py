"""Models from timm's registry. A name with a tag, as in resnet18.a1_in1k, has trained weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from phaseguard.errors import InputError, first_line, unknown
from phaseguard.models.shape import Shape


def timm_name(model: object) -> str | None:
    if not (isinstance(model, str) and model.startswith(("timm:", "timm/"))):
        return None
    return model.removeprefix("timm:").removeprefix("timm/")


def pretrained_config(model: object) -> Any:
    """What timm knows of a tagged name's weights: their input size, mean, std and classes."""
    name = timm_name(model)
    return _config(name) if name and "." in name else None


def _config(name: str) -> Any:
    import timm

    # Registry names only: timm would fetch or read whatever another kind of name points to.
    architecture, dot, _ = name.partition(".")
    if not timm.is_model(architecture) or ":" in name:
        raise unknown("timm model", name, timm.list_models())
    if dot and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise unknown("pretrained timm model", name, tagged)
    return timm.models.get_pretrained_cfg(name)


def blank_head(model: object, weights: Mapping[str, Tensor], classes: int) -> dict[str, Tensor]:
    """Zeros in place of a timm model's stored classifier, if that is for other classes."""
    config = _config(name) if (name := timm_name(model)) else None
    layer = getattr(config, "classifier", None)
    keys = [key for key in weights if f".{key}".endswith((f".{layer}.weight", f".{layer}.bias"))]
    # Blocks may have layers of the same name, but those have longer keys.
    keys = [key for key in keys if key.count(".") == min(each.count(".") for each in keys)]
    return {
        key: weights[key].new_zeros(classes, *weights[key].shape[1:])
        for key in keys
        if len(weights[key]) != classes
    }


def build_timm(name: str, shape: Shape, download: bool) -> nn.Module:
    import timm

    config = _config(name)
    fixed_size = config is not None and config.fixed_input_size
    options: dict = {"img_size": (shape.height, shape.width)} if fixed_size else {}
    try:
        return timm.create_model(
            name, download, in_chans=shape.channels, num_classes=shape.classes, **options
        )
    except Exception as error:  # the hub's client raises errors of its own
        doing = "download or build" if download else "build"
        raise InputError(
            f"timm cannot {doing} {name} for {shape} ({first_line(error)})."
        ) from error
