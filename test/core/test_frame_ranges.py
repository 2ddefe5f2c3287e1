import pytest

from hb_detector import SettingError
from hb_detector.core.frame_ranges import format_ranges, group_ranges, parse_ranges


def test_ranges_round_trip():
    assert format_ranges(group_ranges([9, 3, 5, 4, 4])) == '3-5,9'
    assert parse_ranges('9, 3-5', 9) == [3, 4, 5, 9]


@pytest.mark.parametrize('text', ['0', '10', '5-3', '1,,2', 'a', '1-', '-1'])
def test_invalid_range_names_the_valid_numbers(text):
    with pytest.raises(SettingError, match='from 1 to 9'):
        parse_ranges(text, 9)
