// Decides whether a kernel can stand for its operators on these tensors, and makes its results as eager would.

namespace gw::inline abi3 {
namespace {

at::ScalarType scalar_type(Dtype dtype) { return static_cast<at::ScalarType>(dtype); }

// Counts a negative `dim` from the end. False if it is out of range.
bool wrap_dim(int64_t& dim, int64_t rank) {
  if (dim < 0) dim += rank;
  return 0 <= dim && dim < rank;
}

// `dims` as bits, or nothing if ATen would raise.
std::optional<uint64_t> dim_set(std::initializer_list<int64_t> dims, int64_t rank) {
  uint64_t set = 0;
  for (int64_t dim : dims) {
    if (!wrap_dim(dim, rank) || set >> dim & 1) return std::nullopt;
    set |= uint64_t{1} << dim;
  }
  return dims.size() ? set : (uint64_t{1} << rank) - 1;
}

Shape without(c10::IntArrayRef items, int64_t index) {
  Shape rest(items.begin(), items.end());
  rest.erase(rest.begin() + index);
  return rest;
}

// A tensor, or the first of its slices.
struct Source {
  c10::IntArrayRef sizes() const { return dim < 0 ? tensor->sizes() : c10::IntArrayRef(slice_sizes); }
  c10::IntArrayRef strides() const { return dim < 0 ? tensor->strides() : c10::IntArrayRef(slice_strides); }

  void slice_along(int64_t along) {
    slice_sizes = without(tensor->sizes(), along), slice_strides = without(tensor->strides(), along);
    dim = along;
  }

  // If all inputs are, then eager's results are contiguous.
  bool is_row_major() const {
    if (tensor->is_contiguous()) return true;
    int64_t outer = INT64_MAX;
    for (size_t d = 0; d < sizes().size(); ++d) {
      if (sizes()[d] == 1 || strides()[d] == 0) continue;
      if (strides()[d] >= outer) return false;
      outer = strides()[d];
    }
    return true;
  }

  const Tensor* tensor;
  int64_t dim = -1;
  Shape slice_sizes, slice_strides;
};

// A sum that is taken as the tiles go by. Each chunk of the loop has totals of its own, so that no two threads share any.
struct Sum {
  template <class T>
  void deliver(const Tensor& tensor, int64_t count) const {
    using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
    T* out = static_cast<T*>(tensor.mutable_data_ptr());
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(static_cast<Real>(totals[i]) / static_cast<Real>(divisor));
  }

  Tensor finish() {
    auto type = scalar_type(result->dtype);
    if (terms.defined()) {
      Tensor sum = at::sum(terms, c10::IntArrayRef(result->dims), result->keepdim);
      return (divisor == 1 ? sum : sum.div_(divisor)).to(type);
    }
    int64_t count = product(sizes);
    for (int64_t left = totals.size(), half; (half = left / count / 2 * count) > 0; left -= half) {
      for (int64_t i = 0; i < half; ++i) totals[i] += totals[left - half + i];
    }
    Tensor made = at::detail::empty_cpu(sizes, type);
    switch (result->dtype) {
      case Dtype::float64: deliver<double>(made, count); break;
      case Dtype::float32: deliver<float>(made, count); break;
      case Dtype::float16: deliver<at::Half>(made, count); break;
      default: deliver<at::BFloat16>(made, count);
    }
    return made;
  }

  size_t index;
  const Result* result;
  Shape sizes;
  int64_t divisor = 1;
  std::vector<double> totals;
  // Where the totals would be nearly as many as the terms, those are kept instead, for ATen to add up.
  Tensor terms;
};

// One call of `fused`. Nothing that the caller can see changes before `run`.
class Fusion {
 public:
  Fusion(const Kernel& kernel, const double* numbers, const Trips* trips) : kernel_(kernel), launch_{kernel, numbers, trips} {}

