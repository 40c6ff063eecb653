"""The default method. Its settings are the same for every data set, eps and run length."""

from phaseguard.methods.adaptive import AdaptiveAttack
from phaseguard.methods.averaging import CalibratedAveraging
from phaseguard.methods.losses import Consistency, CrossEntropy
from phaseguard.methods.method import Method
from phaseguard.methods.recipes.task import Task
from phaseguard.methods.schedules import Cyclic

_SCALED_AUGMENTATIONS = {"crop": "scaled-crop", "crop-flip": "scaled-crop-flip"}


def auto(task: Task) -> Method:
    # Label smoothing would change the confidence that a trained model's users rely on.
    losses = (
        (CrossEntropy(),)
        if task.fine_tunes
        else (CrossEntropy(label_smoothing=0.4), Consistency(weight=3))
    )
    return Method(
        perturbation=AdaptiveAttack(),
        losses=losses,
        hooks=(CalibratedAveraging(start=0, horizon=0.03),),
        optimizer="muon",
        momentum=0.8,
        schedule=Cyclic(peak=0.05),
        eps_warmup=0.1,
        augmentation=_SCALED_AUGMENTATIONS.get(task.augmentation),
        normalise=True,
    )
