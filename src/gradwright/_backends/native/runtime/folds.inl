// Sums, maxima and minima of contiguous runs. The order of a sum depends on its length alone.

namespace gw::inline abi3 {
namespace {

// A type in which adding up partial sums loses next to nothing.
template <class T>
using Wider = std::conditional_t<std::is_same_v<T, float>, double, long double>;

// No lane adds more than 16 terms in a row, as in ATen's cascade.
template <class T>
constexpr int64_t kSumBlock = 16 * 4 * (32 / sizeof(T));

template <class T>
GW_INLINE T sum_of_block(const T* in, int64_t count) {
  typedef T Vector __attribute__((vector_size(32)));
  typedef T Unaligned __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(T);
  T total = 0;
  if (count >= kLanes) {
    Vector first{}, second{}, third{}, fourth{};
    for (; count >= 4 * kLanes; in += 4 * kLanes, count -= 4 * kLanes) {
      auto* vectors = reinterpret_cast<const Unaligned*>(in);
      first += vectors[0], second += vectors[1], third += vectors[2], fourth += vectors[3];
    }
    for (; count >= kLanes; in += kLanes, count -= kLanes) first += *reinterpret_cast<const Unaligned*>(in);
    Vector all = (first + second) + (third + fourth);
    total = (all[0] + all[2]) + (all[1] + all[3]);
    if constexpr (kLanes == 8) total += (all[4] + all[6]) + (all[5] + all[7]);
  }
  for (int64_t i = 0; i < count; ++i) total += in[i];
  return total;
}

template <class T>
GW_INLINE T sum_of(const T* in, int64_t count) {
  if (count <= kSumBlock<T>) return sum_of_block(in, count);
  Wider<T> total = 0;
  for (int64_t done = 0; done < count; done += kSumBlock<T>) total += sum_of_block(in + done, std::min(kSumBlock<T>, count - done));
  return static_cast<T>(total);
}

// NaN wins.
template <class T, bool largest>
GW_INLINE T extreme_of(const T* in, int64_t count) {
  typedef T Vector __attribute__((vector_size(16)));
  typedef T Unaligned __attribute__((vector_size(16), aligned(sizeof(T)), may_alias));
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(T);
  auto better = [](auto a, auto b) { return largest ? (a > b ? a : b) : (a < b ? a : b); };
  T best = in[0];
  bool has_nan = false;
  if (count >= 2 * kLanes) {
    Vector first = *reinterpret_cast<const Unaligned*>(in), second = first;
    auto unordered = first != first;
    for (; count >= 2 * kLanes; in += 2 * kLanes, count -= 2 * kLanes) {
      Vector a = reinterpret_cast<const Unaligned*>(in)[0], b = reinterpret_cast<const Unaligned*>(in)[1];
      first = better(a, first), second = better(b, second);
      unordered |= (a != a) | (b != b);
    }
    first = better(first, second);
    best = better(first[0], first[1]);
    if constexpr (kLanes == 4) best = better(best, better(first[2], first[3]));
    has_nan = __builtin_bit_cast(__int128, unordered) != 0;
  }
  for (int64_t i = 0; i < count; ++i) best = better(in[i], best), has_nan |= in[i] != in[i];
  return has_nan ? std::numeric_limits<T>::quiet_NaN() : best;
}

template <class T>
GW_INLINE void fold_each_row(Fold fold, const T* in, T* out, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, in += columns) {
    out[row] = fold == Fold::sum   ? sum_of(in, columns)
               : fold == Fold::max ? extreme_of<T, true>(in, columns)
                                   : extreme_of<T, false>(in, columns);
  }
}

}  // namespace

void fold_rows(Fold fold, const float* in, float* out, int64_t rows, int64_t columns) {
  vectorised<fold_each_row<float>>(fold, in, out, rows, columns);
}
void fold_rows(Fold fold, const double* in, double* out, int64_t rows, int64_t columns) {
  vectorised<fold_each_row<double>>(fold, in, out, rows, columns);
}

}  // namespace gw::inline abi3
