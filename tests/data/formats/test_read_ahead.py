import threading
import time

from hvdtrain.data.formats.read_ahead import read_ahead


def test_after_a_slow_read_the_others_overlap_and_keep_their_order_and_errors():
    together = threading.Barrier(4, timeout=20)

    def read(number):
        if number == 0:
            time.sleep(0.01)
        elif number <= 4:
            together.wait()
        if number == 7:
            raise OSError("the seventh")
        return bytes([number])

    contents = [future.exception() or future.result() for future in read_ahead(read, range(50))]
    assert str(contents.pop(7)) == "the seventh"
    assert contents == [bytes([number]) for number in range(50) if number != 7]


def test_quick_reads_start_no_thread(monkeypatch):
    monkeypatch.setattr("hvdtrain.data.formats.read_ahead._SLOW_SECONDS", 600)
    readers = {future.result() for future in read_ahead(lambda _: threading.current_thread(), range(20))}
    assert readers == {threading.current_thread()}
