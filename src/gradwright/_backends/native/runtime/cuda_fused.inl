// Connects a kernel to tensors on a GPU, and launches it. Nothing here waits for the device or copies to it.

namespace gw::inline abi3 {
namespace {

class CudaFusion : public Fusion {
 public:
  CudaFusion(const Kernel& kernel, const Gpu& gpu, std::initializer_list<double> numbers, const Trips* trips)
      : Fusion(kernel, gpu.device, trips), gpu_(gpu), stream_(versions::current_stream(gpu.device)) {
    for (double number : numbers) layout_.add_number(number);
  }

  // After `make`. False if ATen must do the work after all.
  bool connect() {
    choose_order();
    int column = 0;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Operand& operand = kernel_.inputs.begin()[i];
      CudaPort& port = new_port();
      int own = operand.sliced ? column++ : -1;
      if (!operand.read && !operand.stored) continue;
      connect(port, sources_[i], operand.level, operand.stored);
      if (operand.sliced) layout_.place_slices(port, slice_offsets(sources_[i], own));
    }
    for (; trips_ && column < trips_->width(); ++column) layout_.add_number(*trips_, column);
    for (size_t i = 0; i < made_.size(); ++i) connect_result(new_port(), made_[i], kernel_.results.begin()[i]);
    return arrange();
  }

  // Only the results and the stored inputs change, so a trial can run it several times.
  void launch(void* function, float nudge = 0) {
    auto argument = layout_.argument(nudge);
    void* arguments[] = {argument.data()};
    unsigned blocks = layout_.blocks(), threads = CudaLayout::kBlock;
    gpu_.driver.check(gpu_.driver.launch(function, blocks, 1u, 1u, threads, 1u, 1u, 0u, stream_, arguments, nullptr), "launch a kernel");
    for (size_t i = 0; i < sums_.size(); ++i) {
      const Sum& sum = sums_[i];
      if (!layout_.ports[sources_.size() + sum.index].takes_totals) {
        made_[sum.index] = sum.of_terms(partial_[i]);
      } else {
        made_[sum.index] = sum.finished(layout_.parts > 1 ? at::sum(partial_[i], 0) : partial_[i]);
      }
    }
  }

  bool is_captured() const {
    int status = 0;
    return gpu_.driver.is_capturing(stream_, &status) || status;
  }

  const Variant& variant() const { return layout_.variant; }

  // For each port, the tensor that the kernel writes, if it does.
  std::vector<Tensor> written() const {
    std::vector<Tensor> all;
    for (const Operand& operand : kernel_.inputs) all.push_back(operand.stored ? *sources_[all.size()].tensor : Tensor());
    all.insert(all.end(), made_.begin(), made_.end());
    return all;
  }

 private:
  CudaPort& new_port() {
    CudaPort& port = layout_.ports.emplace_back();
    port.strides.resize(rank());
    return port;
  }

  void connect(CudaPort& port, const Source& source, Level level, bool is_written) const {
    const Tensor& tensor = *source.tensor;
    port.data = static_cast<char*>(is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()));
    port.item_size = tensor.itemsize(), port.has_columns = level == Level::element;
    size_t missing = shape_.size() - source.sizes().size();
    for (size_t d = 0; d < source.sizes().size(); ++d) port.strides[missing + d] = source.sizes()[d] == 1 ? 0 : source.strides()[d];
  }

  void connect_result(CudaPort& port, const Tensor& made, const Result& result) {
    if (!made.defined()) return;
    Source source = result_source(made, result);
    connect(port, source, result.level, true);
    if (result.form == Form::stack) layout_.place_slices(port, slice_offsets(source, std::nullopt));
  }

  // The folds decide what a row is. With none, the first sum does.
  bool arrange() {
    using Work = CudaLayout::Work;
    Work work = kernel_.row_dims.size() ? Work::folds : sums_.empty() ? Work::elements : Work::totals;
    uint64_t column_dims = *dim_set(work == Work::totals ? sums_[0].result->dims : kernel_.row_dims, rank());
    partial_.resize(sums_.size());
    for (size_t i = 0; i < sums_.size(); ++i) {
      CudaPort& port = layout_.ports[sources_.size() + sums_[i].index];
      port.takes_totals = *dim_set(sums_[i].result->dims, rank()) == column_dims;
      if (port.takes_totals) {
        port.strides = strides_of_totals(sums_[i]);
      } else {
        partial_[i] = at::empty_strided(shape_, strides_in_order(), options(sums_[i].wide_type()));
        connect(port, Source{&partial_[i]}, Level::element, true);
      }
    }
    if (!layout_.arrange(shape_, order_, column_dims, work, trips_ ? trips_->size() : 0)) return false;
    for (size_t i = 0; i < sums_.size(); ++i) {
      if (partial_[i].defined()) continue;
      Shape sizes = sums_[i].sizes;
      if (layout_.parts > 1) sizes.insert(sizes.begin(), layout_.parts);
      partial_[i] = empty(sizes, sums_[i].wide_type());
      layout_.ports[sources_.size() + sums_[i].index].data = static_cast<char*>(partial_[i].mutable_data_ptr());
    }
    return true;
  }

  const Gpu& gpu_;
  void* stream_;
  CudaLayout layout_;
  // For each sum, what the kernel leaves of it.
  c10::SmallVector<Tensor, 2> partial_;
};

}  // namespace
}  // namespace gw::inline abi3
