"""`kerbitat compare`."""

from pathlib import Path
from typing import Annotated

import typer

from kerbitat.cli.options import Csv, Html, Json, SourceGpu, Split
from kerbitat.cli.output import check_outputs, deliver, html_report
from kerbitat.cli.recordings import open_recording


def command(
    predicted_from: Annotated[
        Path, typer.Argument(metavar="PREDICTED_FROM", help="The profile or trace that the prediction is made from.")
    ],
    measured: Annotated[Path, typer.Argument(metavar="MEASURED", help="The same step, recorded on the new GPU.")],
    gpu: SourceGpu = None,
    to: Annotated[
        str | None, typer.Option("--to", metavar="GPU", help="The GPU that made MEASURED, if it does not say.")
    ] = None,
    split: Split = None,
    top: Annotated[int, typer.Option("--top", metavar="N", min=1, help="How many ops to list.")] = 15,
    as_json: Json = False,
    csv: Csv = None,
    html: Html = None,
) -> None:
    """Show where a prediction was off, op by op, once you have the GPU that it was made for.

    \b
    kerbitat compare a100.kerbitat h100.kerbitat
    """
    from kerbitat.prediction import compare
    from kerbitat.report import compare as report

    check_outputs([csv, html], [predicted_from, measured])
    result = compare(open_recording(predicted_from, gpu, split), open_recording(measured, to, split))
    page = html_report("compare", result)
    deliver(
        result, report.blocks(result, top), as_json=as_json, csv=csv, table=report.table(result), html=html, page=page
    )
