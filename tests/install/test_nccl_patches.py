"""The C++ class that our Horovod keeps NCCL's faults in, compiled against a mock of NCCL."""

import subprocess
from pathlib import Path

import pytest

from hvdtrain.install import nccl_patches

pytestmark = pytest.mark.extended

MOCK = r"""
#include <cstdio>
#include <mutex>
#include <stdexcept>
#include <string>
#define NCCL_VERSION(major, minor, patch) (major * 10000 + minor * 100 + patch)
#define NCCL_VERSION_CODE NCCL_VERSION(2, 30, 7)
enum ncclResult_t { ncclSuccess, ncclSystemError };
using ncclComm_t = ncclResult_t*;  // a communicator is just its asynchronous state
void ncclCommAbort(ncclComm_t) { std::puts("abort"); }
const char* ncclGetErrorString(ncclResult_t) { return "system error"; }
const char* ncclGetLastError(ncclComm_t) { return "ibv_reg_mr failed"; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  std::puts("poll");
  *state = *comm;
  return ncclSuccess;
}
#define TRY(call) try { health.call; std::puts("ok"); } catch (std::exception& error) { std::puts(error.what()); }
"""
REASON = "failed: system error. NCCL's last warning: ibv_reg_mr failed"


def run(steps):
    """Returns the lines that the steps print, and those that go to the launcher's log."""
    main = f"int main() {{ NCCLHealth health; ncclResult_t state = ncclSuccess; ncclComm_t comm = &state; {steps} }}"
    Path("main.cc").write_text(MOCK + nccl_patches.HEALTH + main)
    subprocess.run(["c++", "-std=c++17", "-pthread", "main.cc", "-o", "main"], check=True, timeout=120)
    done = subprocess.run(["./main"], check=True, capture_output=True, text=True, timeout=30)
    return done.stdout.splitlines(), done.stderr.splitlines()


def test_a_failed_call_aborts_once_and_fails_all_that_follows_until_horovod_starts_again():
    printed, logged = run("""
        TRY(Fail("ncclAllReduce", ncclSystemError, comm))
        TRY(ThrowIfFailed()) TRY(Poll(&comm)) TRY(Fail("ncclGroupEnd", ncclSystemError, comm))
        health.Close(true); TRY(ThrowIfFailed())
        health.Reset(); TRY(ThrowIfFailed())""")
    assert printed == ["abort", *[f"ncclAllReduce {REASON}"] * 5, "ok"]
    assert logged == [f"ncclAllReduce {REASON}"]


def test_a_fault_during_a_collective_ends_the_wait_and_lasts():
    printed, _ = run("TRY(Poll(&comm)) state = ncclSystemError; TRY(Poll(&comm)) TRY(ThrowIfFailed())")
    assert printed == ["poll", "ok", "poll", *[f"A running NCCL collective {REASON}"] * 2]


def test_a_freed_communicator_is_not_polled_and_only_an_aborted_one_is_an_error():
    printed, logged = run("health.Close(false); TRY(Poll(&comm)) health.Close(true); TRY(Poll(&comm))")
    assert (printed, logged) == (["ok", "Horovod has been shut down, and has aborted NCCL."], [])
