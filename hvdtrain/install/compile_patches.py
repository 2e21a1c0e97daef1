"""The edits that let Horovod 0.28.1 compile with current PyTorch, compilers and Python."""

from hvdtrain.install.edit import Edit

EDITS = [
    # torch's headers need C++20. The rest must be at least 17, or kDefaultTimeout is defined twice.
    Edit("horovod/torch/CMakeLists.txt", "CXX_STANDARD 14", "CXX_STANDARD 20"),
    Edit("CMakeLists.txt", "CXX_STANDARD 14", "CXX_STANDARD 17"),
    Edit("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++17"),
    Edit("horovod/common/ops/cuda/CMakeLists.txt", "CUDA_STANDARD 11", "CUDA_STANDARD 17"),
    # A CUDA build of torch and any nvcc on PATH would turn a CPU build into a CUDA build.
    Edit(
        "cmake/Modules/FindPytorch.cmake",
        "if(Pytorch_ROCM)",
        "if(NOT HAVE_CUDA)\n    set(Pytorch_CUDA FALSE)\nendif()\n{}",
    ),
    Edit("CMakeLists.txt", "if(CMAKE_CUDA_COMPILER)", "if(CMAKE_CUDA_COMPILER AND HOROVOD_GPU_OPERATIONS)"),
    # Debug information is over nine tenths of the wheel.
    Edit("setup.py", "'RelWithDebInfo'", "'Release'"),
    # From gcc 13 on, these headers no longer come with others.
    Edit("horovod/common/common.h", "#include <string>", "#include <cstdint>\n#include <stdexcept>\n{}"),
    Edit("horovod/common/group_table.h", "#include <mutex>", "#include <cstdint>\n#include <string>\n{}"),
    # gcc 15 takes <cstdint> from still more files, Gloo's among them.
    Edit(
        "CMakeLists.txt",
        "set(CMAKE_CXX_STANDARD_REQUIRED ON)",
        "{}\nadd_compile_options($<$<COMPILE_LANGUAGE:CXX>:-includecstdint>)",
    ),
    # New compilers refuse an assignment to these, even in a template that is never used.
    Edit("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "pointer const data_;", "pointer data_;"),
    Edit("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "const size_type count_;", "size_type count_;"),
    # Python 3.12 has no distutils.
    Edit("horovod/runner/js_run.py", "distutils.spawn import", "shutil import which as"),
    Edit(
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
]
