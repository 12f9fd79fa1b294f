// Runs a generated loop over tensors: checks, broadcasting, layout and threads.

namespace gw::inline abi1 {
namespace {

using Shape = c10::SmallVector<int64_t, 6>;

// Elements per call of a loop when some input has to be gathered. The copies then stay in the first-level cache.
constexpr int64_t kTile = 1024;
constexpr int64_t kGrain = 32768;

bool broadcast(Shape& shape, c10::IntArrayRef sizes) {
  if (sizes.size() > shape.size()) shape.insert(shape.begin(), sizes.size() - shape.size(), 1);
  int64_t* extent = shape.end() - sizes.size();
  for (int64_t size : sizes) {
    if (*extent == 1) *extent = size;
    if (size != 1 && size != *extent) return false;
    ++extent;
  }
  return true;
}

bool is_uniform(const Tensor& tensor) {
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) != 1 && tensor.stride(d) != 0) return false;
  }
  return true;
}

bool is_row_major(const Tensor& tensor) {
  int64_t outer = INT64_MAX;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) == 1 || tensor.stride(d) == 0) continue;
    if (tensor.stride(d) >= outer) return false;
    outer = tensor.stride(d);
  }
  return true;
}

// An input whose elements don't lie in the order of the loop.
class Scattered {
 public:
  Scattered(size_t operand, const Tensor& tensor, const Shape& shape)
      : operand(operand), uniform(is_uniform(tensor)), base_(tensor.const_data_ptr()), width_(tensor.itemsize()) {
    int64_t missing = static_cast<int64_t>(shape.size()) - tensor.dim();
    // From the innermost dimension outwards, merging those that continue one another.
    for (int64_t d = static_cast<int64_t>(shape.size()) - 1; d >= 0; --d) {
      if (shape[d] == 1) continue;
      int64_t stride = d < missing || tensor.size(d - missing) == 1 ? 0 : tensor.stride(d - missing);
      if (!sizes_.empty() && stride == strides_.back() * sizes_.back()) {
        sizes_.back() *= shape[d];
      } else {
        sizes_.push_back(shape[d]);
        strides_.push_back(stride);
      }
    }
  }

  void gather(void* tile, int64_t start, int64_t count) const {
    switch (width_) {
      case 1: return gather_as(static_cast<uint8_t*>(tile), start, count);
      case 2: return gather_as(static_cast<uint16_t*>(tile), start, count);
      case 4: return gather_as(static_cast<uint32_t*>(tile), start, count);
      default: return gather_as(static_cast<uint64_t*>(tile), start, count);
    }
  }

  size_t operand;
  bool uniform;

 private:
  template <class T>
  void gather_as(T* __restrict tile, int64_t start, int64_t count) const {
    const T* __restrict from = static_cast<const T*>(base_);
    if (uniform) return std::fill_n(tile, count, *from), void();
    Shape index(sizes_.size());
    for (size_t d = 0; d < sizes_.size(); start /= sizes_[d], ++d) {
      index[d] = start % sizes_[d];
      from += index[d] * strides_[d];
    }
    while (true) {
      int64_t run = std::min(count, sizes_[0] - index[0]), step = strides_[0];
      if (step == 0) {
        std::fill_n(tile, run, *from);
      } else {
        for (int64_t i = 0; i < run; ++i) tile[i] = from[i * step];
      }
      if ((count -= run) == 0) return;
      tile += run;
      from -= index[0] * step;
      index[0] = 0;
      for (size_t d = 1; from += strides_[d], ++index[d] == sizes_[d]; ++d) {
        from -= sizes_[d] * strides_[d];
        index[d] = 0;
      }
    }
  }

  const void* base_;
  size_t width_;
  Shape sizes_, strides_;
};

class Launch {
 public:
  Launch(const Kernel& kernel, const double* numbers) : kernel_(kernel), numbers_(numbers) {}

  // `step` is the size of an element, or zero for an operand that stays put.
  void add(const void* data, size_t step) {
    data_.push_back(const_cast<void*>(data));
    steps_.push_back(step);
  }

  void add_scattered(const Tensor& tensor, const Shape& shape) {
    scattered_.emplace_back(data_.size(), tensor, shape);
    add(nullptr, 0);
  }

