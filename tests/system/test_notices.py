from hvdtrain.system.notices import Notices


def test_notices_wait_until_they_can_be_shown_and_then_pass_at_once_in_order():
    notices, shown = Notices(), []
    notices.add("first")
    notices.extend(["second", "third"])
    notices.show_with(shown.append)
    assert shown == ["first", "second", "third"]
    notices.add("fourth")
    assert shown == ["first", "second", "third", "fourth"]
