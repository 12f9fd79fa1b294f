// Lays a loop out over a GPU's threads. That gives the variant of its kernel, and the argument that gradwright_cuda.h reads.
//
// Nothing here depends on the model of GPU, so neither does the order of a sum.

namespace gw::inline abi3 {
namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// An input or result as the kernel sees it. With no `data`, it isn't wanted.
struct CudaPort {
  char* data = nullptr;
  int64_t item_size = 0;
  // In elements. There is one for each dimension of the loop, and after `arrange` for each of the kernel's.
  Shape strides;
  bool has_columns = false, takes_totals = false;
  // In bytes, as in the kernel's `Port`.
  int64_t step = 0, listed = -1;
  // The bits that are set in the distance to any of its slices.
  uint64_t slice_bits = 0;
};

// What a kernel is compiled for. Equal variants have equal text.
struct Variant {
  std::string key() const {
    return access + std::string{char(is_large), char(width), char(column_rank), char(row_rank), char(table / 64)};
  }

  GW_RARE std::string definitions() const {
    return c10::str("#define GW_ACCESS \"", access, "\"\n#define GW_INDEX ", is_large ? "long long" : "unsigned",
                    "\n#define GW_WIDTH ", width, "\n#define GW_COLUMN_RANK ", column_rank, "\n#define GW_ROW_RANK ", row_rank,
                    "\n#define GW_TABLE ", table, "\n");
  }

  std::string access;
  bool is_large = false;
  int64_t width = 1, column_rank = 0, row_rank = 0, table = 0;
};

class CudaLayout {
 public:
  static constexpr int64_t kBlock = 256;

  enum class Work { elements, folds, totals };

  // Each trip's distance from the start of the port's tensor. Even steps need no table.
  void place_slices(CudaPort& port, c10::ArrayRef<int64_t> bytes) {
    int64_t step = bytes.size() > 1 ? bytes[1] - bytes[0] : 0;
    bool is_even = true;
    for (size_t trip = 0; trip < bytes.size(); ++trip) {
      is_even &= bytes[trip] == bytes[0] + step * static_cast<int64_t>(trip);
      port.slice_bits |= bytes[trip] - bytes[0];
    }
    port.data += bytes[0], port.step = step;
    if (is_even) return;
    port.listed = table_.size();
    for (int64_t each : bytes) table_.push_back(static_cast<double>(each - bytes[0]));
  }

  void add_number(double value) { numbers_.append({std::bit_cast<int64_t>(value), -1}); }

  void add_number(const Trips& trips, int64_t column) {
    auto bits = [&](int64_t trip) { return std::bit_cast<int64_t>(trips[trip][column]); };
    bool is_constant = true;
    for (int64_t trip = 1; trip < trips.size(); ++trip) is_constant &= bits(trip) == bits(0);
    numbers_.append({bits(0), is_constant ? -1 : static_cast<int64_t>(table_.size())});
    for (int64_t trip = 0; trip < trips.size() && !is_constant; ++trip) table_.push_back(trips[trip][column]);
  }

  // `order` has the loop's dimensions, the innermost first, and `column_dims` are the bits of those that make up a row.
  // False if the kernel can't take this loop, or would be slow at it.
  bool arrange(const Shape& shape, const Shape& order, uint64_t column_dims, Work work, int64_t trips) {
    trips_ = trips;
    merge_dimensions(shape, order, column_dims);
    auto innermost = std::find_if(order.begin(), order.end(), [&](int64_t d) { return shape[d] > 1; });
    // Neighbouring threads must touch neighbouring memory, so where that runs across the rows, a team is one thread.
    bool runs_across = innermost != order.end() && !(column_dims >> *innermost & 1);
    variant.width = runs_across ? 1 : widest_pack();
    int64_t packs = columns_ / variant.width;
    // A thread should have a few elements to be worth starting. With trips, one pack is plenty.
    int64_t share = trips ? 1 : work == Work::elements ? std::max<int64_t>(1, 4 / variant.width) : 4;
    while (!runs_across && (int64_t{1} << lane_bits_) < std::min(kBlock, ceil_div(packs, share))) ++lane_bits_;
    parts = work == Work::folds ? 1 : ceil_div(packs, share << lane_bits_);
    if (work == Work::totals) parts = std::min(parts, ceil_div(kEnoughThreads, rows_ << lane_bits_));
    threads_ = (rows_ * parts) << lane_bits_;
    // A fold gives a row to one block, which would leave most of the GPU idle.
    if (work == Work::folds && rows_ < kFewRows && columns_ > kLongRow) return false;
    choose_variant();
    return sizes_.size() <= kMostDimensions && blocks() <= INT32_MAX && trips <= INT32_MAX && words() <= kMostWords;
  }

