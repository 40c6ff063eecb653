"""`phaseguard theory`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from phaseguard.cli import options as shared
from phaseguard.cli import output
from phaseguard.cli.reproduce import reproduce

app = Typer(help="The CO paper's closed-form models, in float64.", no_args_is_help=True)

ThetaMax = Annotated[float, Option(help="The bound on the model's one weight.")]
Steps = Annotated[int, Option(help="PGD's steps.")]
Eps = Annotated[str, Option(help="The budget.")]
Reach = Annotated[int, Option(help="All steps together, in budgets: 1 or 2.")]
Width = Annotated[float, Option("-a", "--a", help="The width of the logit's leap.")]
Height = Annotated[float, Option("-b", "--b", help="Its height.")]


def _show(figures: dict[str, Any], as_json: bool) -> None:
    def spelt(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ", ".join(map(spelt, value)) or "none"
        return "none" if value is None else f"{value:.10g}"

    if as_json:
        output.print_json(figures)
    else:
        output.print_table(
            ("quantity", "value"), ([n.replace("_", " "), spelt(v)] for n, v in figures.items())
        )


def _show_transitions(toy: Any, as_json: bool) -> None:
    found = toy.transitions()
    before, after = (
        [toy.fgsm_optimum(eps + side).theta for eps in found] for side in (-1e-12, 1e-12)
    )
    figures = {"transitions": found, "theta_before": before, "theta_after": after}
    _show(figures | {"on_the_paper_grid": toy.transitions_on_paper_grid()}, as_json)


@app.command()
def sine(theta_max: ThetaMax = 10, as_json: shared.Json = False) -> None:
    """The sine model's critical budget (section 3)."""
    from phaseguard.theory import SineToy

    _show_transitions(SineToy(theta_max=theta_max), as_json)


@app.command()
def relu(beta: float = 5, theta_max: ThetaMax = 10, as_json: shared.Json = False) -> None:
    """The ReLU model's critical budgets (appendix A.2)."""
    from phaseguard.theory import ReluToy

    _show_transitions(ReluToy(beta=beta, theta_max=theta_max), as_json)


@app.command()
def multi_step(
    steps: Steps = 3,
    a: Annotated[float, Option("-a", "--a", help="A larger one gives a lower loss.")] = 1000,
    k: Annotated[int, Option("-k", "--k", help="A larger one gives a smaller budget.")] = 4,
    theta_max: Annotated[float, Option(min=1e-9, help="For Corollary 4.3.")] = 10,
    as_json: shared.Json = False,
) -> None:
    """Theorem 4.1: a collapse for any number of steps."""
    from phaseguard.theory import least_budget, multi_step_solution

    found = multi_step_solution(steps=steps, a=a, k=k)
    theta, least = found.model.get_parameter("theta").item(), least_budget(steps, theta_max)
    _show({"theta": theta, **found.to_dict(), "least_eps_below_theta_max": least}, as_json)


@app.command()
def random_start(
    steps: Steps = 3,
    eps: Eps = "1",
    a: Width = 0.1,
    b: Height = 4,
    reach: Reach = 1,
    as_json: shared.Json = False,
) -> None:
    """Theorem 5.1: a collapse despite a random start."""
    from phaseguard.theory import random_start_solution

    _show(random_start_solution(steps=steps, eps=eps, a=a, b=b, reach=reach).to_dict(), as_json)


@app.command()
def any_data(
    data: shared.Data = "mnist-5k",
    steps: Steps = 3,
    eps: Eps = "0.1",
    a: Width = 1e-4,
    b: Height = 20,
    reach: Reach = 1,
    data_root: shared.DataRoot = None,
    as_json: shared.Json = False,
) -> None:
    """Theorem 5.3: a collapse on any well-separated training set."""
    with output.working():
        from phaseguard.data import load_source
        from phaseguard.theory import any_data_solution

        train = load_source(data, root=data_root).train
        found = any_data_solution(
            train.images, train.labels, steps=steps, eps=eps, a=a, b=b, reach=reach
        )
    _show({"examples": len(train), **found.to_dict()}, as_json)


@app.command()
def rescaling(
    run: Path,
    alpha: Annotated[float, Option(help="The factor on the data.")] = 0.25,
    model: shared.Model = None,
    data: shared.Data = None,
    test_size: Annotated[int, Option(min=1)] = 256,
    data_root: shared.DataRoot = None,
    as_json: shared.Json = False,
) -> None:
    """Proposition C.1 on a run's final weights: the same figures on rescaled data."""
    with output.working():
        from phaseguard.runs import RunFolder
        from phaseguard.stored import open_run
        from phaseguard.theory import check_rescaling

        source: dict[str, Any] = {"model": model, "data": data, "data_root": data_root}
        network, test, _ = open_run(run, "final", test_size=test_size, **source)
        threat = RunFolder(run).read_config()["identity"]["threat"]
        found = check_rescaling(network, test.images, test.labels, alpha=alpha, **threat)
    _show(vars(found), as_json)


@app.command()
def figures(out: shared.PapersFolder = Path("runs/papers"), as_json: shared.Json = False) -> None:
    """Draw every theory figure."""
    reproduce(["theory"], out=out, as_json=as_json)
