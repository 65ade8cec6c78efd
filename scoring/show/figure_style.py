"""The look that the report's figures share, and saving them as SVG and PDF."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.read.layout import printable

WIDTH_IN = 10.0
INK, MUTED, RULE = "#1c2430", "#667085", "#e4e7ec"
COLOURS = (
    "#1f5fbf",
    "#e8710a",
    "#12946b",
    "#cf2e4e",
    "#7d4fc4",
    "#17a9c9",
    "#b08a00",
    "#d667b3",
    "#6b4a35",
)
_DASHES: tuple[Any, ...] = ("-", (0, (4, 1.6)), (0, (1, 1.3)), (0, (5, 1.4, 1, 1.4)))
_SETTINGS: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # Names are users' text, dollar signs and all.
    "axes.edgecolor": "#98a2b3",
    "axes.linewidth": 0.7,
    "axes.labelcolor": MUTED,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.07,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Journals refuse the default Type 3 fonts.
}


@dataclass(frozen=True)
class Pen:
    """How one submission is drawn in every figure; `key` ties its lines to its row on the page."""

    key: str
    colour: str
    dashes: Any
    width: float
    layer: float

    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "ls": self.dashes, "lw": self.width, "zorder": self.layer}

    def sample(self, figure: str) -> Artist:
        """Return the line that stands for the submission in a figure's legend."""
        return Line2D([], [], gid=f"{self.key}-{figure}-key", **self.line())


def named(board: Scoreboard) -> list[Entrant]:
    """Return the submissions that have a colour: the user's own, or without any the published."""
    return board.own or board.entrants


def legend_entries(board: Scoreboard, figure: str) -> list[tuple[str, Artist]]:
    """Return a line for each submission that has a colour, and one for the rest together."""
    chosen, coloured = pens(board), [row.name for row in named(board)]
    entries = [(name, chosen[name].sample(figure)) for name in coloured]
    grey = [pen for name, pen in chosen.items() if name not in coloured]
    return entries + [("published submissions", Line2D([], [], **pen.line())) for pen in grey[:1]]


def pens(board: Scoreboard) -> dict[str, Pen]:
    """Return a pen per submission; published ones are grey, so that the user's own stand out."""
    own = [row.name for row in named(board)]
    chosen = {}
    for index, row in enumerate(board.entrants):
        if row.name in own:
            lap, colour = divmod(own.index(row.name), len(COLOURS))
            width = 1.4 if len(own) > 4 else 2.0
            look = (COLOURS[colour], _DASHES[lap % len(_DASHES)], width, 3 + 1 / (1 + index))
        else:
            look = ("#b4bcc9", "-", 0.9, 2.0)
        chosen[row.name] = Pen(f"s{index}", *look)
    return chosen


@contextmanager
def styled() -> Iterator[None]:
    """Apply our look, whatever the user's own matplotlib settings are."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has its own fonts.
        yield


def grid(panels: int, columns: int, panel_in: float, legend_in: float) -> tuple[Figure, list[Axes]]:
    """Return a page-wide figure of small panels, with room for a legend below."""
    rows = math.ceil(panels / columns)
    figure = Figure((WIDTH_IN, rows * panel_in + legend_in), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def legend(figure: Figure, entries: Sequence[tuple[str, Artist]], where: str, columns: int) -> None:
    """Add a legend outside the panels."""
    # Older matplotlib drops labels that start with an underscore, so the text is set afterwards.
    box = figure.legend(
        [handle for _, handle in entries],
        ["x"] * len(entries),
        loc=f"outside {where}",  # type: ignore[call-overload]
        ncols=columns,
        handlelength=2.4,
    )
    for text, (label, handle) in zip(box.get_texts(), entries, strict=True):
        text.set(text=shorten(label), gid=handle.get_gid())


def time_unit(longest_s: float) -> tuple[float, str]:
    """Return the seconds in the unit that suits a duration, and its name."""
    if longest_s >= 7200:
        return 3600.0, "hours"
    return (60.0, "minutes") if longest_s >= 600 else (1.0, "seconds")


def shorten(name: str, limit: int = 36) -> str:
    """Return a name that fits a figure, keeping both ends, where names tend to differ."""
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[1 - limit // 2 :]}"


def plain_log_ticks(axis: Axis, decades: float) -> None:
    """Label a logarithmic axis with few and plain numbers."""
    subs = (1, 2, 5) if decades < 1.2 else (1, 3) if decades < 2.2 else (1,)
    axis.set_major_locator(LogLocator(subs=subs, numticks=5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def to_svg(figure: Figure, name: str) -> str:
    """Return the figure as an element for an HTML page."""
    text = io.StringIO()
    # Figures on one page share their ids, and a clip path in a folded figure clips nothing.
    with matplotlib.rc_context({"svg.hashsalt": name}):
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=blank)
    figure.set_layout_engine("none")  # The layout is half the work, and a PDF can reuse it.
    return text.getvalue()[text.getvalue().index("<svg") :]


def to_pdf(figure: Figure, path: Path) -> None:
    """Save the figure with its text as text."""
    figure.savefig(path, format="pdf", metadata={"CreationDate": None})