  int64_t blocks() const { return ceil_div(threads_, kBlock); }

  using Argument = c10::SmallVector<int64_t, 128>;

  Argument argument(float nudge) const {
    Argument all{rows_, columns_, parts, lane_bits_, trips_, std::bit_cast<uint32_t>(nudge)};
    all.append(sizes_);
    for (const CudaPort& port : ports) {
      all.append({reinterpret_cast<int64_t>(port.data), port.step, port.listed});
      all.append(port.strides);
    }
    all.append(numbers_);
    // C++ has no empty arrays, so the numbers and the table each have a spare item.
    all.append({0, 0});
    for (double each : table_) all.push_back(std::bit_cast<int64_t>(each));
    all.resize(words());
    return all;
  }

  c10::SmallVector<CudaPort, 8> ports;
  Variant variant;
  int64_t parts = 1;

 private:
  // About as many as the largest GPUs run at once.
  static constexpr int64_t kEnoughThreads = 1 << 18;
  static constexpr int64_t kFewRows = 32, kLongRow = 1 << 16;
  // A kernel's argument may have 4 kB.
  static constexpr size_t kMostWords = 512, kMostDimensions = 8;

  size_t words() const { return 6 + sizes_.size() + ports.size() * (3 + sizes_.size()) + numbers_.size() + 2 + variant.table + 1; }

  // Two dimensions are one to the kernel if every port runs on from the first into the second.
  void merge_dimensions(const Shape& shape, const Shape& order, uint64_t column_dims) {
    // The loop's dimension at which each of the kernel's starts.
    Shape starts;
    for (bool of_columns : {true, false}) {
      size_t first = sizes_.size();
      for (int64_t d : order) {
        if (shape[d] == 1 || static_cast<bool>(column_dims >> d & 1) != of_columns) continue;
        auto runs_on = [&](const CudaPort& port) { return port.strides[d] == port.strides[starts.back()] * sizes_.back(); };
        if (sizes_.size() > first && std::all_of(ports.begin(), ports.end(), runs_on)) {
          sizes_.back() *= shape[d];
        } else {
          sizes_.push_back(shape[d]), starts.push_back(d);
        }
        (of_columns ? columns_ : rows_) *= shape[d];
      }
      if (sizes_.empty()) sizes_.push_back(1), starts.push_back(-1);
      (of_columns ? variant.column_rank : variant.row_rank) = sizes_.size() - first;
    }
    for (CudaPort& port : ports) {
      Shape merged;
      for (int64_t d : starts) merged.push_back(d < 0 ? 0 : port.strides[d]);
      port.strides = std::move(merged);
    }
  }

  static bool is_packed(const CudaPort& port) { return port.has_columns && port.strides[0] == 1; }

  // One instruction moves up to 16 bytes, from an address that is a multiple of their number.
  int64_t widest_pack() const {
    // A loop over time has little else to hide the wait for memory with than many threads.
    uint64_t limits = sizes_[0] | (!trips_ ? 8 : rows_ * columns_ >= 4 * kEnoughThreads ? 4 : 1);
    for (const CudaPort& port : ports) {
      if (!is_packed(port)) continue;
      limits |= (reinterpret_cast<uintptr_t>(port.data) | port.slice_bits | 16) / port.item_size;
      for (size_t d = 1; d < sizes_.size(); ++d) limits |= port.strides[d];
    }
    return limits & -limits;
  }

  void choose_variant() {
    // The last step of a thread may take it past the last column by as much as this.
    int64_t largest = columns_ + (threads_ + kBlock) * variant.width;
    for (const CudaPort& port : ports) {
      bool is_spread = port.has_columns && port.strides[0];
      variant.access += port.takes_totals ? 't' : !port.data ? '-' : is_packed(port) ? 'p' : is_spread ? 's' : 'o';
      int64_t last = 0;
      for (size_t d = 0; d < sizes_.size(); ++d) last += (sizes_[d] - 1) * port.strides[d];
      largest = std::max(largest, last);
    }
    variant.is_large = largest > INT32_MAX;
    variant.table = ceil_div(table_.size(), 64) * 64;
  }

  Shape sizes_, numbers_;
  std::vector<double> table_;
  int64_t rows_ = 1, columns_ = 1, lane_bits_ = 0, threads_ = 0, trips_ = 0;
};

}  // namespace
}  // namespace gw::inline abi3
