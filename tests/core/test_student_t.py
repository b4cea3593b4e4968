import pytest

from steplens.core.student_t import t_survival


@pytest.mark.parametrize(
    ("freedom", "at_5_percent", "at_half_a_percent"),
    # From the usual printed table.
    [
        (1, 6.314, 63.657),
        (2, 2.920, 9.925),
        (5, 2.015, 4.032),
        (10, 1.812, 3.169),
        (60, 1.671, 2.66),
    ],
)
def test_the_tail_equals_the_table(freedom, at_5_percent, at_half_a_percent):
    assert t_survival(at_5_percent, freedom) == pytest.approx(0.05, rel=0.002)
    assert t_survival(at_half_a_percent, freedom) == pytest.approx(0.005, rel=0.002)
    assert t_survival(-at_5_percent, freedom) == pytest.approx(0.95, rel=0.002)
