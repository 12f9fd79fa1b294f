// What gradwright's CUDA kernels are written with. It includes nothing, so NVRTC needs no toolkit.
//
// A kernel sees its loop as rows and columns. A team of threads takes one row, or a part of one, and each thread takes
// a pack of neighbouring columns at a time. A loop with nothing to reduce is a single row with many parts.
// Each input and each result is a port.

// The runtime defines these for the tensors at hand, which gives a variant of the kernel. See cuda_layout.inl.
#ifndef GW_ACCESS
// A letter for each port. Neighbouring columns lie [s]trided, [p]acked or in [o]ne place. [t] takes each team's total of
// a sum, and [-] is not wanted.
#define GW_ACCESS ""
#define GW_INDEX long long
#define GW_WIDTH 1
#define GW_COLUMN_RANK 2
#define GW_ROW_RANK 2
#define GW_TABLE 64
#define GW_INVERTS_IN_DOUBLE 0
#define GW_ENTRY(name) name
#endif

#define GW_KERNEL(name) extern "C" __global__ void __launch_bounds__(gw::kBlock) GW_ENTRY(name)
#define GW_DEVICE __device__ __forceinline__
#define GW_EACH(k) _Pragma("unroll") for (int k = 0; k < GW_WIDTH; ++k)
#if __CUDA_ARCH__ >= 700 && __CUDACC_VER_MAJOR__ >= 12
// No thread then makes a copy of the argument.
#define GW_ARGUMENT const __grid_constant__
#else
#define GW_ARGUMENT const
#endif

#if defined(__CUDACC_RTC__)
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using int64_t = long long;
#define INT64_MIN (-0x7fffffffffffffffLL - 1)
#else
#include <stdint.h>
#endif

namespace gw {

using Index = GW_INDEX;
constexpr int kBlock = 256, kRank = GW_COLUMN_RANK + GW_ROW_RANK;

// NVRTC has no constants for these.
GW_DEVICE double inf() { return __uint_as_float(0x7f800000); }
GW_DEVICE double nan() { return __uint_as_float(0x7fc00000); }

// The argument. Each number in it takes up 64 bits, and the runtime writes them in this order.

struct Port {
  char* data;
  // A trip's slice lies `step` bytes after that of the one before. Or its place is in the table, from `listed` on.
  int64_t step, listed;
  int64_t strides[kRank];
};

// It is the same in each trip, or is in the table from `listed` on.
struct Number {
  double value;
  int64_t listed;
};

template <int ports, int count>
struct Launch {
  // A row has `parts` teams, and a team has `1 << lane_bits` threads.
  int64_t rows, columns, parts, lane_bits, trips;
  // It is zero, except in a kernel's trial. See `nudged`.
  alignas(8) float nudge;
  // The dimensions of a row and then those that count the rows, each with the innermost first.
  int64_t sizes[kRank];
  Port port[ports];
  Number numbers[count + 1];
  double table[GW_TABLE + 1];
};

template <int index, class L>
GW_DEVICE double number(const L& launch, int trip) {
  const Number& found = launch.numbers[index];
  return GW_TABLE && found.listed >= 0 ? launch.table[found.listed + trip] : found.value;
}

// Threads.

struct Place {
  // Spreads `index` over the dimensions from `first` up to `end`.
  template <int first, int end, class L>
  GW_DEVICE void locate(const L& launch, Index index) {
#pragma unroll
    for (int d = first; d < end; ++d) {
      const Index size = Index(launch.sizes[d]);
      coordinates[d] = d + 1 == end ? index : index % size;
      if (d + 1 != end) index /= size;
    }
  }

  Index column = 0, coordinates[kRank] = {};
};

// One thread's view of its team. Those past the last team get no columns, but must still come to each barrier.
struct Team {
  template <class L>
  GW_DEVICE explicit Team(const L& launch) {
    const Index thread = Index(blockIdx.x) * kBlock + threadIdx.x, team = thread >> launch.lane_bits;
    lane = thread - (team << launch.lane_bits);
    row = GW_ROW_RANK ? team % Index(launch.rows) : 0;
    part = GW_ROW_RANK ? team / Index(launch.rows) : team;
    end = part < Index(launch.parts) ? Index(launch.columns) : 0;
    origin.locate<GW_COLUMN_RANK, kRank>(launch, row);
  }