  void run(int64_t begin, int64_t end) const {
    auto data = data_;
    std::unique_ptr<uint64_t[]> tiles(scattered_.empty() ? nullptr : new uint64_t[scattered_.size() * kTile]);
    for (int64_t start = begin, count; start < end; start += count) {
      count = scattered_.empty() ? end - start : std::min(kTile, end - start);
      for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<char*>(data_[i]) + start * steps_[i];
      for (size_t i = 0; i < scattered_.size(); ++i) {
        const Scattered& input = scattered_[i];
        data[input.operand] = &tiles[i * kTile];
        if (!input.uniform || start == begin) input.gather(data[input.operand], start, count);
      }
      kernel_.loop(data.data(), numbers_, count);
    }
  }

  // at::parallel_for is inline OpenMP, which would tie us to one compiler's runtime. An iterator over an output
  // reaches the same thread pool through libtorch.
  void run_in_parallel(const Tensor& output) const {
    Tensor flat = output.as_strided({output.numel()}, {1});
    auto iterator = at::TensorIteratorConfig().add_const_input(flat).build();
    const char* first = static_cast<const char*>(flat.const_data_ptr());
    auto part = [&, width = static_cast<int64_t>(flat.itemsize())](char** data, const int64_t*, int64_t count, int64_t) {
      int64_t begin = (data[0] - first) / width;
      run(begin, begin + count);
    };
    iterator.for_each(at::TensorIteratorBase::loop2d_t(part), kGrain);
  }

 private:
  const Kernel& kernel_;
  const double* numbers_;
  c10::SmallVector<void*, 8> data_;
  c10::SmallVector<size_t, 8> steps_;
  c10::SmallVector<Scattered, 2> scattered_;
};

bool suits(const Tensor& tensor, const Operand& operand) {
  return tensor.defined() && is_plain_cpu(tensor) && tensor.scalar_type() == static_cast<at::ScalarType>(operand.dtype) &&
         (tensor.dim() == 0) == operand.zero_dim && !(c10::GradMode::is_enabled() && tensor.requires_grad()) &&
         !torch::autograd::isFwGradDefined(tensor);
}

}  // namespace

bool fused(const Kernel& kernel, std::initializer_list<const Value*> inputs, std::initializer_list<double> numbers,
           std::initializer_list<Value*> outputs) {
  // The default dtype decides what `mask * 0.5` is, and a dispatch mode must see every operator.
  if (c10::get_default_dtype_as_scalartype() != at::kFloat || c10::impl::dispatch_mode_enabled()) return false;
  c10::SmallVector<const Tensor*, 8> given;
  Shape shape;
  for (const Value* input : inputs) {
    const Tensor& tensor = tensor_of(*input);
    if (!suits(tensor, kernel.inputs.begin()[given.size()]) || !broadcast(shape, tensor.sizes())) return false;
    given.push_back(&tensor);
  }
  for (uint32_t span : kernel.spans) {
    Shape part;
    for (size_t i = 0; i < given.size(); ++i) {
      if (span >> i & 1) broadcast(part, given[i]->sizes());
    }
    if (part != shape) return false;
  }

  // The outputs get the layout that eager would give them. Where inputs disagree about it, ATen decides.
  const Tensor* leader = nullptr;
  for (const Tensor* tensor : given) {
    if (!leader && !tensor->is_contiguous() && !is_row_major(*tensor)) leader = tensor;
  }
  auto follows = [&](const Tensor& tensor) {
    if (tensor.sizes() != c10::IntArrayRef(shape)) return false;
    return leader ? tensor.strides() == leader->strides() : tensor.is_contiguous();
  };
  if (leader) {
    if (!leader->is_non_overlapping_and_dense()) return false;
    for (const Tensor* tensor : given) {
      if (!follows(*tensor) && !is_uniform(*tensor)) return false;
    }
  }

  Launch launch(kernel, numbers.begin());
  for (const Tensor* tensor : given) {
    if (tensor->dim() == 0 || follows(*tensor)) {
      launch.add(tensor->const_data_ptr(), tensor->dim() == 0 ? 0 : tensor->itemsize());
    } else {
      launch.add_scattered(*tensor, shape);
    }
  }
  const Dtype* dtype = kernel.outputs.begin();
  for (Value* output : outputs) {
    auto type = static_cast<at::ScalarType>(*dtype++);
    Tensor made = leader ? at::detail::empty_strided_cpu(shape, leader->strides(), type) : at::detail::empty_cpu(shape, type);
    launch.add(made.mutable_data_ptr(), made.itemsize());
    boxed(*output) = std::move(made);
  }
  const Tensor& first = tensor_of(**outputs.begin());
  if (first.numel() >= 2 * kGrain && at::get_num_threads() > 1) {
    launch.run_in_parallel(first);
  } else {
    launch.run(0, first.numel());
  }
  return true;
}

}  // namespace gw::inline abi1
