"""What a recipe may base its settings on."""

from dataclasses import dataclass

from phaseguard.threat import Threat


@dataclass(frozen=True)
class Task:
    threat: Threat
    data: str | None = None
    """A named set's name."""
    model: str | None = None
    """A built-in model's name."""
    augmentation: str = "none"
    """The data's usual augmentation."""
    fine_tunes: bool = False
    """Whether the model starts from trained weights."""
    # A recipe is first built without this, since its settings decide the splits and the model.
    batch_norm: bool = False

    @property
    def levels(self) -> float:
        """The L∞ budget in 255ths of the pixel range. Other threats take the settings for 8."""
        low, high = self.threat.bounds
        if self.threat.norm != "linf" or high - low == float("inf"):
            return 8
        return round(255 * self.threat.eps / (high - low), 6)

    @property
    def is_mnist(self) -> bool:
        return self.data in ("mnist", "mnist-5k", "fashion-mnist")

    @property
    def is_wide_resnet(self) -> bool:
        return (self.model or "").startswith(("wideresnet", "wrn"))

    @property
    def is_transformer(self) -> bool:
        return (
            (self.model or "")
            .removeprefix("timm:")
            .removeprefix("timm/")
            .startswith(("vit", "deit"))
        )

    def between(self, at_8: float, at_16: float) -> float:
        """A setting published for 8/255 and 16/255: geometric between them, constant beyond."""
        return at_8 * (at_16 / at_8) ** min(1, max(0, self.levels / 8 - 1))