  bool take(std::initializer_list<const Value*> inputs) {
    for (const Value* input : inputs) {
      const Operand& operand = kernel_.inputs.begin()[sources_.size()];
      Source& source = sources_.emplace_back(Source{&tensor_of(*input)});
      if (!suits(*source.tensor, operand) || (operand.sliced && !take_slices(source, operand))) return false;
      if (source.sizes().empty() != (operand.level == Level::scalar) || !broadcast(shape_, source.sizes())) return false;
      row_major_ &= source.is_row_major();
    }
    launch_.total = product(shape_);
    if (launch_.total == 0 || shape_.size() >= 64 || (kernel_.row_dims.size() && !find_rows())) return false;
    // Rows and trips run in row-major order only.
    if (!row_major_ && (launch_.columns || launch_.trips)) return false;
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (kernel_.inputs.begin()[i].stored && !is_apart(sources_[i])) return false;
    }
    return std::all_of(kernel_.spans.begin(), kernel_.spans.end(), [this](uint64_t span) { return spans_loop(span); });
  }

  bool make(std::initializer_list<Value*> wanted) {
    made_.resize(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Result& result = kernel_.results.begin()[i];
      if (wanted.begin()[i] && !(is_sum(result) ? plan_sum(i, result) : allocate(made_[i], result))) return false;
    }
    return true;
  }

  void run(std::initializer_list<Value*> wanted) {
    choose_order();
    for (size_t i = 0; i < sources_.size(); ++i) connect_input(sources_[i], kernel_.inputs.begin()[i]);
    for (size_t i = 0; i < made_.size(); ++i) connect_result(made_[i], kernel_.results.begin()[i]);
    int64_t least_chunk = 0;
    for (Sum& sum : sums_) least_chunk = std::max(least_chunk, connect_sum(sum));
    launch_.cut(least_chunk);
    plan_caching();
    for (Sum& sum : sums_) {
      Port& port = launch_.ports[sources_.size() + sum.index];
      sum.totals.resize(port.totals * launch_.chunks());
      if (port.totals) port.data = reinterpret_cast<char*>(sum.totals.data());
    }
    launch_.run();
    for (Sum& sum : sums_) made_[sum.index] = sum.finish();
    for (size_t i = 0; i < made_.size(); ++i) {
      if (Value* value = wanted.begin()[i]) boxed(*value) = std::move(made_[i]);
    }
  }

 private:
  // A chunk has at least this many terms for each of its totals.
  static constexpr int64_t kTermsPerTotal = 32;

  static bool is_sum(const Result& result) { return result.form == Form::sum || result.form == Form::mean; }
  int64_t rank() const { return static_cast<int64_t>(shape_.size()); }

  static bool suits(const Tensor& tensor, const Operand& operand) {
    return tensor.defined() && is_plain_cpu(tensor) && tensor.scalar_type() == scalar_type(operand.dtype) &&
           !(c10::GradMode::is_enabled() && tensor.requires_grad()) && !torch::autograd::isFwGradDefined(tensor);
  }

  bool take_slices(Source& source, const Operand& operand) {
    int64_t dim = operand.dim;
    if (!wrap_dim(dim, source.tensor->dim())) return false;
    source.slice_along(dim);
    double size = static_cast<double>(source.tensor->size(dim));
    for (int64_t trip = 0; trip < launch_.trips->size(); ++trip) {
      double index = (*launch_.trips)[trip][launch_.indices];
      if (index < -size || index >= size) return false;
    }
    ++launch_.indices;
    return true;
  }

  // Whether each element that is stored is seen by one element of the loop only. Then tiles can't disturb each other.
  bool is_apart(const Source& stored) const {
    auto clashes = [&](const Source& other) {
      return share_memory(*other.tensor, *stored.tensor) && (other.tensor != stored.tensor || other.dim != stored.dim);
    };
    return stored.tensor->is_non_overlapping_and_dense() && std::none_of(sources_.begin(), sources_.end(), clashes);
  }

  bool find_rows() {
    int64_t outer = rank() - static_cast<int64_t>(kernel_.row_dims.size());
    if (outer < 0 || dim_set(kernel_.row_dims, rank()) != (uint64_t{1} << rank()) - (uint64_t{1} << outer)) return false;
    row_shape_ = shape_;
    std::fill(row_shape_.begin() + outer, row_shape_.end(), 1);
    launch_.columns = launch_.total / product(row_shape_);
    Shape all = row_shape_;
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (kernel_.inputs.begin()[i].level == Level::row) broadcast(all, sources_[i].sizes());
    }
    return all == row_shape_;
  }

