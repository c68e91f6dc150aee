"""The command `bayes-cl`.

Each command imports the library inside its function, so that `--help` does not wait for torch.
"""

import importlib.metadata
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from bayes_cl.cli import audit, compare, pruning, reproduce, sweep
from bayes_cl.errors import LIMITS, InputError, require_count

COMMANDS = (compare.compare, sweep.sweep, audit.audit, pruning.pruning, reproduce.reproduce)


class _Command(TyperCommand):
    """Lets a list option take several values after one flag: `--schemes vcl laplace`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {flag for option in self.params if option.multiple for flag in option.opts}
        lists.discard("--model")  # it is given again for each, since DATA may follow it
        spread: list[str] = []
        flag = None
        for word in args:
            if re.match(r"-\D", word):
                flag = word.partition("=")[0]
            elif flag in lists and spread[-1] != flag:
                spread.append(flag)
            spread.append(word)
        return super().parse_args(ctx, spread)

    def invoke(self, ctx: Any) -> Any:
        """Refuse a count that is over its limit before torch or any data load."""
        for name, value in ctx.params.items():
            if name in LIMITS and isinstance(value, int):
                require_count(**{name: value})
        return super().invoke(ctx)


def _show_version(asked: bool) -> None:
    if asked:
        print("bayes-cl", importlib.metadata.version("bayes-cl"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Bayesian continual learning: keep the model and the data, and swap the inference scheme."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    A user's mistake is one line on stderr, not a traceback.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_root)
    for function in COMMANDS:
        app.command(cls=_Command)(function)
    try:
        command = shlex.join(["bayes-cl", *words])
        return app(words or ["--help"], "bayes-cl", standalone_mode=False, obj=command) or 0
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)
    except InputError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(
            f"{error.strerror or error}" + (f": {error.filename}" if error.filename else ""), 1
        )


def _fail(message: str, status: int) -> int:
    print("error:", " ".join(message.split()), file=sys.stderr)
    return status
