"""The edits that make Horovod report a fault in NCCL, where it would crash or hang.

NCCL connects lazily, so a locked-memory limit, a hidden GPU or a dead InfiniBand port shows in the first allreduce,
while further gradient buckets are already queued behind it.
"""

from functools import partial

from hvdtrain.install.edit import Edit

_in_cuda = partial(Edit, "horovod/common/ops/cuda_operations.cc")
_in_nccl = partial(Edit, "horovod/common/ops/nccl_operations.cc")
_in_thread_pool = partial(Edit, "horovod/common/thread_pool.cc")

# Stock Horovod frees a failed communicator and hands the stale pointer to the next collective. Forgetting the pointer
# is not enough: this worker would then set up a new communicator, and wait for peers that never join it.
HEALTH = """
// Remembers NCCL's first fault until Horovod starts again. It also keeps the thread that polls a communicator apart
// from the thread that frees it.
class NCCLHealth {
public:
  void Reset() {
    std::lock_guard<std::mutex> lock(mutex_);
    fault_.clear();
    closed_ = false;
  }

  void ThrowIfFailed() {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!fault_.empty()) throw std::logic_error(fault_);
  }

  // Call it when a call has failed. Aborting the communicator releases the peers that wait for this worker.
  void Fail(const std::string& call, ncclResult_t result, ncclComm_t& comm) {
    std::lock_guard<std::mutex> lock(mutex_);
    Record(call, result);
    if (comm != nullptr) ncclCommAbort(comm);
    comm = nullptr;
    throw std::logic_error(fault_);
  }

  // Throws if a collective that is under way can no longer end.
  void Poll(const ncclComm_t* comm) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (fault_.empty() && !closed_) {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t result = ncclCommGetAsyncError(*comm, &state);
      if (result != ncclSuccess) Record("ncclCommGetAsyncError", result);
      if (state != ncclSuccess) Record("A running NCCL collective", state);
    }
    if (!fault_.empty()) throw std::logic_error(fault_);
  }

  // Call it before the communicators are freed. An elastic job aborts them, and any other lets its collectives end.
  void Close(bool aborts) {
    std::lock_guard<std::mutex> lock(mutex_);
    closed_ = true;
    if (aborts && fault_.empty()) fault_ = "Horovod has been shut down, and has aborted NCCL.";
  }

private:
  void Record(const std::string& call, ncclResult_t result) {
    if (!fault_.empty()) return;
    fault_ = call + " failed: " + ncclGetErrorString(result);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 13, 0)
    const std::string reason = ncclGetLastError(nullptr);  // NCCL keeps it even without NCCL_DEBUG
    if (!reason.empty()) fault_ += ". NCCL's last warning: " + reason;
#endif
    // The launcher may kill this worker before Python prints the error, if a peer fails from it and exits first.
    std::fprintf(stderr, "%s\\n", fault_.c_str());
  }

  std::mutex mutex_;
  std::string fault_;
  bool closed_ = false;
};
"""

_LASTING_FAULT = [
    _in_nccl('#include "nccl_operations.h"\n', "{}\n#include <cstdio>\n#include <mutex>\n"),
    _in_nccl(
        "void commDestroyOrAbort(ncclComm_t& nccl_comm, bool elastic) {\n",
        HEALTH
        + """
// It is never destroyed, since Horovod's threads can outlive static objects at exit.
static NCCLHealth& health = *new NCCLHealth();

void NCCLContext::ForgetFaults() { health.Reset(); }

{}  if (nccl_comm == nullptr) return;
""",
    ),
    _in_nccl(
        """    ncclCommAbort(nccl_comm);
    throw std::logic_error(std::string(op_name) +
                           " failed: " + ncclGetErrorString(nccl_result));
""",
        "    health.Fail(op_name, nccl_result, nccl_comm);\n",
    ),
    _in_nccl("void NCCLContext::ShutDown() {\n", "{}  health.Close(elastic);\n"),
    _in_nccl("  // Ensure NCCL communicator is in the map", "  health.ThrowIfFailed();\n{}"),
    _in_nccl(
        """  ncclResult_t nccl_async_err;
  auto nccl_err = ncclCommGetAsyncError(*nccl_comm_, &nccl_async_err);
  if (nccl_err != ncclSuccess) {
    throw std::logic_error(std::string("ncclGetAsyncError failed: ") +
                           ncclGetErrorString(nccl_err));
  }

  if (nccl_async_err != ncclSuccess) {
    // do not call ncclCommAbort(*nccl_comm_) from event polling thread to avoid
    // race condition
    throw std::logic_error(std::string("NCCL async error: ") +
                           ncclGetErrorString(nccl_async_err));
  }
""",
        "  health.Poll(nccl_comm_);\n",
    ),
    Edit("horovod/common/ops/nccl_operations.h", "  void ShutDown();\n", "{}\n  static void ForgetFaults();\n"),
    Edit("horovod/common/operations.cc", "  nccl_context.nccl_comms.resize(", "  NCCLContext::ForgetFaults();\n{}"),
]

_NO_HANG = [
    # Outside elastic jobs, Horovod asks for faults only once a collective has ended, which a failed one never does.
    _in_cuda(
        "      cudaError_t cuda_result = cudaEventSynchronize(*(event.event));\n",
        """      while (error_check_callback && cudaEventQuery(*(event.event)) == cudaErrorNotReady) {
        error_check_callback();
        std::this_thread::yield();
      }
{}""",
    ),
    # There, a fault would also be an uncaught exception. It becomes the collective's result.
    Edit(
        "horovod/common/ops/gpu_operations.cc",
        """            gpu_context->WaitForEvents(evt_queue, entries, timeline,
                                       error_check_callback);
""",
        """            try {
{}            } catch (std::exception& e) {
              gpu_evt_failed = true;
              gpu_evt_err_msg = e.what();
            }
""",
    ),
    # At a shutdown, the threads that wait for collectives would drop those still queued, whose callers wait for ever.
    _in_thread_pool("  while (running_) {", "  while (true) {"),
    _in_thread_pool("if (!running_) break;", "if (work_queue_.empty()) break;"),
]

# An abort ends NCCL's kernels, whose events then complete as if the sums were whole. So an elastic job must ask for
# faults after the event too, as the others do, or it would step on a partial sum and might commit the result.
_NO_PARTIAL_SUM = [
    _in_cuda(
        "        if (cuda_result == cudaSuccess) {\n",
        "{}          if (error_check_callback) error_check_callback();\n",
    ),
]

EDITS = _LASTING_FAULT + _NO_HANG + _NO_PARTIAL_SUM
