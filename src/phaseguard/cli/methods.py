"""`phaseguard methods`."""

from phaseguard.cli import options as shared
from phaseguard.cli import output


def methods(as_json: shared.Json = False) -> None:
    """List the named methods, with their cost and the source of their settings."""
    from phaseguard.methods import RECIPES, Task, build_recipe
    from phaseguard.threat import Threat

    task = Task(Threat(8 / 255), "cifar10", "preactresnet18", "crop-flip")
    built = {name: build_recipe(name, task) for name in RECIPES}
    rows = [
        {
            "name": name,
            "passes": method.cost() * method.perturbation.replays,
            "epochs": method.epochs,
            "source": RECIPES[name].source,
        }
        for name, method in built.items()
    ]
    if as_json:
        output.print_json({"methods": rows})
        return
    output.print_table(
        ("method", "passes", "epochs", "source"),
        ([row["name"], f"{row['passes']:g}", row["epochs"], row["source"]] for row in rows),
    )
    output.say("Passes are per image and epoch, with every part at work; epochs are for CIFAR-10.")
