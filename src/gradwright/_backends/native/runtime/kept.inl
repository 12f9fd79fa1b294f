// Ways to keep less than a whole tensor for backward.

namespace gw::inline abi3 {
namespace {

// Below this many elements, the bookkeeping weighs about as much as what it saves.
constexpr int64_t kWorthShrinking = 1024;

// Whether `function.lean` may serve this call.
bool can_keep_less(const Function& function, c10::ArrayRef<IValue> inputs) {
  if (!function.lean) return false;
  bool large = false;
  for (const IValue& input : inputs) {
    if (!input.isTensor()) continue;
    if (!is_plain_cpu(input.toTensor())) return false;
    large |= input.toTensor().numel() >= kWorthShrinking;
  }
  // A leaf, such as a parameter, stays in memory anyway.
  if (const Postponed& postponed = function.lean->postponed; postponed.run) {
    const Tensor& input = inputs[postponed.input].toTensor();
    if (input.is_leaf() || (input.is_view() && input._base().is_leaf())) return false;
  }
  // Hooks must get the tensors that the Function saves.
  return large && !at::SavedTensorDefaultHooks::get_hooks();
}

// Eight bytes of a mask, each 0 or 1, are shifted past each other into one. So a block of 8 * n bytes becomes n.
constexpr int64_t kBitBlock = 64;

GW_INLINE void pack_blocks(const uint8_t* mask, uint8_t* bits, int64_t blocks) {
  for (int64_t block = 0; block < blocks; ++block, mask += 8 * kBitBlock, bits += kBitBlock) {
#pragma omp simd
    for (int64_t i = 0; i < kBitBlock; ++i) {
      uint8_t byte = 0;
#pragma GCC unroll 8
      for (int bit = 0; bit < 8; ++bit) byte |= mask[bit * kBitBlock + i] ? 1 << bit : 0;
      bits[i] = byte;
    }
  }
}

GW_INLINE void unpack_blocks(const uint8_t* bits, uint8_t* mask, int64_t blocks) {
  for (int64_t block = 0; block < blocks; ++block, bits += kBitBlock) {
    for (int bit = 0; bit < 8; ++bit, mask += kBitBlock) {
      uint8_t chosen = 1 << bit;
#pragma omp simd
      for (int64_t i = 0; i < kBitBlock; ++i) mask[i] = (bits[i] & chosen) != 0;
    }
  }
}

// What it takes to get a mask back from its bits.
class MaskLayout {
 public:
  static bool suits(const Tensor& mask) {
    return mask.defined() && is_plain_cpu(mask) && mask.scalar_type() == at::kBool && mask.numel() >= kWorthShrinking &&
           mask.is_non_overlapping_and_dense();
  }

  explicit MaskLayout(const Tensor& mask) : sizes_(mask.sizes()), strides_(mask.strides()) {}

  static Tensor pack(const Tensor& mask) {
    int64_t blocks = mask.numel() / kSpan, rest = mask.numel() % kSpan;
    Tensor packed = at::detail::empty_cpu({(blocks + (rest > 0)) * kBitBlock}, at::kByte);
    auto* from = static_cast<const uint8_t*>(mask.const_data_ptr());
    auto* to = packed.mutable_data_ptr<uint8_t>();
    in_parts(blocks, [&](int64_t first, int64_t count) { vectorised<pack_blocks>(from + first * kSpan, to + first * kBitBlock, count); });
    if (rest > 0) {
      uint8_t last[kSpan] = {};
      std::memcpy(last, from + blocks * kSpan, rest);
      vectorised<pack_blocks>(&last[0], to + blocks * kBitBlock, 1);
    }
    return packed;
  }

  Tensor unpack(const Tensor& packed) const {
    Tensor mask = at::detail::empty_strided_cpu(sizes_, strides_, at::kBool);
    prefer_huge_pages(mask);
    int64_t blocks = mask.numel() / kSpan, rest = mask.numel() % kSpan;
    auto* from = packed.const_data_ptr<uint8_t>();
    auto* to = static_cast<uint8_t*>(mask.mutable_data_ptr());
    in_parts(blocks, [&](int64_t first, int64_t count) { vectorised<unpack_blocks>(from + first * kBitBlock, to + first * kSpan, count); });
    if (rest > 0) {
      uint8_t last[kSpan];
      vectorised<unpack_blocks>(from + blocks * kBitBlock, &last[0], 1);
      std::memcpy(to + blocks * kSpan, last, rest);
    }
    return mask;
  }

 private:
  // The elements of a block.
  static constexpr int64_t kSpan = 8 * kBitBlock;

  static void in_parts(int64_t blocks, c10::function_ref<void(int64_t first, int64_t count)> work) {
    int64_t parts = std::min<int64_t>(blocks * kSpan / (8 * kGrain), at::get_num_threads());
    if (parts <= 1) return work(0, blocks);
    in_parallel(parts, [&](int64_t part) { work(blocks * part / parts, blocks * (part + 1) / parts - blocks * part / parts); });
  }

  Shape sizes_, strides_;
};

// Raises as a saved tensor does once it has been overwritten, without keeping its memory alive.
class VersionCheck {
 public:
  explicit VersionCheck(const Tensor& tensor)
      : original_(tensor.getIntrusivePtr()),
        counter_(tensor.unsafeGetTensorImpl()->version_counter()),
        version_(counter_.current_version()),
        edge_(torch::autograd::impl::gradient_edge(tensor)),
        sizes_(tensor.sizes()),
        type_(tensor.scalar_type()) {}

