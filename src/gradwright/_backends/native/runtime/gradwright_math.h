// Arithmetic for generated code: Python's on numbers, and PyTorch's on elements.
//
// Compiler built-ins stand in for <cmath>, which alone would double the time of a build.
#pragma once

#include "gradwright.h"

// Each loop is built for several instruction sets, and the loader picks the best that the CPU has.
#if defined(__x86_64__) && defined(__GLIBC__) && (!defined(__clang__) || __clang_major__ >= 14)
#define GW_LOOP __attribute__((target_clones("avx2", "default"))) static
#else
#define GW_LOOP static
#endif

#define GW_INLINE [[gnu::always_inline]] inline

namespace gw {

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
inline int64_t floordiv(int64_t a, int64_t b) { return (a - mod(a, b)) / b; }
inline double floordiv(double a, double b) { return __builtin_round((a - mod(a, b)) / b); }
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

// Both sides are computed before the choice, which lets the compiler make it a blend and not a branch.
template <class T>
GW_INLINE T where(bool condition, T a, T b) { return condition ? a : b; }
// A plain cast from bool keeps GCC from vectorising the loop.
template <class T>
GW_INLINE T from_mask(bool mask) { return where(mask, T(1), T(0)); }
// NaN wins, on either side.
template <class T>
GW_INLINE T maximum(T a, T b) { return where(a != a, a, where(a > b, a, b)); }
template <class T>
GW_INLINE T minimum(T a, T b) { return where(a != a, a, where(a < b, a, b)); }
template <class T>
GW_INLINE T sign(T a) { return where(a > 0, T(1), T(0)) - where(a < 0, T(1), T(0)); }

}  // namespace gw
