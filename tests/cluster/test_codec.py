"""What workers send each other is plain data: it arrives as it was, and reading it runs nothing."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import pickle
import sys
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import HvdtrainError, InputError, TrainConfig
from hvdtrain.cluster import codec, rows
from hvdtrain.cluster.ending import Failure
from hvdtrain.config.schema import given as chosen
from hvdtrain.system.address import Address
from tests.support import jobs
from tests.support.tiers import extended
from tests.workers.plain_data import Planted


class Pair(NamedTuple):
    left: object
    right: object


class Colour(enum.IntFlag):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@dataclasses.dataclass
class Eager:
    name: str

    def __post_init__(self):
        Path(self.name).touch()

    def __reduce__(self):
        return type(self), (self.name,)

    def __setstate__(self, state):
        Path(state["name"]).touch()


@dataclasses.dataclass
class Finalised:
    name: str

    def __del__(self):
        Path(self.name).touch()


def sent(value):
    return codec.decode(codec.encode(value))


_keys = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
_values = st.recursive(
    _keys | st.floats() | st.complex_numbers() | st.fractions() | st.dates() | st.timedeltas() | st.uuids(),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(_keys | st.tuples(_keys), inner),
        st.builds(Pair, inner, inner),
        st.builds(Slotted, inner),
    ),
    max_leaves=12,
)


@given(_values)
def test_nested_values_arrive_with_their_types(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Failure("no luck", 2, "trace"),
        Address("s3://bucket/run"),
        Colour.RED | Colour.BLUE,
        Path("caf\udce9/a.png"),
        {1, "a", frozenset({2})},
        range(2, 9, 3),
        ["attached", 0],
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], maxlen=3),
        types.SimpleNamespace(a=1),
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        decimal.Decimal("0.10"),
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("cuda:1"),
        np.float32(0.1),
        np.float64(0.1),
        np.bool_(True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_records_and_the_standard_librarys_values_arrive(value):
    assert (type(arrived := sent(value)), arrived) == (type(value), value)


def test_a_config_still_knows_what_was_chosen():
    config = TrainConfig(epochs=90, data="photos", lr=0.1)
    assert (arrived := sent(config)) == config
    assert chosen(arrived) == chosen(config)


def test_tensors_and_arrays_arrive_bit_for_bit_and_can_be_changed():
    square = torch.randn(3, 3)
    tensors = [square.T, square[:, 1], square[0, 0], square.bfloat16(), square > 0, torch.empty(0, 4, dtype=torch.int8)]
    torch.testing.assert_close(sent(tensors), tensors, rtol=0, atol=0)
    arrays = [square.numpy().T, np.array(["a", "bc"]), np.array([[None, (1, 2)]], object), np.ones(2, "i1,>f8")]
    for arrived, array in zip(sent(arrays), arrays, strict=True):
        np.testing.assert_array_equal(arrived, array, strict=True)
        assert arrived.flags.writeable


def test_a_state_dict_keeps_its_layers_versions():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert sent(state)._metadata == state._metadata


def test_a_record_is_rebuilt_without_its_own_code():
    message = codec.encode(Eager("made")).replace(b"made", b"evil")
    assert codec.decode(message).name == "evil"
    assert not Path("evil").exists()


def test_what_is_not_plain_data_is_refused_by_its_sender():
    circle = []
    circle.append(circle)
    for value in (Planted(), print, Pair, circle, torch.eye(2).to_sparse(), np.ma.array([1], mask=[True])):
        for holder in ({"deep": [Pair(1, value)]}, np.array([None, Slotted(value)], object)):
            with pytest.raises(InputError, match="plain data only"):
                codec.encode(holder)


@pytest.mark.parametrize(
    "structure",
    [
        ["record", "subprocess.Popen", ["dict", "args", "touch ran"]],
        ["record", f"{__name__}.Finalised", ["dict", "name", "ran"]],
        ["record", "planted.Thing", ["dict"]],
        ["simple", "open", "ran", "w"],
        ["call", "os.mkdir", "ran"],
    ],
)
def test_a_forged_message_builds_nothing_and_imports_nothing(structure, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(HvdtrainError):
        codec.decode(codec.framed(json.dumps([structure, []]).encode()))
    assert not Path("ran").exists()
    assert "planted" not in sys.modules


def test_a_pickle_in_place_of_an_array_is_not_read():
    np.save("array.npy", np.array([Planted()], object))
    for content in (Path("array.npy").read_bytes(), pickle.dumps(Planted())):
        with pytest.raises(ValueError, match=r"allow_pickle|magic string"):
            codec.decode(codec.framed(json.dumps([["attached", 0], [["array"]]]).encode(), content))
    assert not Path("ran").exists()


def test_a_part_that_was_left_behind_gives_no_answer():
    left = sent(rows.NotSent("It is a cache."))
    for use in (lambda: left == left, lambda: {left}, lambda: f"{left}", lambda: bool(left), lambda: left.layers):
        with pytest.raises((InputError, AttributeError), match="It is a cache"):
            use()


def test_rows_that_begin_with_zero_are_joined_like_any():
    assert rows.joined([{"count": 0, "loss": None}, {"count": 2, "loss": None}]) == {"count": [0, 2], "loss": None}


@pytest.mark.launch
@pytest.mark.parametrize("how", [extended("gloo"), extended("mpirun"), "torchrun"])
def test_real_workers_exchange_outputs_and_records_and_no_pickle(how):
    jobs.run([*jobs.launcher(3, how), *jobs.python("tests.workers.plain_data")], timeout=400)
    assert sorted(path.name for path in Path().glob("passed*")) == ["passed0", "passed1", "passed2"]
    assert not Path("ran").exists()
