// Transcendental functions over arrays, from the libraries that ATen itself uses.
//
// libtorch has MKL's for some functions on x86-64, and SLEEF's for all. What a build of it exports is known only at run
// time, so they are looked up by name. The C library stands in for any that is missing.

namespace gw::inline abi3 {
namespace {

struct Names {
  const char* name;
  const char* mkl;  // Null where ATen doesn't use MKL.
  float (*on_float)(float);
  double (*on_double)(double);
  bool is_slow_in_sleef = false;
};

// In the order of `Routine`.
const Names kRoutines[] = {
    {"acos", "Acos", ::acosf, ::acos},
    {"asin", "Asin", ::asinf, ::asin},
    {"atan", "Atan", ::atanf, ::atan},
    {"cos", "Cos", ::cosf, ::cos},
    {"erf", "Erf", ::erff, ::erf, true},
    {"erfc", "Erfc", ::erfcf, ::erfc, true},
    {"exp", "Exp", ::expf, ::exp},
    {"exp2", nullptr, ::exp2f, ::exp2},
    {"expm1", nullptr, ::expm1f, ::expm1},
    {"log", "Ln", ::logf, ::log},
    {"log10", "Log10", ::log10f, ::log10},
    {"log1p", nullptr, ::log1pf, ::log1p},
    {"log2", "Log2", ::log2f, ::log2},
    {"sin", "Sin", ::sinf, ::sin},
    {"tan", "Tan", ::tanf, ::tan},
    {"tanh", "Tanh", ::tanhf, ::tanh},
};
static_assert(std::size(kRoutines) == static_cast<size_t>(Routine::tanh) + 1);

// A macro, because a vector is passed in registers only by a function that is built for its instruction set.
#define GW_OVER_VECTORS(name, bytes, ...)                                                   \
  template <class T>                                                                        \
  [[__VA_ARGS__]] void name(void* symbol, const T* in, T* out, int64_t count) {             \
    typedef T Vector __attribute__((vector_size(bytes)));                                   \
    constexpr int64_t kLanes = bytes / sizeof(T);                                           \
    auto function = reinterpret_cast<Vector (*)(Vector)>(symbol);                           \
    Vector vector{};                                                                        \
    for (; count >= kLanes; in += kLanes, out += kLanes, count -= kLanes) {                 \
      std::memcpy(&vector, in, bytes);                                                      \
      vector = function(vector);                                                            \
      std::memcpy(out, &vector, bytes);                                                     \
    }                                                                                       \
    if (count == 0) return;                                                                 \
    Vector rest{};                                                                          \
    std::memcpy(&rest, in, count * sizeof(T));                                              \
    rest = function(rest);                                                                  \
    std::memcpy(out, &rest, count * sizeof(T));                                             \
  }
#if defined(__x86_64__)
GW_OVER_VECTORS(over_64_bytes, 64, GW_AVX512)
GW_OVER_VECTORS(over_32_bytes, 32, GW_AVX2)
#elif defined(__aarch64__)
GW_OVER_VECTORS(over_16_bytes, 16)
#endif
#undef GW_OVER_VECTORS

template <class T>
class ArrayFunction {
 public:
  explicit ArrayFunction(const Names& names) : names_(names) {
#if defined(__x86_64__)
    if (isa == Isa::avx512) find_sleef(64, over_64_bytes<T>);
    if (isa == Isa::avx2) find_sleef(32, over_32_bytes<T>);
    // On another maker's CPU, MKL runs its oldest code, which takes up to three times as long as SLEEF's.
    if (names.mkl && (__builtin_cpu_is("intel") || !sleef_ || names.is_slow_in_sleef)) {
      mkl_ = reinterpret_cast<Mkl>(dlsym(RTLD_DEFAULT, c10::str(kIsFloat ? "vms" : "vmd", names.mkl).c_str()));
    }
#elif defined(__aarch64__)
    find_sleef(16, over_16_bytes<T>);
#endif
  }

  void operator()(const T* in, T* out, int64_t count) const {
    if (mkl_ && count <= INT32_MAX) return mkl_(count, in, out, kMklMode);
    if (sleef_) return over_vectors_(sleef_, in, out, count);
    for (int64_t i = 0; i < count; ++i) out[i] = kIsFloat ? names_.on_float(in[i]) : names_.on_double(in[i]);
  }

 private:
  using Mkl = void (*)(int64_t count, const T* in, T* out, int64_t mode);
  using OverVectors = void (*)(void* symbol, const T* in, T* out, int64_t count);
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  // As ATen has it: VML_HA | VML_FTZDAZ_OFF | VML_ERRMODE_IGNORE.
  static constexpr int64_t kMklMode = 0x2 | 0x140000 | 0x100;

  void find_sleef(size_t bytes, OverVectors over_vectors) {
    const char* accuracy = std::string_view(names_.name) == "erfc" ? "_u15" : "_u10";
    sleef_ = dlsym(RTLD_DEFAULT, c10::str("Sleef_", names_.name, kIsFloat ? "f" : "d", bytes / sizeof(T), accuracy).c_str());
    over_vectors_ = over_vectors;
  }

  const Names& names_;
  Mkl mkl_ = nullptr;
  void* sleef_ = nullptr;
  OverVectors over_vectors_ = nullptr;
};

template <class T>
const ArrayFunction<T>& array_function(Routine routine) {
  static const auto& functions = *[] {
    auto* found = new std::vector<ArrayFunction<T>>(std::begin(kRoutines), std::end(kRoutines));
    // MKL picks its code at the first call, which must not be made by two threads at once.
    T one = 1;
    (*found)[static_cast<size_t>(Routine::erf)](&one, &one, 1);
    return found;
  }();
  return functions[static_cast<size_t>(routine)];
}

}  // namespace

void apply(Routine routine, const float* in, float* out, int64_t count) { array_function<float>(routine)(in, out, count); }
void apply(Routine routine, const double* in, double* out, int64_t count) { array_function<double>(routine)(in, out, count); }

}  // namespace gw::inline abi3
