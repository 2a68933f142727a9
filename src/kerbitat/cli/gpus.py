"""`kerbitat gpus`."""

from pathlib import Path
from typing import Annotated

import typer

from kerbitat.cli.options import Csv, Json
from kerbitat.cli.output import check_outputs, deliver

app = typer.Typer()
Name = Annotated[str, typer.Argument(metavar="GPU", help="Its driver's name, or a short one.")]


@app.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: Json = False, csv: Csv = None) -> None:
    """List, show, add and remove GPUs. With no command, list them."""
    if context.invoked_subcommand is None:
        list_(None, as_json, csv)
    elif as_json or csv:
        context.fail(f"Put the options after the command: kerbitat gpus {context.invoked_subcommand} ... --json")


@app.command("list")
def list_(
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="Only GPUs with this in a name.")] = None,
    as_json: Json = False,
    csv: Csv = None,
) -> None:
    """List the GPUs that can be predicted."""
    from kerbitat.gpus.entries import listing
    from kerbitat.report import gpus as report

    check_outputs([csv])
    result = listing(text)
    deliver(result, report.list_blocks(result), as_json=as_json, csv=csv, table=report.table(result))


@app.command()
def show(name: Name, as_json: Json = False) -> None:
    """Show one GPU's specification, price and sources."""
    from kerbitat.gpus import find
    from kerbitat.gpus.entries import listing_of
    from kerbitat.report.gpus import show_blocks

    result = listing_of([find(name)])
    deliver(result, show_blocks(result), as_json=as_json)


@app.command()
def add(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A spec sheet in TOML, or what calibrate wrote.")],
    as_json: Json = False,
) -> None:
    """Add a GPU from its spec sheet or its calibration."""
    from kerbitat.gpus.entries import listing_of
    from kerbitat.gpus.user.adding import install, read_file
    from kerbitat.measure.calibration import up_to_date
    from kerbitat.report.gpus import show_blocks

    content, notices = read_file(file)
    gpu, replaced = install(up_to_date(content, file))
    result = listing_of([gpu], notices + replaced)
    deliver(result, show_blocks(result, lead="Added "), as_json=as_json)


@app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Remove a GPU that you added."""
    from kerbitat.gpus.user.adding import remove

    gpu, restored = remove(name)
    said = f"Removed {gpu.name}.{' The one that ships with kerbitat is in use again.' if restored else ''}"
    deliver({"removed": gpu.name, "restored": restored}, [said], as_json=as_json)
