"""How gradients are grouped into buckets, and how they get into a bucket's flat buffer and out again."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hvdtrain.cluster.buckets import Bucket, cut, flat_views

MIB = 1 << 20


@given(st.lists(st.tuples(st.integers(0, 40 * MIB), st.sampled_from("aab")), min_size=1, max_size=40))
def test_buckets_hold_each_gradient_once_and_leave_in_the_order_in_which_they_fill(gradients):
    sizes, kinds = zip(*gradients, strict=True)
    buckets = cut(sizes, kinds)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(sizes)))
    assert [bucket[-1] for bucket in buckets] == sorted(max(bucket) for bucket in buckets)
    for bucket in buckets:
        assert len({kinds[index] for index in bucket}) == 1
        assert len(bucket) == 1 or sum(sizes[index] for index in bucket) <= (1 if bucket is buckets[-1] else 32) << 20


def test_the_last_bucket_is_small_and_the_ones_before_it_grow_up_to_32_mib():
    buckets = cut([MIB] * 100, ["float32"] * 100)
    assert [len(bucket) for bucket in buckets] == [15, 32, 32, 16, 4, 1]
    assert list(itertools.chain(*buckets)) == list(range(100))


@given(st.lists(st.lists(st.integers(1, 5), max_size=4), min_size=1, max_size=5), st.integers(0, 3))
def test_views_are_aligned_and_overlap_neither_each_other_nor_the_spare_elements(shapes, spare):
    flat, views = flat_views([torch.empty(shape) for shape in shapes], torch.float64, spare)
    assert [list(view.shape) for view in views] == shapes
    assert flat.dtype == torch.float64
    for number, view in enumerate(views, 1):
        assert not view.any()
        assert view.storage_offset() % 16 == 0
        view.fill_(number)
    assert flat.long().bincount().tolist()[1:] == [view.numel() for view in views]
    assert not flat[len(flat) - spare :].any()


def test_a_view_has_its_parameters_memory_format():
    weight = torch.empty(4, 3, 2, 2).to(memory_format=torch.channels_last)
    _, (view,) = flat_views([weight], torch.float32)
    assert view.stride() == weight.stride() == (12, 1, 6, 3)


def parameters_with(*gradients):
    parameters = [nn.Parameter(torch.zeros(3)) for _ in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None if gradient is None else torch.tensor(gradient)
    return parameters


def gradients_of(parameters):
    return [None if parameter.grad is None else parameter.grad.tolist() for parameter in parameters]


def test_what_is_done_to_the_flat_buffer_reaches_the_gradients_of_the_used_parameters():
    parameters = parameters_with([1.0, 2, 3], None, None, [0.0, 7, 0])
    parameters[3].grad = parameters[3].grad.to_sparse()
    bucket = Bucket(parameters)
    bucket.fill()
    bucket.release()
    assert bucket.is_present == [True, False, False, True]
    assert gradients_of(parameters) == [None] * 4

    bucket.flat += 10  # what the other workers have sent
    bucket.hand_out([2, 1, 0, 1])
    assert gradients_of(parameters) == [[11, 12, 13], [10, 10, 10], None, [10, 17, 10]]


def test_a_missing_gradient_is_sent_as_zeros_and_not_as_the_previous_steps():
    parameters = parameters_with([1.0, 2, 3], [4.0, 5, 6])
    bucket = Bucket(parameters)
    bucket.fill()
    parameters[0].grad = None
    bucket.fill()
    bucket.hand_out([1, 1])
    assert gradients_of(parameters) == [[0, 0, 0], [4, 5, 6]]


def test_adopted_gradients_accumulate_inside_the_bucket():
    used, unused = parameters = parameters_with([1.0, 2, 3], None)
    bucket = Bucket(parameters)
    bucket.adopt()
    (10 * used).sum().backward()
    assert bucket.flat[:3].tolist() == used.grad.tolist() == [11, 12, 13]
    assert unused.grad is None


def test_a_gradient_that_comes_after_its_bucket_has_left_is_added():
    parameters = parameters_with([1.0, 2, 3], [4.0, 5, 6])
    bucket = Bucket(parameters)
    bucket.fill()
    bucket.release()
    parameters[1].grad = torch.full([3], 100.0)
    bucket.add_late()
    bucket.hand_out([1, 1])
    assert gradients_of(parameters) == [[1, 2, 3], [104, 105, 106]]
