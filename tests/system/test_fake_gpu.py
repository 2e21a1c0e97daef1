"""The CUDA path, on the fake tensors of tests/support/fake_cuda.py."""

import pytest

from tests.support import fake_cuda, jobs, pictures, toy
from tests.support.plain import plain_loop
from tests.workers.fake_gpu import VARIANTS

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def ranks_on_gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fake")
    pictures.data_set(folder / "data", train=12)
    preloading = ["env", *(f"{name}={value}" for name, value in fake_cuda.environment(folder).items())]
    output = jobs.run([*jobs.launcher(2), *preloading, *jobs.python("tests.workers.fake_gpu")], cwd=folder)
    assert "on a fake GPU" in output
    return [jobs.load(folder / f"rank{rank}.pt") for rank in range(2)]


def test_the_fake_notices_waits_mixed_devices_races_and_nondeterministic_kernels(ranks_on_gpu):
    planted = ranks_on_gpu[0]["planted"]
    assert planted["waits"] == 6
    assert "on the same device" in planted["mixed"]
    assert "another stream" in planted["race"]
    assert "does not have a deterministic implementation" in planted["atomics"]


@pytest.mark.parametrize("variant", [*VARIANTS, "files", "loop"])
def test_a_step_never_waits_for_the_device(ranks_on_gpu, variant):
    for rank in ranks_on_gpu:
        assert rank[variant]["waits"] == []


def test_training_on_it_matches_a_plain_loop(ranks_on_gpu):
    for rank in ranks_on_gpu:
        toy.assert_same_state(rank["fp32"]["state"], plain_loop()[0])
        assert rank["fp32"]["total"] == 45


def test_an_exact_run_on_it_matches_too_and_waits_only_after_a_backward_pass(ranks_on_gpu):
    for rank in ranks_on_gpu:
        toy.assert_same_state(rank["exact"]["state"], plain_loop()[0])
        # The other is of the toy's BatchNorm with momentum=None, whose stock code reads its counter.
        assert {wait.split(":")[0] for wait in rank["exact"]["waits"]} == {"sums.py", "task.py"}


def test_an_exact_run_with_adaptive_pooling_ends_as_on_the_cpu(ranks_on_gpu):
    on_cpu = toy.pooling_model()
    toy.trainer(net=on_cpu, train=toy.Images(augment=False), max_steps=7).fit()
    toy.assert_same_state(ranks_on_gpu[0]["exact pooling"]["state"], on_cpu.state_dict())


@pytest.mark.parametrize("name", ["alexnet", "vgg11", "googlenet"])
def test_models_with_adaptive_pooling_keep_their_gradients_in_deterministic_mode(ranks_on_gpu, name):
    assert ranks_on_gpu[0]["pooling models"][name] < 1e-4


def test_a_layer_without_a_deterministic_kernel_is_one_message_on_every_worker(ranks_on_gpu):
    for rank in ranks_on_gpu:
        code, message = rank["max pooling"]
        assert code == 2 and message.startswith("The model or its loss uses adaptive_max_pool2d_backward")


def test_a_deterministic_run_keeps_nccl_from_summing_in_the_switch(ranks_on_gpu):
    assert [rank["nvls"] for rank in ranks_on_gpu] == ["0", "0"]


def test_an_exact_run_is_refused_if_horovod_would_round_its_integers(ranks_on_gpu):
    for rank in ranks_on_gpu:
        code, message = rank["fused exact"]
        assert code == 2 and "HOROVOD_FUSION_THRESHOLD=0" in message


def test_a_gpu_that_torch_has_no_kernels_for_is_named_by_training_and_by_doctor(ranks_on_gpu):
    for rank in ranks_on_gpu:
        (code, message), (level, _, text, remedy) = rank["v100"]["training"], rank["v100"]["doctor"]
        assert (code, level) == (2, "problem")
        for words in (message, text + remedy):
            assert "is sm_70, and this torch is built for sm_75" in words and "install a torch" in words


def test_fp32_convolutions_have_no_tf32_though_the_script_has_chosen_it(ranks_on_gpu):
    assert ranks_on_gpu[0]["tf32"] == ["ieee"]


def test_images_are_normalised_on_the_side_stream_and_the_rest_runs_on_the_default_one(ranks_on_gpu):
    ran = ranks_on_gpu[0]["files"]["ran"]
    assert {name for name, is_default in ran if not is_default} >= {"_to_copy", "sub_", "div_"}
    wanted = {"record_stream", "roll", "convolution_backward", "_fused_sgd_", "_foreach_lerp_", "topk"}
    assert {name for name, is_default in ran if is_default} >= wanted


def test_validation_waits_no_more_often_for_more_batches(ranks_on_gpu):
    few, many = ranks_on_gpu[0]["validation"]
    assert 0 < few == many


def test_every_pass_over_the_data_prefetches_on_the_same_side_stream(ranks_on_gpu):
    assert ranks_on_gpu[0]["prefetched"] == [([0, 6, 12] * 2, 1)] * 2


def test_a_loop_gets_cudnns_search_for_the_usual_batch_and_tf32_in_training(ranks_on_gpu):
    seen = {kernels for rank in ranks_on_gpu for kernels in rank["loop"]["kernels"]}
    assert seen == {(True, 8, True, True), (True, 3, False, True), (False, 8, True, False), (False, 5, False, False)}
