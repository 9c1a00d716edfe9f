"""Text labels for the points of a scatter plot, positioned so that they do not overlap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from ._figure import plain

#: Candidate positions of a label, in points from its dot, the nearest first.
OFFSETS = [(sign * dx, dy) for dx in (4, 22) for dy in (3, -11, 13, -21, 23, -31, 33) for sign in (1, -1)]
#: The later candidates are joined to their dot by a line.
ADJACENT_OFFSET_COUNT = 4


class PointLabels(NamedTuple):
    """The labels of one panel. The first get the best positions."""

    points: np.ndarray  # (labels x 2) data coordinates
    texts: list[str]


def label_points(
    axes: Sequence[Axes], labels: Sequence[PointLabels], *, circled: bool = False, font_size: str = "small"
) -> None:
    """Call this last, since the positions depend on the figure's layout."""
    panels = [
        (panel, panel_labels) for panel, panel_labels in zip(axes, labels, strict=True) if panel_labels.texts
    ]
    figures: set[Any] = {panel.get_figure(root=True) for panel, _ in panels}
    for figure in figures:
        figure.draw_without_rendering()
    for panel, (points, texts) in panels:
        occupied = [Bbox([dot - 2, dot + 2]) for dot in panel.transData.transform(points)]
        legend, frame = panel.get_legend(), panel.get_window_extent()
        if legend is not None and (box := legend.get_window_extent()).overlaps(frame):
            legend.set_loc(tuple(panel.transAxes.inverted().transform(box.p0)))
            occupied.append(box)
        if circled:
            panel.plot(*points.T, "o", color="black", fillstyle="none", markersize=5.5, markeredgewidth=0.6)
        for point, text in zip(points, texts, strict=True):
            occupied.append(_add_label(panel, point, text, font_size, occupied))


def _add_label(panel: Axes, point: np.ndarray, text: str, font_size: str, occupied: list[Bbox]) -> Bbox:
    """Use the first offset at which the label is inside the axes and overlaps nothing, and return its extent."""
    frame = panel.get_window_extent()
    label = panel.annotate(
        plain(text), (point[0], point[1]), OFFSETS[0], textcoords="offset points", size=font_size
    )
    for offset in [*OFFSETS, OFFSETS[0]]:
        label.set(position=offset, horizontalalignment="left" if offset[0] > 0 else "right")
        box = label.get_window_extent()
        if not box.count_overlaps(occupied) and np.allclose(Bbox.union([frame, box]).bounds, frame.bounds):
            break
    label.set(in_layout=False, bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5})
    if offset not in OFFSETS[:ADJACENT_OFFSET_COUNT]:
        end = panel.transData.inverted().transform(
            [box.x0 if offset[0] > 0 else box.x1, box.intervaly.mean()]
        )
        panel.plot(*np.transpose([point, end]), color="0.4", linewidth=0.5, scalex=False, scaley=False)
    return box