  void check() const {
    if (counter_.current_version() == version_) return;
    // The error is PyTorch's own, from a stand-in that goes through what the tensor went through.
    Tensor stand_in = at::detail::empty_strided_cpu(sizes_, Shape(sizes_.size(), 0), type_);
    auto original = original_.lock();
    auto edge = original ? torch::autograd::impl::gradient_edge(Tensor(original)) : edge_;
    if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(stand_in, edge);
    c10::VariableVersion counter(version_);
    torch::autograd::impl::set_version_counter(stand_in, counter);
    // A hook would turn the check off.
    bool was_tracing = at::SavedTensorDefaultHooks::set_tracing(true);
    auto restore = c10::make_scope_exit([&] { at::SavedTensorDefaultHooks::set_tracing(was_tracing); });
    torch::autograd::SavedVariable saved(stand_in, /*is_output=*/false);
    counter.set_version(counter_.current_version());
    saved.unpack();
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> original_;
  c10::VariableVersion counter_;
  uint32_t version_;
  torch::autograd::Edge edge_;
  Shape sizes_;
  at::ScalarType type_;
};

// Whether `tensor` is the only way left to reach its memory. Then not even `.data` or NumPy can change it.
bool is_alone(const Tensor& tensor) {
  using torch::autograd::impl::is_tensor_stealable;
  if (!is_plain_cpu(tensor) || !is_tensor_stealable(tensor)) return false;
  if (tensor.is_view()) {
    // The view holds its base, and so does this copy.
    Tensor base(tensor._base());
    if (!tensor.is_alias_of(base) || !is_tensor_stealable(base, 2)) return false;
  }
  // Memory that can't be resized belongs to someone else, such as an array or another process.
  return tensor.storage().use_count() == (tensor.is_view() ? 2 : 1) && tensor.storage().resizable();
}

// A saved input that backward only makes masks of. It is traded for those once it is alone.
class MaskSource {
 public:
  MaskSource(const Postponed& postponed, Value* arguments)
      : postponed_(postponed), version_(tensor_of(*arguments)) {
    std::move(arguments, arguments + postponed.arguments, std::back_inserter(arguments_));
  }

  // Returns whether the input is gone.
  bool shrink() {
    // Freeing a tensor may wait for Python's lock, so that happens after ours is released.
    std::vector<Value> freed;
    std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
    if (!lock || !is_alone(tensor_of(arguments_[0]))) return false;
    std::vector<Value> results(postponed_.results);
    try {
      run(results.data());
    } catch (const c10::Error&) {
      return false;  // Backward will raise it.
    }
    for (Value& result : results) {
      auto& layout = layouts_.emplace_back();
      if (!boxed(result).isTensor() || !MaskLayout::suits(tensor_of(result))) continue;
      layout.emplace(tensor_of(result));
      boxed(result) = MaskLayout::pack(tensor_of(result));
    }
    results_ = std::move(results);
    freed.swap(arguments_);
    return true;
  }

  void unpack(Value* out) {
    std::lock_guard<std::mutex> lock(mutex_);
    version_.check();
    if (!arguments_.empty()) return run(out);
    for (size_t i = 0; i < results_.size(); ++i) {
      out[i] = layouts_[i] ? wrap(layouts_[i]->unpack(tensor_of(results_[i]))) : results_[i];
    }
  }

 private:
  void run(Value* out) const {
    NoGrad no_grad;
    postponed_.run(arguments_.data(), out);
  }

  const Postponed& postponed_;
  VersionCheck version_;
  std::mutex mutex_;
  std::vector<Value> arguments_, results_;
  std::vector<std::optional<MaskLayout>> layouts_;
};

// The sources of this thread's latest calls that are still whole. Older ones are held by something that lasts.
constexpr size_t kMostWaiting = 16;
thread_local std::vector<std::weak_ptr<MaskSource>> waiting;

void shrink_later(const std::shared_ptr<MaskSource>& source) {
  if (waiting.size() >= kMostWaiting) waiting.erase(waiting.begin());
  waiting.push_back(source);
}

// No signal comes when a tensor is left alone, so each recorded call looks at those before it.
void shrink_waiting() {
  if (waiting.empty() || c10::InferenceMode::is_enabled()) return;
  for (const auto& candidate : std::exchange(waiting, {})) {
    if (auto source = candidate.lock(); source && !source->shrink()) shrink_later(source);
  }
}

// An output that the Function keeps on `ctx`. Holding it would make a cycle that is never freed, so this holds its memory.
class KeptOutput {
 public:
  explicit KeptOutput(const Tensor& output)
      : original_(output.getIntrusivePtr()), data_(output.tensor_data()), number_(output.output_nr()) {
    c10::TensorImpl& impl = *output.unsafeGetTensorImpl();
    if (!impl.get_backend_meta()) impl.set_backend_meta(c10::make_intrusive<c10::BackendMeta>());
    mark_ = impl.get_backend_meta_intrusive_ptr();
  }

  Tensor unpack(const char* name, versions::NodePtr<> node) const {
    if (auto original = original_.lock()) return Tensor(std::move(original));
    // `output.data = other` takes the mark away, which shows even after the output is gone.
    TORCH_CHECK(original_._unsafe_get_target()->get_backend_meta() == mark_.get(), "gradwright: ", name,
                " keeps its output on ctx, and was compiled assuming that the output's .data is not assigned before "
                "backward. Write with .data.copy_(...) instead.");
    return torch::autograd::make_variable(data_, torch::autograd::Edge(std::move(node), number_));
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> original_;
  c10::intrusive_ptr<c10::BackendMeta> mark_;
  Tensor data_;
  int64_t number_;
};

}  // namespace
}  // namespace gw::inline abi3
