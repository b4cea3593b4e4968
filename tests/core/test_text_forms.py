import numpy as np
import pytest

from steplens import SteplensError
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.units import format_share, format_time, parse_time_range


@pytest.mark.parametrize(
    ("ns", "text"),
    [(0, "0"), (999, "999 ns"), (1500, "1.50 µs"), (99_960, "100 µs"), (999_600, "1.00 ms")],
)
def test_times_have_three_digits(ns, text):
    assert format_time(ns) == text


def test_a_share_is_never_rounded_to_nothing_or_everything():
    assert list(map(format_share, [0, 0.001, 0.5, 0.999, 1])) == [
        "0%",
        "<1%",
        "50%",
        ">99%",
        "100%",
    ]


def test_time_ranges():
    assert parse_time_range("10-20ms") == parse_time_range("10000us-0.02s") == (10**7, 2 * 10**7)
    for bad in ("10-20", "20ms-10ms", "ms", "1e9s-2s"):
        with pytest.raises(SteplensError, match="10ms-20ms"):
            parse_time_range(bad)


def test_number_sets():
    chosen = NumberSet.of("3, 5-7,10-")
    assert [n for n in range(12) if n in chosen] == [3, 5, 6, 7, 10, 11]
    assert str(NumberSet.of([7, 1, 2, 3])) == "1-3,7"
    assert str(NumberSet.of(np.array([4, 5]))) == "4-5"
    assert str(NumberSet.of(np.int64(0))) == "0"
    for bad in ("", "x", "5-3", "-1"):
        with pytest.raises(SteplensError):
            NumberSet.of(bad)


def test_notes_add_up_and_warnings_come_first():
    notes = Notes()
    notes.info("a", "{n} {file|files} in {braces}")
    for count in (1000, 0, 1):
        notes.warn("b", "{n} {launch has|launches have} none", count)
    assert [(note.message, note.count) for note in notes.formatted()] == [
        ("1,001 launches have none", 1001),
        ("1 file in {braces}", 1),
    ]