  bool spans_loop(uint64_t span) const {
    Shape part = span & kRowSpan ? row_shape_ : Shape();
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (span >> i & 1) broadcast(part, sources_[i].sizes());
    }
    return part == shape_;
  }

  // Eager's converted copy is dense, and then has a say in the layout that the original hasn't.
  bool converts_what_is_expanded(const Result& result) const {
    bool is_mixed = false, is_expanded = false;
    for (int input : result.like) {
      const Tensor& tensor = *sources_[input].tensor;
      is_mixed |= tensor.dtype() != sources_[*result.like.begin()].tensor->dtype();
      is_expanded |= at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
    }
    return is_mixed && is_expanded;
  }

  bool allocate(Tensor& made, const Result& result) const {
    auto type = scalar_type(result.dtype);
    if (result.form == Form::stack) {
      int64_t dim = *result.dims.begin();
      if (!wrap_dim(dim, rank() + 1)) return false;
      Shape sizes = shape_;
      sizes.insert(sizes.begin() + dim, launch_.trips->size());
      made = at::detail::empty_cpu(sizes, type);
    } else if (result.level != Level::element) {
      made = at::detail::empty_cpu(result.level == Level::row ? row_shape_ : Shape(), type);
    } else if (row_major_ || result.like.size() == 0) {
      made = at::detail::empty_cpu(shape_, type);
    } else {
      // Eager's layout comes from an iterator, so this one's does.
      if (converts_what_is_expanded(result)) return false;
      at::TensorIteratorConfig config;
      config.check_all_same_dtype(false).declare_static_dtype_and_device(type, at::kCPU).add_owned_output(Tensor());
      for (int input : result.like) config.add_const_input(*sources_[input].tensor);
      made = config.build().output();
      if (made.sizes() != c10::IntArrayRef(shape_)) return false;
    }
    prefer_huge_pages(made);
    return true;
  }

  bool plan_sum(size_t index, const Result& result) {
    auto dims = dim_set(result.dims, rank());
    if (!dims) return false;
    Sum& sum = sums_.emplace_back(Sum{index, &result});
    for (int64_t d = 0; d < rank(); ++d) {
      bool summed = *dims >> d & 1;
      if (!summed || result.keepdim) sum.sizes.push_back(summed ? 1 : shape_[d]);
    }
    if (result.form == Form::mean) sum.divisor = launch_.total / product(sum.sizes);
    return true;
  }

  // The loop follows the memory of its first result. With only sums, it follows an input.
  void choose_order() {
    for (int64_t d = rank() - 1; d >= 0; --d) order_.push_back(d);
    if (row_major_) return;
    auto is_whole = [&](const Tensor& tensor) {
      return tensor.defined() && tensor.sizes() == c10::IntArrayRef(shape_) && tensor.is_non_overlapping_and_dense();
    };
    const Tensor* leader = std::find_if(made_.begin(), made_.end(), is_whole);
    for (const Source& source : sources_) {
      if (leader == made_.end() && is_whole(*source.tensor)) leader = source.tensor;
    }
    if (leader == made_.end()) return;
    std::stable_sort(order_.begin(), order_.end(), [&](int64_t a, int64_t b) { return leader->stride(a) < leader->stride(b); });
  }

  void connect(Port& port, const Source& source) const {
    const Tensor& tensor = *source.tensor;
    port.data = static_cast<char*>(port.written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()));
    port.width = tensor.itemsize();
    bool in_order = row_major_ && source.dim < 0 && port.level == Level::element && tensor.is_contiguous() &&
                    tensor.numel() == launch_.total;
    port.dense = port.level == Level::element && product(source.sizes()) == launch_.total;
    if (in_order || port.level == Level::scalar) return;
    port.stream = Stream(source.sizes(), source.strides(), port.level == Level::row ? row_shape_ : shape_, order_);
  }

  // `column` is that of the trips' indices. With none, each trip has the slice of its own number.
  void place_slices(Port& port, const Source& source, std::optional<int> column) {
    port.sliced = true, port.first_offset = launch_.offsets.size();
    int64_t size = source.tensor->size(source.dim), bytes = source.tensor->stride(source.dim) * source.tensor->element_size();
    for (int64_t trip = 0; trip < launch_.trips->size(); ++trip) {
      int64_t index = column ? static_cast<int64_t>((*launch_.trips)[trip][*column]) : trip;
      launch_.offsets.push_back((index < 0 ? index + size : index) * bytes);
    }
  }

  void connect_input(const Source& source, const Operand& operand) {
    Port& port = launch_.ports.emplace_back();
    port.level = operand.level, port.read = operand.read, port.written = operand.stored;
    int column = operand.sliced ? columns_taken_++ : -1;
    if (operand.stored) {
      torch::autograd::impl::bump_version(*source.tensor);
      prefer_huge_pages(*source.tensor);
    }
    if (!operand.read && !operand.stored) return;
    if (operand.sliced) place_slices(port, source, column);
    connect(port, source);
  }

  void connect_result(const Tensor& made, const Result& result) {
    Port& port = launch_.ports.emplace_back();
    port.level = result.level, port.written = true;
    if (!made.defined()) return;
    Source source{&made};
    if (result.form == Form::stack) {
      source.slice_along(c10::maybe_wrap_dim(*result.dims.begin(), made.dim()));
      place_slices(port, source, std::nullopt);
    }
    connect(port, source);
  }

  // Returns the least length of a chunk.
  int64_t connect_sum(Sum& sum) {
    Port& port = launch_.ports[sources_.size() + sum.index];
    auto type = sum.result->dtype == Dtype::float64 ? at::kDouble : at::kFloat;
    int64_t count = product(sum.sizes), chunk = std::max(kGrain / 2, kTermsPerTotal * count);
    Shape strides(shape_.size());
    if (launch_.total > kGrain && launch_.total < 2 * chunk) {
      for (int64_t stride = 1; int64_t d : order_) strides[d] = std::exchange(stride, stride * shape_[d]);
      sum.terms = at::detail::empty_strided_cpu(shape_, strides, type);
      connect(port, Source{&sum.terms});
      return 0;
    }
    uint64_t dims = *dim_set(sum.result->dims, rank());
    for (int64_t d = rank() - 1, stride = 1; d >= 0; --d) {
      if (!(dims >> d & 1)) strides[d] = std::exchange(stride, stride * shape_[d]);
    }
    port.stream = Stream(shape_, strides, shape_, order_);
    port.width = c10::elementSize(type), port.totals = count;
    return chunk;
  }

  void plan_caching() {
    size_t bytes = 0;
    for (const Port& port : launch_.ports) {
      if (port.dense) bytes += launch_.total * port.width * (port.sliced ? launch_.trips->size() : 1);
    }
    launch_.is_large = outgrows_cache(bytes);
    if (!launch_.is_large || !can_bypass_cache()) return;
    for (size_t i = 0; i < launch_.ports.size(); ++i) {
      Port& port = launch_.ports[i];
      // Trips give a whole result the time to arrive in the cache, and may read what earlier ones have stored.
      bool is_awaited = launch_.trips && (!port.sliced || (i < sources_.size() && is_read(*sources_[i].tensor)));
      port.bypasses = port.dense && port.written && port.stream.is_contiguous() && !is_awaited;
    }
  }

  bool is_read(const Tensor& tensor) const {
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (sources_[i].tensor == &tensor && launch_.ports[i].read) return true;
    }
    return false;
  }

  const Kernel& kernel_;
  Launch launch_;
  c10::SmallVector<Source, 6> sources_;
  c10::SmallVector<Tensor, 4> made_;
  std::vector<Sum> sums_;
  Shape shape_, row_shape_, order_;
  bool row_major_ = true;
  int columns_taken_ = 0;
};

bool numbers_fit(const Kernel& kernel, const double* numbers, int64_t count) {
  auto too_large = [&](double number) { return std::abs(number) > kernel.largest_number && std::isfinite(number); };
  return std::none_of(numbers, numbers + count, too_large);
}

}  // namespace

bool fused(const Kernel& kernel, std::initializer_list<const Value*> inputs, std::initializer_list<double> numbers,
           std::initializer_list<Value*> results, const Trips* trips) {
  // The default dtype decides what `mask * 0.5` is, and a dispatch mode must see every operator.
  if (c10::get_default_dtype_as_scalartype() != at::kFloat || c10::impl::dispatch_mode_enabled()) return false;
  if (!numbers_fit(kernel, numbers.begin(), numbers.size())) return false;
  if (trips && (trips->size() == 0 || !numbers_fit(kernel, (*trips)[0], trips->size() * trips->width()))) return false;
  Fusion fusion(kernel, numbers.begin(), trips);
  if (!fusion.take(inputs) || !fusion.make(results)) return false;
  fusion.run(results);
  return true;
}

}  // namespace gw::inline abi3
