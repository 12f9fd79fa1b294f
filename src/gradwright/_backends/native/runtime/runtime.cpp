// The gradwright runtime: all the code that needs PyTorch's headers.
//
// Those headers take most of the time of the build, so the parts are compiled as one unit.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorIterator.h>
#include <ATen/Version.h>
#include <ATen/autocast_mode.h>
#include <ATen/FuncTorchTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "gradwright_math.h"
#include "torch_versions.h"

#include "values.inl"
#include "machine.inl"
#include "routines.inl"
#include "folds.inl"
#include "streams.inl"
#include "launch.inl"
#include "fused.inl"
#include "cpu_fused.inl"
#include "cuda_driver.inl"
#include "cuda_cubins.inl"
#include "cuda_layout.inl"
#include "cuda_fused.inl"
#include "cuda_trust.inl"
#include "kept.inl"
#include "node.inl"
#include "functional.inl"
#include "shaped.inl"
#include "operators.inl"
#include "units.inl"
