// Connects a kernel to tensors on the CPU, and runs it.

namespace gw::inline abi3 {
namespace {

// A sum that is taken as the tiles go by. Each chunk of the loop has totals of its own, so that no two threads share any.
struct RunningSum {
  template <class T>
  void deliver(const Tensor& tensor, int64_t count) const {
    using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
    T* out = static_cast<T*>(tensor.mutable_data_ptr());
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(static_cast<Real>(totals[i]) / static_cast<Real>(sum.divisor));
  }

  Tensor finish() {
    if (terms.defined()) return sum.of_terms(terms);
    int64_t count = product(sum.sizes);
    for (int64_t left = totals.size(), half; (half = left / count / 2 * count) > 0; left -= half) {
      for (int64_t i = 0; i < half; ++i) totals[i] += totals[left - half + i];
    }
    Tensor made = at::detail::empty_cpu(sum.sizes, scalar_type(sum.result->dtype));
    switch (sum.result->dtype) {
      case Dtype::float64: deliver<double>(made, count); break;
      case Dtype::float32: deliver<float>(made, count); break;
      case Dtype::float16: deliver<at::Half>(made, count); break;
      default: deliver<at::BFloat16>(made, count);
    }
    return made;
  }

  const Sum& sum;
  std::vector<double> totals;
  // Where the totals would be nearly as many as the terms, those are kept instead, for ATen to add up.
  Tensor terms;
};

class CpuFusion : public Fusion {
 public:
  CpuFusion(const Kernel& kernel, const double* numbers, const Trips* trips)
      : Fusion(kernel, at::kCPU, trips), launch_{kernel, numbers, trips} {}

  // After `make`.
  void run() {
    launch_.total = total_, launch_.columns = columns_, launch_.indices = indices_;
    note_writes();
    choose_order();
    for (size_t i = 0; i < sources_.size(); ++i) connect_input(sources_[i], kernel_.inputs.begin()[i]);
    for (size_t i = 0; i < made_.size(); ++i) connect_result(made_[i], kernel_.results.begin()[i]);
    std::vector<RunningSum> running;
    int64_t least_chunk = 0;
    for (const Sum& sum : sums_) least_chunk = std::max(least_chunk, connect_sum(running.emplace_back(RunningSum{sum})));
    launch_.cut(least_chunk);
    plan_caching();
    for (RunningSum& each : running) {
      Port& port = launch_.ports[sources_.size() + each.sum.index];
      each.totals.resize(port.totals * launch_.chunks());
      if (port.totals) port.data = reinterpret_cast<char*>(each.totals.data());
    }
    launch_.run();
    for (RunningSum& each : running) made_[each.sum.index] = each.finish();
  }

 private:
  // A chunk has at least this many terms for each of its totals.
  static constexpr int64_t kTermsPerTotal = 32;

  void connect(Port& port, const Source& source) const {
    const Tensor& tensor = *source.tensor;
    port.data = static_cast<char*>(port.written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()));
    port.width = tensor.itemsize();
    bool in_order = row_major_ && source.dim < 0 && port.level == Level::element && tensor.is_contiguous() &&
                    tensor.numel() == total_;
    port.dense = port.level == Level::element && product(source.sizes()) == total_;
    if (in_order || port.level == Level::scalar) return;
    port.stream = Stream(source.sizes(), source.strides(), port.level == Level::row ? row_shape_ : shape_, order_);
  }

  void place_slices(Port& port, const Source& source, std::optional<int> column) {
    port.sliced = true, port.first_offset = launch_.offsets.size();
    launch_.offsets.append(slice_offsets(source, column));
  }

  void connect_input(const Source& source, const Operand& operand) {
    Port& port = launch_.ports.emplace_back();
    port.level = operand.level, port.read = operand.read, port.written = operand.stored;
    int column = operand.sliced ? columns_taken_++ : -1;
    if (operand.stored) prefer_huge_pages(*source.tensor);
    if (!operand.read && !operand.stored) return;
    if (operand.sliced) place_slices(port, source, column);
    connect(port, source);
  }

  void connect_result(const Tensor& made, const Result& result) {
    Port& port = launch_.ports.emplace_back();
    port.level = result.level, port.written = true;
    if (!made.defined()) return;
    Source source = result_source(made, result);
    if (result.form == Form::stack) place_slices(port, source, std::nullopt);
    connect(port, source);
  }

  // Returns the least length of a chunk.
  int64_t connect_sum(RunningSum& running) {
    const Sum& sum = running.sum;
    Port& port = launch_.ports[sources_.size() + sum.index];
    int64_t count = product(sum.sizes), chunk = std::max(kGrain / 2, kTermsPerTotal * count);
    if (total_ > kGrain && total_ < 2 * chunk) {
      running.terms = at::detail::empty_strided_cpu(shape_, strides_in_order(), sum.wide_type());
      connect(port, Source{&running.terms});
      return 0;
    }
    port.stream = Stream(shape_, strides_of_totals(sum), shape_, order_);
    port.width = c10::elementSize(sum.wide_type()), port.totals = count;
    return chunk;
  }

  void plan_caching() {
    size_t bytes = 0;
    for (const Port& port : launch_.ports) {
      if (port.dense) bytes += total_ * port.width * (port.sliced ? trips_->size() : 1);
    }
    launch_.is_large = outgrows_cache(bytes);
    if (!launch_.is_large || !can_bypass_cache()) return;
    for (size_t i = 0; i < launch_.ports.size(); ++i) {
      Port& port = launch_.ports[i];
      // Trips give a whole result the time to arrive in the cache, and may read what earlier ones have stored.
      bool is_awaited = trips_ && (!port.sliced || (i < sources_.size() && is_read(*sources_[i].tensor)));
      port.bypasses = port.dense && port.written && port.stream.is_contiguous() && !is_awaited;
    }
  }

  bool is_read(const Tensor& tensor) const {
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (sources_[i].tensor == &tensor && launch_.ports[i].read) return true;
    }
    return false;
  }

  Launch launch_;
  int columns_taken_ = 0;
};

}  // namespace

bool fused(const Kernel& kernel, std::initializer_list<const Value*> inputs, std::initializer_list<double> numbers,
           std::initializer_list<Value*> results, const Trips* trips) {
  if (!may_fuse(kernel, numbers, trips)) return false;
  CpuFusion fusion(kernel, numbers.begin(), trips);
  if (!fusion.take(inputs) || !fusion.make(results)) return false;
  fusion.run();
  fusion.deliver(results);
  return true;
}

}  // namespace gw::inline abi3
