// Arithmetic for generated code: Python's on numbers, and PyTorch's on elements.
//
// Compiler built-ins stand in for <cmath>, which alone would double the time of a build.
#pragma once

#include "gradwright.h"

#define GW_INLINE [[gnu::always_inline]] inline
// For code that seldom runs and only calls ATen. Optimising it would take most of the time of a build.
#if defined(__clang__)
#define GW_RARE [[clang::optnone]]
#else
#define GW_RARE [[gnu::optimize("O0")]]
#endif

namespace gw {

// `vectorised<body>` is `body`, built for each instruction set of this architecture and run on the best that the CPU has.
#if defined(__x86_64__)
#define GW_AVX2 gnu::target("avx2")
#define GW_AVX512 gnu::target("avx512f,avx512vl,avx512bw,avx512dq")

template <auto body, class... Args>
[[GW_AVX512]] void with_avx512(Args... args) { body(args...); }
template <auto body, class... Args>
[[GW_AVX2]] void with_avx2(Args... args) { body(args...); }
#endif

template <auto body, class... Args>
void vectorised(Args... args) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return with_avx512<body, Args...>(args...);
  if (isa == Isa::avx2) return with_avx2<body, Args...>(args...);
#endif
  body(args...);
}

constexpr double inf = __builtin_inf();
constexpr double nan = __builtin_nan("");

namespace py {

template <class T>
T divisor(T b) {
  guard(b != 0, "division by zero");
  return b;
}
inline double mul(double a, double b) { return a * b; }
inline int64_t mul(int64_t a, int64_t b) {
  int64_t product;
  guard(!__builtin_mul_overflow(a, b, &product), "an integer doesn't fit in 64 bits");
  return product;
}
inline double truediv(double a, double b) { return a / divisor(b); }
inline int64_t mod(int64_t a, int64_t b) {
  int64_t rest = a % divisor(b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
inline double mod(double a, double b) {
  double rest = __builtin_fmod(a, divisor(b));
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
inline int64_t floordiv(int64_t a, int64_t b) { return b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline double floordiv(double a, double b) {
  const double rest = __builtin_fmod(a, b);
  // This is a whole number but for its rounding, and Python takes a half down.
  const double quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)), below = __builtin_floor(quotient);
  return quotient == 0 ? __builtin_copysign(0.0, a / b) : below + (quotient - below > 0.5);
}
template <class T>
T min(T a, T b) { return b < a ? b : a; }
template <class T>
T max(T a, T b) { return b > a ? b : a; }
inline int64_t abs(int64_t a) { return a < 0 ? -a : a; }
inline double abs(double a) { return __builtin_fabs(a); }
inline int64_t to_int(double a) {
  guard(__builtin_fabs(a) < 0x1p63, "cannot convert this float to an integer");
  return static_cast<int64_t>(a);
}

}  // namespace py

#define GW_UNARY(name, builtin)                                       \
  GW_INLINE float name(float a) { return __builtin_##builtin##f(a); } \
  GW_INLINE double name(double a) { return __builtin_##builtin(a); }
GW_UNARY(abs, fabs)
GW_UNARY(ceil, ceil)
GW_UNARY(floor, floor)
GW_UNARY(round, rint)
GW_UNARY(sqrt, sqrt)
GW_UNARY(trunc, trunc)
#undef GW_UNARY
GW_INLINE float pow(float a, float b) { return __builtin_powf(a, b); }
GW_INLINE double pow(double a, double b) { return __builtin_pow(a, b); }

// Both sides are computed before the choice, which lets the compiler make it a blend and not a branch.
template <class T>
GW_INLINE T where(bool condition, T a, T b) { return condition ? a : b; }
// A plain cast from bool keeps GCC from vectorising the loop.
template <class T>
GW_INLINE T from_mask(bool mask) { return where(mask, T(1), T(0)); }
// NaN wins, on either side, and `a` wins a tie. The test is on `b`, because a bound is mostly the same for a whole loop.
template <class T>
GW_INLINE T maximum(T a, T b) { return where(b != b, b, where(b > a, b, a)); }
template <class T>
GW_INLINE T minimum(T a, T b) { return where(b != b, b, where(b < a, b, a)); }
template <class T>
GW_INLINE T sign(T a) { return where(a > 0, T(1), T(0)) - where(a < 0, T(1), T(0)); }

GW_INLINE uint32_t bits_of(float a) { return __builtin_bit_cast(uint32_t, a); }
GW_INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
// `a < b ? less : other`, for numbers below 2^31. GCC turns a chain of real conditions into branches, and then can't
// vectorise the loop.
GW_INLINE uint32_t if_less(uint32_t a, uint32_t b, uint32_t less, uint32_t other) {
  return other ^ ((less ^ other) & (static_cast<int32_t>(a - b) >> 31));
}

constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7f800000;

// ATen computes on the 16-bit types in float, and rounds after each operator. So does generated code: `round` gives the
// nearest float that the type can hold, and `store` takes only those. Compilers vectorise these, and not their own types.
namespace bfloat16 {

GW_INLINE float load(uint16_t stored) { return from_bits(uint32_t{stored} << 16); }
GW_INLINE uint16_t store(float a) { return bits_of(a) >> 16; }
GW_INLINE float round(float a) {
  uint32_t bits = bits_of(a), nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return from_bits(if_less(kExponentBits, bits & ~kSignBit, 0x7fc00000, nearest));
}

}  // namespace bfloat16

namespace float16 {

// The difference between the biases of the two exponents.
constexpr uint32_t kRebias = (127 - 15) << 23;
constexpr float kLeastNormal = 0x1p-14f;

GW_INLINE float load(uint16_t stored) {
  uint32_t magnitude = stored & 0x7fff;
  uint32_t normal = (magnitude << 13) + if_less(magnitude, 0x7c00, kRebias, 2 * kRebias);
  uint32_t subnormal = bits_of(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return from_bits(if_less(magnitude, 0x400, subnormal, normal) | (uint32_t{stored} << 16 & kSignBit));
}
GW_INLINE uint16_t store(float a) {
  uint32_t magnitude = bits_of(a) & ~kSignBit;
  uint32_t normal = (magnitude - if_less(magnitude, kExponentBits, kRebias, 2 * kRebias)) >> 13;
  // The last bit of 0.5 is worth as much as that of a subnormal.
  uint32_t subnormal = bits_of(abs(a) + 0.5f) - bits_of(0.5f);
  return if_less(magnitude, bits_of(kLeastNormal), subnormal, normal) | (bits_of(a) & kSignBit) >> 16;
}
GW_INLINE float round(float a) {
  // Adding a number that is 13 bits larger pushes out the bits that don't fit.
  constexpr uint32_t kLowest = __builtin_bit_cast(uint32_t, kLeastNormal), kHighest = __builtin_bit_cast(uint32_t, 0x1p15f);
  uint32_t exponent = bits_of(a) & kExponentBits;
  exponent = exponent < kLowest ? kLowest : exponent;
  exponent = exponent > kHighest ? kHighest : exponent;
  float shifter = from_bits(exponent + (13 << 23)), nearest = (abs(a) + shifter) - shifter;
  // What is too large for a half overflows on the way.
  return from_bits(bits_of(nearest * 0x1p112f * 0x1p-112f) | (bits_of(a) & kSignBit));
}

}  // namespace float16

}  // namespace gw
