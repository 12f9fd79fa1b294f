// Runs a kernel over its operands on the CPU: tile by tile, and on several threads.

namespace gw::inline abi3 {
namespace {

// Elements in a tile, whose copies and intermediate values then stay in the first-level cache. With no more than
// `kFewArrays` of those, there is room for twice as many.
constexpr int64_t kTile = 1024, kFewArrays = 4;
// The least work that is worth a thread, in elements of a plain loop.
constexpr int64_t kGrain = 32768;

// An operand as the loop sees it. With no `data`, the kernel gets memory that nobody reads.
struct Port {
  char* data = nullptr;
  size_t width = 0;
  Level level = Level::element;
  Stream stream;
  bool read = false, written = false;
  // It has a place of its own for each element. If it is written, that may go around the cache.
  bool dense = false, bypasses = false;
  // For a sum, `data` has this many doubles for each chunk.
  int64_t totals = 0;

  // Each trip takes one slice of it. Their places are in the launch's `offsets`.
  bool sliced = false;
  size_t first_offset = 0;

  bool needs_tiles() const { return level != Level::scalar && (!data || totals || bypasses || !stream.is_contiguous()); }
};

struct Launch {
  // Settles how the work is cut up. That doesn't depend on the number of threads, so neither do sums.
  void cut(int64_t least_chunk) {
    int64_t run = columns;
    if (!columns) {
      run = INT64_MAX;
      for (const Port& port : ports) run = std::min(run, port.stream.run());
    }
    int64_t arrays = kernel.scratch + std::count_if(ports.begin(), ports.end(), [](const Port& port) { return port.level == Level::element; });
    int64_t most = arrays <= kFewArrays ? 2 * kTile : kTile;
    tile = run <= most ? most / run * run : columns ? columns : most;
    long_run = run > tile && run != INT64_MAX ? run : 0;
    chunk = (std::max<int64_t>(least_chunk, 1) + tile - 1) / tile * tile;
  }

  int64_t chunks() const { return (total + chunk - 1) / chunk; }
  void run() const;

  const Kernel& kernel;
  const double* numbers;
  const Trips* trips;
  int64_t total = 0;
  // The length of a row, or zero if the kernel has no rows.
  int64_t columns = 0;
  c10::SmallVector<Port, 6> ports;
  // Each thread gets whole chunks, and each chunk has whole tiles. A tile also ends where a `long_run` does.
  int64_t tile = 0, chunk = 0, long_run = 0;
  // How many indices a trip has, and in bytes, where each sliced port has each trip's slice.
  int indices = 0;
  c10::SmallVector<int64_t, 64> offsets;
  // Its operands come from main memory, so it pays to ask for them early.
  bool is_large = false;
};

// One thread's share of a launch.
class Worker : public Tile {
 public:
  explicit Worker(const Launch& launch) : launch_(launch), pointers_(launch.ports.size()), held_(launch.ports.size(), -1) {
    numbers = launch.numbers;
    trips = launch.trips ? launch.trips->size() : 0;
    operands = pointers_.data();
    // The odd line keeps the buffers out of each other's sets in the cache.
    pitch = (std::min(launch.tile, launch.total) * sizeof(double) + kLine - 1) / kLine * kLine + kLine;
    size_t bytes = pitch * (launch.kernel.scratch + launch.ports.size());
    if (bytes > sizeof(local_)) heap_.reset(new char[bytes + kLine]);
    memory = heap_ ? heap_.get() + (kLine - reinterpret_cast<uintptr_t>(heap_.get()) % kLine) : local_;
  }

  void run(int64_t begin, int64_t end) {
    const auto& ports = launch_.ports;
    bool tiled = launch_.kernel.scratch || launch_.columns ||
                 std::any_of(ports.begin(), ports.end(), [](const Port& port) { return port.needs_tiles(); });
    for (start_ = begin; start_ < end; start_ += count_) {
      count_ = tiled ? std::min(end - start_, launch_.tile - start_ % launch_.tile) : end - start_;
      if (launch_.long_run) count_ = std::min(count_, launch_.long_run - start_ % launch_.long_run);
      columns = launch_.columns ? launch_.columns : count_;
      rows = launch_.columns ? count_ / columns : 1;
      slices_.clear();
      for (size_t i = 0; i < ports.size(); ++i) ports[i].sliced ? find_slice(i) : open(i, ports[i].data);
      if (launch_.is_large) expect_next_tile();
      launch_.kernel.run(this);
      for (size_t i = 0; i < ports.size(); ++i) {
        if (!ports[i].sliced && ports[i].written) close(i, ports[i].data);
      }
    }
    if (launch_.is_large) finish_bypassing();
  }

  const double* enter_trip(int64_t trip) {
    trip_ = trip;
    for (const Slice& slice : slices_) {
      if (slice.origin) {
        pointers_[slice.index] = slice.origin + slice.offsets[trip];
      } else {
        open(slice.index, launch_.ports[slice.index].data + slice.offsets[trip]);
      }
    }
    if (launch_.is_large) expect_next_trip();
    return (*launch_.trips)[trip] + launch_.indices;
  }

  void leave_trip() {
    for (const Slice& slice : slices_) {
      if (slice.is_copied_out) close(slice.index, launch_.ports[slice.index].data + slice.offsets[trip_]);
    }
  }

  // All at once, these would stall the steps that they are to overlap with.
  void fetch_share(int64_t steps) {
    if (next_tile_.empty()) return;
    size_t from = fetched_;
    fetched_ = (steps_ += steps) / trips;
    for (const Upcoming& next : next_tile_) {
      size_t end = fetched_ * next.width;
      for (size_t at = (from * next.width + kLine - 1) / kLine * kLine; at < end; at += kLine) next.prefetch_near(at);
    }
  }

