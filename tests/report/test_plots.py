import re

import pytest

from truing.core.findings import Picture, Series
from truing.report.plots import picture_plot


@pytest.mark.parametrize(("ends", "label"), [([0.02, 0.2], "0.05"), ([3, 4.5], "4")])
def test_a_short_log_axis_shows_numbers_and_no_formulas(ends, label):
    picture = Picture(title="t", x_label="x", x_scale="log", series=[Series(label="a", x=ends, y=[0, 1])])
    texts = re.findall(r">([^<]+)</text>", picture_plot(picture))
    assert label in texts
    assert not any("$" in text for text in texts)
