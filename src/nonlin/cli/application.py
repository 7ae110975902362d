"""The entry point of the `nonlin` command. It registers the subcommands and prints each user error as one line."""

import io
import sys

import typer

from nonlin.cli import catalog_commands, compare_command
from nonlin.cli.terminal import print_line
from nonlin.optional_imports import disable_lazy_imports

app = typer.Typer(
    help="The activation functions of neural networks: look them up, evaluate them, and pick one for your data.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command("list")(catalog_commands.list_activations)
app.command("show")(catalog_commands.show_activation)
# Without ignore_unknown_options, a negative input such as -3 would be parsed as an option.
app.command("eval", context_settings={"ignore_unknown_options": True})(catalog_commands.evaluate_activation)
app.command("plot")(catalog_commands.plot_activations)
app.command("compare")(compare_command.compare_activations)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a name's characters.
    try:
        with disable_lazy_imports():
            app(arguments, prog_name="nonlin")
    except (ValueError, TypeError, ImportError, OSError) as error:
        print_line(f"Error: {_format_error(error)}", stderr=True, style="red")
        sys.exit(1)


def _format_error(error: Exception) -> str:
    """Return the error's message as a single line."""
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    return " ".join(message.split())
