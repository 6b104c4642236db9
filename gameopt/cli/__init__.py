"""The `gameopt` command. Heavy imports are lazy, so `--help` loads no torch."""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from gameopt.cli import components, learning, solving
from gameopt.cli.messages import report_errors

app = typer.Typer(
    help="Solve games with certified answers, and learn to predict their equilibria.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    components.demo,
    components.plugins,
    solving.solve,
    solving.sample,
    learning.learn,
    learning.evaluate,
    learning.predict,
    components.check,
):
    app.command()(report_errors(command))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    if arguments is None:
        # A short command otherwise spends a quarter of its time collecting among torch's modules.
        gc.set_threshold(20_000)
        atexit.register(_skip_final_collection)
    try:
        app(arguments, prog_name="gameopt")
    except SystemExit as error:
        return int(error.code or 0)
    return 0


def _skip_final_collection() -> None:
    # torch's optimisers import triton, whose bindings report uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()
