"""Shows a result in a notebook's cell."""

from importlib import import_module

from kerbitat.errors import KerbitatError
from kerbitat.report.html.page import Page

# By name, so that showing one kind of result does not load the code of all others.
_PAGES = {
    "Benchmark": "bench",
    "Breakdown": "breakdown",
    "Choice": "choice",
    "Comparison": "compare",
    "Estimate": "estimate",
    "KernelReport": "kernels",
    "Ranking": "search",
    "ServingEstimate": "serving",
    "ServingRanking": "serving",
}


def fragment(result: object) -> str | None:
    """None, which makes a notebook fall back on the plain text, for what has no report."""
    page = _page(result)
    return page.fragment() if page else None


def _page(result: object) -> Page | None:
    items = result if isinstance(result, list) else [result]
    kinds = {type(item).__name__ for item in items}
    if kinds == {"Prediction"}:
        return _predictions(items)
    if kinds == {"Point"}:
        return import_module("kerbitat.report.html.search").sweep_page(items)
    module = _PAGES.get(type(result).__name__) if items else None
    return import_module(f"kerbitat.report.html.{module}").page(result) if module else None


def _predictions(predictions: list) -> Page:
    from kerbitat.prediction.forecasting import forecast_of
    from kerbitat.report.html.predict import page

    forecast = forecast_of(predictions)
    try:
        return page(forecast, predictions[0] if len(predictions) == 1 else None)
    except KerbitatError:  # a copy of a prediction cannot be broken down
        return page(forecast, None)