 private:
  // A sliced port, in the present tile.
  struct Slice {
    size_t index;
    const int64_t* offsets;
    // Where the tile lies in the first slice, or null if it is copied.
    char* origin;
    bool is_copied_out;
  };

  char* buffer(size_t index) const { return scratch<char>(launch_.kernel.scratch + index); }

  void find_slice(size_t index) {
    const Port& port = launch_.ports[index];
    int64_t offset = port.level == Level::scalar ? 0 : port.bypasses ? -1 : port.stream.find(start_, count_);
    slices_.push_back({index, &launch_.offsets[port.first_offset], offset < 0 ? nullptr : port.data + offset * port.width,
                       offset < 0 && port.written});
  }

  // The tile's first element and length, counted in the elements of `port`.
  std::pair<int64_t, int64_t> extent(const Port& port) const {
    return port.level == Level::row ? std::pair(start_ / columns, rows) : std::pair(start_, count_);
  }

  Upcoming upcoming(const Port& port, const char* data, int64_t start) const {
    return {reinterpret_cast<uintptr_t>(data) + start * port.width, count_ * port.width, port.width};
  }

  // Without trips it is the tile after the next: this one may be nearly done by the time that it is asked for.
  void expect_next_tile() {
    next_tile_.clear();
    steps_ = fetched_ = 0;
    for (const Port& port : launch_.ports) {
      if (!port.dense || port.sliced || port.bypasses || !port.stream.is_contiguous()) continue;
      next_tile_.push_back(upcoming(port, port.data, start_ + (trips ? 1 : 2) * count_));
    }
  }

  void expect_next_trip() {
    bool is_last = trip_ + 1 == trips;
    next_trip_.clear();
    for (const Slice& slice : slices_) {
      const Port& port = launch_.ports[slice.index];
      if (!port.dense || !port.read || !port.stream.is_contiguous()) continue;
      next_trip_.push_back(upcoming(port, port.data + slice.offsets[is_last ? 0 : trip_ + 1], is_last ? start_ + count_ : start_));
    }
  }

  void open(size_t index, char* data) {
    const Port& port = launch_.ports[index];
    pointers_[index] = buffer(index);
    if (!port.data || port.totals || port.bypasses) return;
    if (port.level == Level::scalar) {
      // Every tile computes a scalar result, and only the first delivers it.
      if (port.read || start_ == 0) pointers_[index] = data;
      return;
    }
    auto [start, count] = extent(port);
    if (int64_t offset = port.stream.find(start, count); offset >= 0) {
      pointers_[index] = data + offset * port.width;
    } else if (port.read) {
      // What is broadcast often needs the same copy for one tile after another.
      int64_t key = start % port.stream.period() * (launch_.tile + 1) + count;
      if (port.sliced || std::exchange(held_[index], key) != key) gather({port.stream, start, count}, port.width, data, buffer(index));
    }
  }

  void close(size_t index, char* data) {
    const Port& port = launch_.ports[index];
    if (!port.data || port.level == Level::scalar || pointers_[index] != buffer(index)) return;
    auto [start, count] = extent(port);
    if (port.totals) {
      double* totals = reinterpret_cast<double*>(data) + start / launch_.chunk * port.totals;
      accumulate(port.stream, start, count, port.width, totals, buffer(index));
    } else if (port.bypasses) {
      auto& upcoming = port.sliced ? next_trip_ : next_tile_;
      bypass_cache(data + start * port.width, buffer(index), count * port.width, upcoming);
      upcoming.clear();
    } else {
      scatter({port.stream, start, count}, port.width, data, buffer(index));
    }
  }

  const Launch& launch_;
  int64_t start_ = 0, count_ = 0, trip_ = 0;
  // The steps taken in this tile, and the elements fetched for them.
  int64_t steps_ = 0, fetched_ = 0;
  c10::SmallVector<void*, 8> pointers_;
  // What each buffer has a copy of.
  c10::SmallVector<int64_t, 8> held_;
  c10::SmallVector<Slice, 6> slices_;
  c10::SmallVector<Upcoming, 4> next_tile_, next_trip_;
  std::unique_ptr<char[]> heap_;
  alignas(kLine) char local_[96 << 10];
};

void Launch::run() const {
  int64_t work = total * (trips ? trips->size() : 1) * (1 + 2 * kernel.routines);
  int64_t count = chunks(), parts = std::min(count, work / kGrain);
  if (parts > 1) parts = std::min<int64_t>(parts, at::get_num_threads());
  if (parts <= 1) return Worker(*this).run(0, total);
  in_parallel(parts, [&](int64_t part) {
    Worker(*this).run(count * part / parts * chunk, std::min(total, count * (part + 1) / parts * chunk));
  });
}

}  // namespace

const double* Tile::enter(int64_t trip) { return static_cast<Worker*>(this)->enter_trip(trip); }
void Tile::leave() { static_cast<Worker*>(this)->leave_trip(); }
void Tile::pace(int64_t steps) { static_cast<Worker*>(this)->fetch_share(steps); }

Trips::~Trips() { delete[] table_; }

void Trips::add(std::initializer_list<double> trip) {
  width_ = static_cast<int64_t>(trip.size());
  if (size_ == capacity_) {
    capacity_ = std::max<int64_t>(32, 2 * capacity_);
    double* larger = new double[capacity_ * width_];
    std::copy_n(table_, size_ * width_, larger);
    delete[] std::exchange(table_, larger);
  }
  std::copy(trip.begin(), trip.end(), table_ + size_++ * width_);
}

}  // namespace gw::inline abi3
