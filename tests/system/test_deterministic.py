import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.system import deterministic

SIDES = st.tuples(st.integers(1, 15), st.integers(1, 15))


@given(SIDES, SIDES, st.sampled_from([(3,), (2, 3)]))
def test_the_pooling_gradient_is_torchs_for_any_sizes(sides, pooled_sides, leading):
    inputs = torch.zeros(*leading, *sides, dtype=torch.float64, requires_grad=True)
    outputs = F.adaptive_avg_pool2d(inputs, pooled_sides)
    of_outputs = torch.rand(outputs.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    (expected,) = torch.autograd.grad(outputs, inputs, of_outputs)
    torch.testing.assert_close(deterministic.adaptive_pooling_gradient(of_outputs, inputs), expected)


def test_it_keeps_the_type_and_the_layout_and_an_overflow_stays_in_its_window():
    inputs = torch.zeros(2, 3, 4, 4, dtype=torch.float16).contiguous(memory_format=torch.channels_last)
    of_outputs = torch.ones(2, 3, 2, 2, dtype=torch.float16)
    of_outputs[0, 0, 1, 1] = torch.inf
    gradient = deterministic.adaptive_pooling_gradient(of_outputs, inputs)
    assert (gradient.dtype, gradient.stride()) == (inputs.dtype, inputs.stride())
    assert (gradient.isinf().sum(), gradient.isnan().sum()) == (4, 0)


@pytest.mark.parametrize("scripts_mode", [False, True])
def test_undoing_restores_the_scripts_mode_and_torchs_kernel(scripts_mode):
    def is_replaced():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_adaptive_avg_pool2d_backward", "AutogradCUDA")

    deterministic.undo()
    torch.use_deterministic_algorithms(scripts_mode)
    try:
        deterministic.turn_on(fills_new_tensors=True)
        assert torch.are_deterministic_algorithms_enabled() and is_replaced()
        deterministic.undo()
        assert torch.are_deterministic_algorithms_enabled() == scripts_mode and not is_replaced()
    finally:
        torch.use_deterministic_algorithms(False)
