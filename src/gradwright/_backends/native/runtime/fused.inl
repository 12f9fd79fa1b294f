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

// A result that is a sum or a mean.
struct Sum {
  // What its terms are added up in.
  at::ScalarType wide_type() const { return result->dtype == Dtype::float64 ? at::kDouble : at::kFloat; }
  Tensor finished(const Tensor& total) const { return (divisor == 1 ? total : total.div_(divisor)).to(scalar_type(result->dtype)); }
  Tensor of_terms(const Tensor& terms) const { return finished(at::sum(terms, c10::IntArrayRef(result->dims), result->keepdim)); }

  size_t index;
  const Result* result;
  Shape sizes;
  int64_t divisor = 1;
};

// One call of a kernel, on any device. Nothing that the caller can see changes in `take` or `make`.
class Fusion {
 public:
  Fusion(const Kernel& kernel, c10::Device device, const Trips* trips) : kernel_(kernel), device_(device), trips_(trips) {}

  bool take(std::initializer_list<const Value*> inputs) {
    for (const Value* input : inputs) {
      const Operand& operand = kernel_.inputs.begin()[sources_.size()];
      Source& source = sources_.emplace_back(Source{&tensor_of(*input)});
      if (!suits(*source.tensor, operand) || (operand.sliced && !take_slices(source, operand))) return false;
      if (source.sizes().empty() != (operand.level == Level::scalar) || !broadcast(shape_, source.sizes())) return false;
      row_major_ &= source.is_row_major();
    }
    total_ = product(shape_);
    if (total_ == 0 || shape_.size() >= 64 || (kernel_.row_dims.size() && !find_rows())) return false;
    // Rows and trips run in row-major order only.
    if (!row_major_ && (columns_ || trips_)) return false;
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

  void note_writes() const {
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (kernel_.inputs.begin()[i].stored) torch::autograd::impl::bump_version(*sources_[i].tensor);
    }
  }

  void deliver(std::initializer_list<Value*> wanted) {
    for (size_t i = 0; i < made_.size(); ++i) {
      if (Value* value = wanted.begin()[i]) boxed(*value) = std::move(made_[i]);
    }
  }

 protected:
  static bool is_sum(const Result& result) { return result.form == Form::sum || result.form == Form::mean; }
  int64_t rank() const { return static_cast<int64_t>(shape_.size()); }

  at::TensorOptions options(at::ScalarType type) const { return at::device(device_).dtype(type); }

  Tensor empty(c10::IntArrayRef sizes, at::ScalarType type) const {
    return device_.is_cpu() ? Tensor(at::detail::empty_cpu(sizes, type)) : at::empty(sizes, options(type));
  }

  bool suits(const Tensor& tensor, const Operand& operand) const {
    return tensor.defined() && is_plain_on(tensor, device_) && tensor.scalar_type() == scalar_type(operand.dtype) &&
           !(c10::GradMode::is_enabled() && tensor.requires_grad()) && !torch::autograd::isFwGradDefined(tensor);
  }

  bool take_slices(Source& source, const Operand& operand) {
    int64_t dim = operand.dim;
    if (!wrap_dim(dim, source.tensor->dim())) return false;
    source.slice_along(dim);
    double size = static_cast<double>(source.tensor->size(dim));
    for (int64_t trip = 0; trip < trips_->size(); ++trip) {
      double index = (*trips_)[trip][indices_];
      if (index < -size || index >= size) return false;
    }
    ++indices_;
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
    columns_ = total_ / product(row_shape_);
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
      sizes.insert(sizes.begin() + dim, trips_->size());
      made = empty(sizes, type);
    } else if (result.level != Level::element) {
      made = empty(result.level == Level::row ? row_shape_ : Shape(), type);
    } else if (row_major_ || result.like.size() == 0) {
      made = empty(shape_, type);
    } else {
      // Eager's layout comes from an iterator, so this one's does.
      if (converts_what_is_expanded(result)) return false;
      at::TensorIteratorConfig config;
      config.check_all_same_dtype(false).declare_static_dtype_and_device(type, device_).add_owned_output(Tensor());
      for (int input : result.like) config.add_const_input(*sources_[input].tensor);
      made = config.build().output();
      if (made.sizes() != c10::IntArrayRef(shape_)) return false;
    }
    if (device_.is_cpu()) prefer_huge_pages(made);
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
    if (result.form == Form::mean) sum.divisor = total_ / product(sum.sizes);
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

  // Those of a new tensor that lies in the order of the loop.
  Shape strides_in_order() const {
    Shape strides(shape_.size());
    for (int64_t stride = 1; int64_t d : order_) strides[d] = std::exchange(stride, stride * shape_[d]);
    return strides;
  }

  // They take each element of the loop to the total that it is a term of.
  Shape strides_of_totals(const Sum& sum) const {
    Shape strides(shape_.size());
    uint64_t dims = *dim_set(sum.result->dims, rank());
    for (int64_t d = rank() - 1, stride = 1; d >= 0; --d) {
      if (!(dims >> d & 1)) strides[d] = std::exchange(stride, stride * shape_[d]);
    }
    return strides;
  }

  static Source result_source(const Tensor& made, const Result& result) {
    Source source{&made};
    if (result.form == Form::stack) source.slice_along(c10::maybe_wrap_dim(*result.dims.begin(), made.dim()));
    return source;
  }

  // Where each trip's slice lies, in bytes. `column` is that of the trips' indices. With none, a trip's number is its index.
  c10::SmallVector<int64_t, 64> slice_offsets(const Source& source, std::optional<int> column) const {
    c10::SmallVector<int64_t, 64> offsets;
    int64_t size = source.tensor->size(source.dim), bytes = source.tensor->stride(source.dim) * source.tensor->element_size();
    for (int64_t trip = 0; trip < trips_->size(); ++trip) {
      int64_t index = column ? static_cast<int64_t>((*trips_)[trip][*column]) : trip;
      offsets.push_back((index < 0 ? index + size : index) * bytes);
    }
    return offsets;
  }

  const Kernel& kernel_;
  c10::Device device_;
  const Trips* trips_;
  // The elements of the loop and of a row, if it has rows, and the indices that each trip has.
  int64_t total_ = 0, columns_ = 0;
  int indices_ = 0;
  c10::SmallVector<Source, 6> sources_;
  c10::SmallVector<Tensor, 4> made_;
  std::vector<Sum> sums_;
  Shape shape_, row_shape_, order_;
  bool row_major_ = true;
};

bool numbers_fit(const Kernel& kernel, const double* numbers, int64_t count) {
  auto too_large = [&](double number) { return std::abs(number) > kernel.largest_number && std::isfinite(number); };
  return std::none_of(numbers, numbers + count, too_large);
}

// What must hold whatever the tensors are.
bool may_fuse(const Kernel& kernel, std::initializer_list<double> numbers, const Trips* trips) {
  // The default dtype decides what `mask * 0.5` is, and a dispatch mode must see every operator.
  if (c10::get_default_dtype_as_scalartype() != at::kFloat || c10::impl::dispatch_mode_enabled()) return false;
  if (!numbers_fit(kernel, numbers.begin(), numbers.size())) return false;
  return !trips || (trips->size() > 0 && numbers_fit(kernel, (*trips)[0], trips->size() * trips->width()));
}

}  // namespace
}  // namespace gw::inline abi3
