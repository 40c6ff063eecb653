"""The command line: parse, call, print. Commands import torch only when they run."""

import sys
from pathlib import Path

import typer

from phaseguard.cli import (
    demo,
    diagnose,
    evaluate,
    export,
    methods,
    report,
    reproduce,
    studies,
    theory,
    train,
)
from phaseguard.errors import InputError
from phaseguard.text import printable

app = typer.Typer(
    help="Fast adversarial training, with a robustness figure that can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    train.train,
    evaluate.evaluate,
    diagnose.diagnose,
    export.export,
    studies.critical_eps,
    studies.sweep,
    report.report,
    reproduce.reproduce,
    methods.methods,
):
    app.command()(command)
app.add_typer(theory.app, name="theory")


def main() -> None:
    # For package.module:factory. Last, so that a stray file cannot shadow a library.
    sys.path.append(str(Path.cwd()))
    try:
        app(prog_name="phaseguard")
    except InputError as error:
        _fail(str(error), 2)
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}. Mend that, and repeat the command.", 1)


def _fail(message: str, status: int) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
