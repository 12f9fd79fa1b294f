// Decides whether a CUDA kernel serves a call. Each variant must first give ATen's results once, on the device itself.

namespace gw::inline abi3 {
namespace {

// What this process knows of one kernel.
struct Record {
  static Record& of(const CudaKernel& kernel) {
    static std::mutex mutex;
    // Never freed: a backward may still run while the process ends.
    static auto& all = *new std::unordered_map<const CudaKernel*, Record>;
    std::lock_guard<std::mutex> lock(mutex);
    return all[&kernel];
  }

  // Null if that variant has not passed its trial.
  void* trusted(const std::string& key) {
    std::lock_guard<std::mutex> lock(mutex);
    auto found = functions.find(key);
    return found == functions.end() ? nullptr : found->second;
  }

  GW_RARE void drop(const CudaKernel& kernel, const std::string& reason) {
    if (!is_dropped.exchange(true)) {
      TORCH_WARN("gradwright has dropped its CUDA kernel for ", kernel.where, ", and runs PyTorch's operators there: ", reason);
    }
  }

  std::mutex mutex;
  std::unordered_map<std::string, void*> functions;
  std::atomic<bool> is_dropped = false;
};

// Some releases of PyTorch take the reciprocal of a number in double, and some in float. For this number, they differ.
GW_RARE bool inverts_in_double(c10::Device device) {
  constexpr double kNumber = 1.1;
  static_assert(static_cast<float>(1 / kNumber) != 1 / static_cast<float>(kNumber));
  static const bool answer =
      at::ones({1}, at::device(device).dtype(at::kFloat)).div(kNumber).item<float>() == static_cast<float>(1 / kNumber);
  return answer;
}

GW_RARE double epsilon(Dtype dtype) {
  return dtype == Dtype::bfloat16 ? 0x1p-7 : dtype == Dtype::float16 ? 0x1p-10 : dtype == Dtype::float32 ? 0x1p-23 : 0x1p-52;
}

}  // namespace

// The kernel's results, until ATen has made its own.
struct Trial {
  // As a share of a float, it is more than the maths library or the order of a sum should change.
  static constexpr float kNudge = 16 * 0x1p-23f;
  // Of the elements that needn't be exact, this share may be far off: a last bit can flip a spike.
  static constexpr double kFlipped = 0.01;
  // Elements are compared this many at a time, since the GPU may have little memory to spare.
  static constexpr int64_t kPiece = 1 << 22;

  // What one launch writes to each port. The stored inputs are left as they were.
  GW_RARE std::vector<Tensor> outcome(CudaFusion& fusion, float nudge) const {
    std::vector<Tensor> before;
    for (const Tensor& tensor : stored) before.push_back(tensor.defined() ? tensor.clone() : tensor);
    auto restore = [&] {
      for (size_t i = 0; i < stored.size(); ++i) {
        if (stored[i].defined()) stored[i].variable_data().copy_(before[i]);
      }
    };
    std::vector<Tensor> all;
    try {
      fusion.launch(function, nudge);
      all = fusion.written();
      for (size_t i = 0; i < all.size(); ++i) {
        // The last launch's results can stay where they are.
        if (all[i].defined() && (nudge || i < stored.size())) all[i] = nudge && kernel.exact.begin()[i] ? Tensor() : all[i].clone();
      }
    } catch (...) {
      restore();
      throw;
    }
    restore();
    return all;
  }

  GW_RARE void run(const Gpu& gpu, CudaFusion& fusion) {
    std::string inverts = c10::str("#define GW_INVERTS_IN_DOUBLE ", inverts_in_double(gpu.device), "\n");
    function = load_kernel(gpu, fusion.variant().definitions() + inverts, kernel.source);
    stored = fusion.written();
    stored.resize(description.inputs.size());
    if (std::find(kernel.exact.begin(), kernel.exact.end(), false) != kernel.exact.end()) {
      above = outcome(fusion, kNudge), below = outcome(fusion, -kNudge);
    }
    results = outcome(fusion, 0);
  }

  // Half the digits of the narrowest type in the kernel.
  GW_RARE double tolerance() const {
    double largest = 0;
    for (const Operand& operand : description.inputs) largest = std::max(largest, epsilon(operand.dtype));
    for (const Result& result : description.results) largest = std::max(largest, epsilon(result.dtype));
    return std::sqrt(largest);
  }

