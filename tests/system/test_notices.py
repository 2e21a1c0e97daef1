from hvdtrain.system.notices import Notices


def test_notices_wait_until_they_can_be_shown_and_then_pass_at_once_in_order():
    notices, shown = Notices(), []
    notices.add("first")
    notices.extend(["second", "third"])
    notices.show_with(shown.append)
    assert shown == ["first", "second", "third"]
    notices.add("fourth")
    assert shown == ["first", "second", "third", "fourth"]


def test_the_same_notice_about_many_files_is_shown_once():
    notices, shown = Notices(), []
    few = [f"d/{name}.csv has no header." for name in "ab"]
    notices.extend([*few, *(f"d/scan {n}.csv is not used: line {n} is cut off." for n in range(300)), "last", "last"])
    notices.show_with(shown.append)
    many = "This holds for 300 files, of which this is the first: d/scan 0.csv is not used: line 0 is cut off."
    assert shown == [*few, many, "last"]
