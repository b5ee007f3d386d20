import pytest

from truing.core.wording import number


@pytest.mark.parametrize(
    ("value", "unit", "written"),
    [
        (-0.0001, "share", "0%"),
        (-0.0001, "share_change", "0%"),
        (0.0001, "share_change", "0%"),
        (-0.001, "share_change", "-0.1%"),
        (0.1, "share_change", "+10%"),
        (-0.0, "number", "0"),
        (1234.5, "number", "1,234"),
    ],
)
def test_a_number_has_a_sign_only_where_its_digits_show_one(value, unit, written):
    assert number(value, unit) == written
