"""The files that a page is made of."""

from importlib.util import find_spec
from pathlib import Path

from steplens.core.errors import SteplensError

STATIC = Path(__file__).with_name("static")


def plotly_script() -> Path:
    """The copy in Plotly's wheel, so that viewing needs no network."""
    if not (spec := find_spec("plotly")) or not spec.origin:
        raise SteplensError(
            "plotly is not installed; install steplens again, with its dependencies"
        )
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"