  template <class L>
  GW_DEVICE Place first(const L& launch) const {
    Place at = origin;
    at.locate<0, GW_COLUMN_RANK>(launch, at.column = ((part << launch.lane_bits) + lane) * GW_WIDTH);
    return at;
  }
  template <class L>
  GW_DEVICE void advance(const L& launch, Place& at) const {
    at.locate<0, GW_COLUMN_RANK>(launch, at.column += (Index(launch.parts) << launch.lane_bits) * GW_WIDTH);
  }
  GW_DEVICE bool has(const Place& at) const { return at.column < end; }
  GW_DEVICE bool leads_row() const { return lane == 0 && part == 0; }
  GW_DEVICE bool leads_all() const { return leads_row() && row == 0; }

  Index row, part, lane, end;
  // The first column of its row.
  Place origin;
};

// Memory. A `const` element type says that nothing writes to the port while the kernel runs.

template <class T>
struct Pack {
  GW_DEVICE T& operator[](int k) { return items[k]; }
  GW_DEVICE T operator[](int k) const { return items[k]; }
  T items[GW_WIDTH];
};

template <class T> struct Plain { using Type = T; static constexpr bool is_fixed = false; };
template <class T> struct Plain<const T> { using Type = T; static constexpr bool is_fixed = true; };

// What one instruction moves.
template <int bytes> struct Word;
template <> struct Word<1> { using Type = unsigned char; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = unsigned long long; };
template <> struct Word<16> { using Type = uint4; };

// The compiler may move a fixed load ahead of earlier stores, so a loop over time needn't wait for memory in each trip.
template <class Whole, bool is_fixed>
GW_DEVICE Whole read(const void* from) {
  using Bits = typename Word<sizeof(Whole)>::Type;
  const Bits bits = is_fixed ? __ldg(static_cast<const Bits*>(from)) : *static_cast<const Bits*>(from);
  Whole whole;
  memcpy(&whole, &bits, sizeof(bits));
  return whole;
}

template <class Whole>
GW_DEVICE void write(void* to, const Whole& whole) {
  typename Word<sizeof(Whole)>::Type bits;
  memcpy(&bits, &whole, sizeof(bits));
  *static_cast<decltype(bits)*>(to) = bits;
}

template <int port>
constexpr char kAccess = port < sizeof(GW_ACCESS) - 1 ? GW_ACCESS[port < sizeof(GW_ACCESS) ? port : 0] : 's';

// With no `trip`, the port has no slices.
template <int index, class T, class L>
GW_DEVICE T* address(const L& launch, const Place& at, int trip) {
  const Port& port = launch.port[index];
  Index offset = at.coordinates[0] * (kAccess<index> == 'p' ? 1 : kAccess<index> == 's' ? Index(port.strides[0]) : 0);
#pragma unroll
  for (int d = 1; d < kRank; ++d) offset += at.coordinates[d] * Index(port.strides[d]);
  int64_t slice = 0;
  if (trip >= 0) slice = GW_TABLE && port.listed >= 0 ? int64_t(launch.table[port.listed + trip]) : port.step * trip;
  return reinterpret_cast<T*>(port.data + slice) + offset;
}

template <int port, class T, class L>
GW_DEVICE typename Plain<T>::Type load_one(const L& launch, const Place& at, int trip = -1) {
  return read<typename Plain<T>::Type, Plain<T>::is_fixed>(address<port, T>(launch, at, trip));
}

template <int port, class T, class L>
GW_DEVICE void store_one(const L& launch, const Place& at, T value) {
  if constexpr (kAccess<port> != '-') *address<port, T>(launch, at, -1) = value;
}

template <int port, class T, class L>
GW_DEVICE Pack<typename Plain<T>::Type> load(const L& launch, const Place& at, int trip = -1) {
  using Item = typename Plain<T>::Type;
  const T* from = address<port, T>(launch, at, trip);
  if constexpr (kAccess<port> == 'p') {
    return read<Pack<Item>, Plain<T>::is_fixed>(from);
  } else {
    const Index stride = Index(launch.port[port].strides[0]);
    Pack<Item> pack;
    GW_EACH(k) pack[k] = k && kAccess<port> == 'o' ? pack[0] : read<Item, Plain<T>::is_fixed>(from + k * stride);
    return pack;
  }
}

template <int port, class T, class L>
GW_DEVICE void store(const L& launch, const Place& at, const Pack<T>& pack, int trip = -1) {
  if constexpr (kAccess<port> == 'p') {
    write(address<port, T>(launch, at, trip), pack);
  } else if constexpr (kAccess<port> != '-') {
    T* to = address<port, T>(launch, at, trip);
    GW_EACH(k) write(to + k * Index(launch.port[port].strides[0]), pack[k]);
  }
}

// Arithmetic, as ATen has it on CUDA.

#define GW_UNARY(name, function)                          \
  GW_DEVICE float name(float a) { return function##f(a); } \
  GW_DEVICE double name(double a) { return function(a); }
#define GW_ROUTINE(name) GW_UNARY(name, ::name)
GW_UNARY(abs, ::fabs) GW_UNARY(round, ::rint)
GW_ROUTINE(ceil) GW_ROUTINE(floor) GW_ROUTINE(trunc) GW_ROUTINE(sqrt) GW_ROUTINE(rsqrt)
GW_ROUTINE(acos) GW_ROUTINE(asin) GW_ROUTINE(atan) GW_ROUTINE(cos) GW_ROUTINE(sin) GW_ROUTINE(tan) GW_ROUTINE(tanh)
GW_ROUTINE(erf) GW_ROUTINE(erfc) GW_ROUTINE(exp) GW_ROUTINE(exp2) GW_ROUTINE(expm1)
GW_ROUTINE(log) GW_ROUTINE(log10) GW_ROUTINE(log1p) GW_ROUTINE(log2)
#undef GW_ROUTINE
#undef GW_UNARY

#define GW_BINARY(name, for_float, for_double)                         \
  GW_DEVICE float name(float a, float b) { return for_float(a, b); } \
  GW_DEVICE double name(double a, double b) { return for_double(a, b); }
// The compiler never merges these into a fused multiply-add, which would round once where eager rounds twice.
GW_BINARY(add, __fadd_rn, __dadd_rn) GW_BINARY(sub, __fsub_rn, __dsub_rn) GW_BINARY(mul, __fmul_rn, __dmul_rn)
GW_BINARY(pow, ::powf, ::pow) GW_BINARY(larger, ::fmaxf, ::fmax) GW_BINARY(smaller, ::fminf, ::fmin)
#undef GW_BINARY

// Both sides are computed before the choice. A branch would keep the next trip's loads from starting early.
template <class T>
GW_DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }
template <class T>
GW_DEVICE T from_mask(bool mask) { return mask ? T(1) : T(0); }
template <class T>
GW_DEVICE T maximum(T a, T b) { return where((a != a) | (b != b), T(nan()), larger(a, b)); }
template <class T>
GW_DEVICE T minimum(T a, T b) { return where((a != a) | (b != b), T(nan()), smaller(a, b)); }
template <class T>
GW_DEVICE T sign(T a) { return where(a > 0, T(1), where(a < 0, T(-1), T(0))); }
// What ATen multiplies by, where it is asked to divide by a number. That depends on the release of PyTorch.
template <class T>
GW_DEVICE T inverse(double number) { return GW_INVERTS_IN_DOUBLE ? T(1 / number) : 1 / T(number); }

// A value whose last bits needn't be ATen's. A trial raises or lowers each, to see how much the results depend on them.
// Every `site` moves by an amount of its own, or two might cancel.
template <int site, class L, class T>
GW_DEVICE T nudged(const L& launch, T a) {
  // A double has 29 bits more.
  constexpr T kWeight = (1 + site * 618 % 1000 / T(333)) * (sizeof(T) == sizeof(float) ? 1 : 0x1p-29);
  const T step = mul(T(launch.nudge), kWeight);
  return mul(a, where(a > 0, add(T(1), step), sub(T(1), step)));
}

// ATen computes on the 16-bit types in float, and rounds after each operator.
namespace float16 {

GW_DEVICE float load(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
GW_DEVICE uint16_t store(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
GW_DEVICE float round(float value) { return load(store(value)); }

}  // namespace float16

namespace bfloat16 {

GW_DEVICE float load(uint16_t bits) { return __uint_as_float(unsigned(bits) << 16); }
// It takes only what `round` gives.
GW_DEVICE uint16_t store(float value) { return __float_as_uint(value) >> 16; }
GW_DEVICE float round(float value) {
  uint16_t bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
  const unsigned all = __float_as_uint(value);
  bits = value != value ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
#endif
  return load(bits);
}

}  // namespace bfloat16

// Reductions. None is atomic, so the order of a sum follows from the tensors' shapes and layouts alone.

enum class Fold { sum, max, min };

template <Fold fold, class T, int site>
class Total {
 public:
  template <class L>
  GW_DEVICE void take(const L& launch, const Pack<T>& terms) {
    T part = term(launch, terms[0]);
    GW_EACH(k) if (k) part = combined(part, term(launch, terms[k]));
    value_ = combined(value_, part);
  }

  // Every thread of the block must call it, and each gets the total of its team.
  template <class L>
  GW_DEVICE T of_team(const L& launch) const {
    const int lanes = 1 << launch.lane_bits, warps = lanes / kWarp, warp = threadIdx.x / kWarp;
    T total = value_;
    for (int distance = 1; distance < lanes && distance < kWarp; distance *= 2) {
      total = combined(total, __shfl_xor_sync(~0u, total, distance));
    }
    if (warps <= 1) return total;
    __shared__ T of_warps[kBlock / kWarp];
    if (threadIdx.x % kWarp == 0) of_warps[warp] = total;
    __syncthreads();
    const T* own = of_warps + (warp & -warps);
    total = own[0];
    for (int i = 1; i < warps; ++i) total = combined(total, own[i]);
    // The next fold uses the same memory.
    __syncthreads();
    return total;
  }

 private:
  static constexpr int kWarp = 32;

  template <class L>
  static GW_DEVICE T term(const L& launch, T a) { return fold == Fold::sum ? nudged<site>(launch, a) : a; }
  static GW_DEVICE T combined(T a, T b) {
    return fold == Fold::sum ? add(a, b) : fold == Fold::max ? maximum(a, b) : minimum(a, b);
  }

  T value_ = fold == Fold::sum ? T(0) : fold == Fold::max ? T(-inf()) : T(inf());
};

// A sum that is a result. The runtime adds up what is left in its port: the teams' totals if it is over the columns,
// and otherwise all its terms.
template <int port, class T, int site>
class Sum {
 public:
  template <class L>
  GW_DEVICE void take(const L& launch, const Place& at, Pack<T> terms) {
    if constexpr (kAccess<port> == 't') {
      total_.take(launch, terms);
    } else {
      GW_EACH(k) terms[k] = nudged<site>(launch, terms[k]);
      store<port, T>(launch, at, terms);
    }
  }

  template <class L>
  GW_DEVICE void finish(const L& launch, const Team& team) const {
    if constexpr (kAccess<port> == 't') {
      const T total = total_.of_team(launch);
      if (team.lane == 0 && team.end) address<port, T>(launch, team.origin, -1)[team.part * Index(launch.rows)] = total;
    }
  }

 private:
  Total<Fold::sum, T, site> total_;
};

}  // namespace gw