  GW_RARE int64_t count_differences(size_t port, const Tensor& atens) const {
    bool is_exact = kernel.exact.begin()[port];
    std::vector<Tensor> all{results[port].reshape(-1), atens.reshape(-1)};
    if (!is_exact) all.insert(all.end(), {above[port].reshape(-1), below[port].reshape(-1)});
    int64_t count = 0;
    for (int64_t start = 0; start < atens.numel(); start += kPiece) {
      auto piece = [&](size_t which) {
        Tensor some = all[which].slice(0, start, start + kPiece);
        return is_exact ? some : some.to(at::kDouble);
      };
      Tensor ours = piece(0), theirs = piece(1);
      Tensor agrees = ours.eq(theirs).logical_or(ours.ne(ours).logical_and(theirs.ne(theirs)));
      if (!is_exact) {
        Tensor size = theirs.abs().nan_to_num(0.0, 0.0);
        Tensor sensitivity = piece(2).sub(ours).abs().add(piece(3).sub(ours).abs()).nan_to_num(0.0, 0.0);
        agrees = agrees.logical_or(ours.sub(theirs).abs().le(size.add(size.median()).mul(tolerance()).add(sensitivity, 2)));
      }
      count += agrees.logical_not().sum().item<int64_t>();
    }
    return count;
  }

  GW_RARE Tensor atens(size_t port) const {
    return port < stored.size() ? stored[port] : tensor_of(*wanted[port - stored.size()]);
  }

  // Empty if there is none.
  GW_RARE std::string difference() const {
    for (size_t port = 0; port < results.size(); ++port) {
      if (!results[port].defined()) continue;
      Tensor ours = results[port], theirs = atens(port);
      if (ours.sizes() != theirs.sizes() || ours.dtype() != theirs.dtype() || ours.device() != theirs.device()) {
        return "a result has another shape, dtype or device than PyTorch's";
      }
      int64_t count = count_differences(port, theirs);
      if (count > (kernel.exact.begin()[port] ? 0 : kFlipped * ours.numel())) {
        return c10::str(count, " of the ", ours.numel(), " elements of a result differ from PyTorch's");
      }
    }
    return "";
  }

  GW_RARE void judge() {
    Record& record = Record::of(kernel);
    std::string reason;
    try {
      reason = difference();
    } catch (const c10::Error& error) {
      reason = error.msg();
    }
    if (!reason.empty()) return record.drop(kernel, reason);
    // The caller gets the kernel's own last bits, as it will in every later call.
    for (size_t port = 0; port < results.size(); ++port) {
      if (!results[port].defined()) continue;
      if (port < stored.size()) {
        stored[port].variable_data().copy_(results[port]);
      } else {
        boxed(*wanted[port - stored.size()]) = results[port];
      }
    }
    std::lock_guard<std::mutex> lock(record.mutex);
    record.functions[key] = function;
  }

  const CudaKernel& kernel;
  const Kernel& description;
  std::string key;
  std::vector<Value*> wanted;
  void* function = nullptr;
  // For each input: the caller's tensor, if the kernel overwrites it.
  std::vector<Tensor> stored = {};
  // For each port: what the kernel wrote as it is, and when nudged.
  std::vector<Tensor> results = {}, above = {}, below = {};
};

namespace {

// The operators of a loop over time have kernels of their own, and a trial is against ATen alone.
thread_local bool is_on_trial = false;

bool are_all(std::initializer_list<Value> devices, c10::Device own) {
  return std::all_of(devices.begin(), devices.end(), [&](const Value& each) {
    c10::Device device = boxed(each).toDevice();
    return device.is_cuda() && (device.has_index() ? device : c10::impl::VirtualGuardImpl(at::kCUDA).getDevice()) == own;
  });
}

}  // namespace

bool CudaAttempt::fused(std::initializer_list<Value> devices, const Kernel& description, std::initializer_list<const Value*> inputs,
                        std::initializer_list<double> numbers, std::initializer_list<Value*> results, const Trips* trips) {
  if (inputs.size() == 0 || !is_plain_cuda(tensor_of(**inputs.begin())) || !may_fuse(description, numbers, trips)) return false;
  if (is_on_trial || (!kernel_.holds_under_autocast && at::autocast::is_autocast_enabled(at::kCUDA))) return false;
  const Gpu* gpu = Gpu::get(tensor_of(**inputs.begin()).device());
  Record& record = Record::of(kernel_);
  if (!gpu || record.is_dropped || !are_all(devices, gpu->device)) return false;
  CudaFusion fusion(description, *gpu, numbers, trips);
  if (!fusion.take(inputs) || !fusion.make(results) || !fusion.connect()) return false;
  std::string key = fusion.variant().key() + static_cast<char>(gpu->device.index());
  BoundContext context(*gpu);
  if (void* function = record.trusted(key)) {
    fusion.note_writes();
    fusion.launch(function);
    fusion.deliver(results);
    return true;
  }
  // A trial waits for the device, which would spoil a graph that is being captured.
  if (fusion.is_captured()) return false;
  trial_ = new Trial{kernel_, description, key, results};
  is_on_trial = true;
  try {
    trial_->run(*gpu, fusion);
  } catch (const c10::Error& error) {
    // It doesn't compile, load or start, or there is no memory for the trial. ATen may well do.
    forget();
    record.drop(kernel_, error.msg());
  }
  return false;
}

void CudaAttempt::judge() { trial_->judge(); }

void CudaAttempt::forget() {
  is_on_trial = false;
  delete std::exchange(trial_, nullptr);
}

}  // namespace gw::inline abi3
