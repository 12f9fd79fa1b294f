// The elements of an operand in the order of a loop, and how to move a tile of them.

namespace gw::inline abi3 {
namespace {

using Shape = c10::SmallVector<int64_t, 6>;

int64_t product(c10::IntArrayRef sizes) { return c10::multiply_integers(sizes); }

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

// Where each element of a loop lies in one operand. Offsets and strides count elements.
class Stream {
 public:
  // The operand lies in the order of the loop.
  Stream() = default;

  // The operand is broadcast to `shape`. `order` has the loop's dimensions, the innermost first.
  Stream(c10::IntArrayRef sizes, c10::IntArrayRef strides, const Shape& shape, const Shape& order) {
    int64_t missing = static_cast<int64_t>(shape.size() - sizes.size());
    for (int64_t d : order) {
      if (shape[d] == 1) continue;
      int64_t stride = d < missing || sizes[d - missing] == 1 ? 0 : strides[d - missing];
      if (!sizes_.empty() && stride == strides_.back() * sizes_.back()) {
        sizes_.back() *= shape[d];
      } else {
        sizes_.push_back(shape[d]);
        strides_.push_back(stride);
      }
    }
    if (sizes_.size() == 1 && strides_[0] == 1) sizes_.clear();
    period_ = sizes_.empty() ? 0 : product(sizes_) / (strides_.back() == 0 ? sizes_.back() : 1);
  }

  bool is_contiguous() const { return sizes_.empty(); }
  // The length of a run, along which the stride stays the same.
  int64_t run() const { return sizes_.size() > 1 ? sizes_[0] : INT64_MAX; }
  // After this many elements, the same ones come again.
  int64_t period() const { return period_; }
  // Whether every run is the same contiguous one.
  bool is_repeated_run() const { return sizes_.size() == 2 && strides_[0] == 1 && strides_[1] == 0; }

  // The offset of these elements if they lie side by side, and otherwise -1.
  int64_t find(int64_t start, int64_t count) const {
    if (is_contiguous()) return start;
    if (strides_[0] != 1 || start % sizes_[0] + count > sizes_[0]) return -1;
    int64_t offset = 0;
    for (size_t d = 0; d < sizes_.size(); start /= sizes_[d], ++d) offset += start % sizes_[d] * strides_[d];
    return offset;
  }

  // Goes through the runs that make up some elements.
  class Runs {
   public:
    Runs(const Stream& stream, int64_t start, int64_t count) : stream_(stream), left_(count), index_(stream.sizes_.size()) {
      if (stream.is_contiguous()) {
        offset = start, length = count, step = 1;
        return;
      }
      for (size_t d = 0; d < index_.size(); start /= stream.sizes_[d], ++d) {
        index_[d] = start % stream.sizes_[d];
        offset += index_[d] * stream.strides_[d];
      }
      length = std::min(count, stream.sizes_[0] - index_[0]), step = stream.strides_[0];
    }

    GW_INLINE bool next() {
      if ((left_ -= length) == 0) return false;
      const Shape &sizes = stream_.sizes_, &strides = stream_.strides_;
      offset -= std::exchange(index_[0], 0) * step;
      for (size_t d = 1; offset += strides[d], ++index_[d] == sizes[d]; ++d) {
        offset -= sizes[d] * strides[d];
        index_[d] = 0;
      }
      length = std::min(left_, sizes[0]);
      return true;
    }

    int64_t offset = 0, length, step;

   private:
    const Stream& stream_;
    int64_t left_;
    Shape index_;
  };

 private:
  // The innermost dimension comes first, and those that continue one another are merged.
  Shape sizes_, strides_;
  int64_t period_ = 0;
};

using Runs = Stream::Runs;

template <class T>
GW_INLINE void gather_runs(Runs* runs, const void* operand, void* tile) {
  T* to = static_cast<T*>(tile);
  do {
    const T* from = static_cast<const T*>(operand) + runs->offset;
    int64_t length = runs->length, step = runs->step;
    if (step == 0) {
      T value = *from;
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) to[i] = value;
    } else if (step == 1) {
      std::memcpy(to, from, length * sizeof(T));
    } else {
      for (int64_t i = 0; i < length; ++i) to[i] = from[i * step];
    }
    to += length;
  } while (runs->next());
}

void gather(Runs runs, size_t width, const void* operand, void* tile) {
  switch (width) {
    case 1: return vectorised<gather_runs<uint8_t>>(&runs, operand, tile);
    case 2: return vectorised<gather_runs<uint16_t>>(&runs, operand, tile);
    case 4: return vectorised<gather_runs<uint32_t>>(&runs, operand, tile);
    default: return vectorised<gather_runs<uint64_t>>(&runs, operand, tile);
  }
}

template <class T>
void scatter_runs(Runs& runs, void* operand, const void* tile) {
  const T* from = static_cast<const T*>(tile);
  do {
    T* to = static_cast<T*>(operand) + runs.offset;
    if (runs.step == 1) {
      std::memcpy(to, from, runs.length * sizeof(T));
    } else {
      for (int64_t i = 0, length = runs.length, step = runs.step; i < length; ++i) to[i * step] = from[i];
    }
    from += runs.length;
  } while (runs.next());
}

void scatter(Runs runs, size_t width, void* operand, const void* tile) {
  switch (width) {
    case 1: return scatter_runs<uint8_t>(runs, operand, tile);
    case 2: return scatter_runs<uint16_t>(runs, operand, tile);
    case 4: return scatter_runs<uint32_t>(runs, operand, tile);
    default: return scatter_runs<uint64_t>(runs, operand, tile);
  }
}

// Adds a tile, which it spoils, to the `totals` that its elements belong to.
template <class T>
GW_INLINE void accumulate_runs(const Stream* stream, int64_t start, int64_t count, double* totals, T* tile) {
  int64_t period = stream->period();
  if (stream->is_repeated_run() && count % period == 0) {
    // Adding the rows in pairs is faster than one by one, and more accurate.
    for (int64_t half; (half = count / period / 2 * period) > 0; count -= half) {
      const T* other = tile + count - half;
#pragma omp simd
      for (int64_t i = 0; i < half; ++i) tile[i] += other[i];
    }
  }
  Runs runs(*stream, start, count);
  do {
    double* to = totals + runs.offset;
    int64_t length = runs.length, step = runs.step;
    if (step == 0) {
      *to += sum_of(tile, length);
    } else if (step == 1) {
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) to[i] += tile[i];
    } else {
      for (int64_t i = 0; i < length; ++i) to[i * step] += tile[i];
    }
    tile += length;
  } while (runs.next());
}

void accumulate(const Stream& stream, int64_t start, int64_t count, size_t width, double* totals, void* tile) {
  if (width == sizeof(float)) return vectorised<accumulate_runs<float>>(&stream, start, count, totals, static_cast<float*>(tile));
  vectorised<accumulate_runs<double>>(&stream, start, count, totals, static_cast<double*>(tile));
}

}  // namespace
}  // namespace gw::inline abi3
