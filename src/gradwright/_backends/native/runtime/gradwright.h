// The interface between generated code and the gradwright runtime.
//
// It includes no header of PyTorch's, which is why a Function compiles in a fraction of a second.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#pragma GCC visibility push(default)

// A change to a layout or signature below needs a new number, so that two runtimes can share a process.
namespace gw::inline abi3 {

// A tensor, number, device, string or list: whatever an operator takes. The default is None.
class Value {
 public:
  Value() noexcept;
  Value(bool);
  Value(int64_t);
  Value(int value) : Value(int64_t{value}) {}
  Value(double);
  Value(const char*);
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(Value) noexcept;
  ~Value();

  bool to_bool() const;
  int64_t to_int() const;
  double to_float() const;

 private:
  alignas(8) unsigned char storage_[16];
};

using Values = std::initializer_list<Value>;

// An ATen operator. It takes every argument of its schema, and gives several results as a tuple.
class Operator {
 public:
  Operator(const char* name, const char* overload);
  Value operator()(Values arguments) const;

 private:
  const void* handle_;
};

// Turns gradients off for a scope.
class NoGrad {
 public:
  NoGrad();
  ~NoGrad();
  NoGrad(const NoGrad&) = delete;

 private:
  bool before_;
};

// Turns gradients on for a scope.
class EnableGrad {
 public:
  EnableGrad();
  ~EnableGrad();
  EnableGrad(const EnableGrad&) = delete;

 private:
  bool before_;
};

[[noreturn]] void fail(const char* message);
inline void guard(bool holds, const char* message) {
  if (!holds) fail(message);
}

// Lists and tuples.
Value ints(Values items);
Value floats(Values items);
Value bools(Values items);
Value scalars(Values items);
Value tensors(Values items);
Value optional_tensors(Values items);
int64_t length(const Value& list);
Value get(const Value& list, int64_t index);
Value slice(const Value& list, int64_t start, int64_t stop);
Value concat(const Value& first, const Value& second);
bool same_ints(const Value& first, const Value& second);

// Facts about tensors and the calling thread.
int64_t dim(const Value& tensor);
int64_t dtype(const Value& tensor);
int64_t numel(const Value& tensor);
int64_t size(const Value& tensor, int64_t dim);
int64_t stride(const Value& tensor, int64_t dim);
Value sizes(const Value& tensor);
Value device(const Value& tensor);
Value device_named(const char* name);
bool device_is(const Value& device, const char* type);
bool is_complex(const Value& tensor);
bool is_contiguous(const Value& tensor);
bool is_floating_point(const Value& tensor);
bool is_present(const Value& tensor);
bool is_same(const Value& tensor, const Value& other);
bool requires_grad(const Value& tensor);
bool item_bool(const Value& tensor);
int64_t item_int(const Value& tensor);
double item_float(const Value& tensor);
bool grad_enabled();
bool autocast_enabled();

// Tensor operations that ATen has no operator for.
Value absent();
Value data(const Value& tensor);
Value from_floats(const Value& list);
Value from_ints(const Value& list);
void mask_fill_(const Value& tensor, const Value& mask, const Value& number);
Value pulled_back(const Value& outputs, const Value& inputs, const Value& seeds);
Value gradients(const Value& outputs, const Value& inputs, const Value& seeds, bool retain_graph, bool create_graph);
Value transposed(const Value& inputs, const Value& grads, const Value& dummies);

// Fused loops.

// The numbers are those of c10::ScalarType.
enum class Dtype : int8_t {
  uint8 = 0, int8 = 1, int16 = 2, int32 = 3, int64 = 4, float16 = 5, float32 = 6, float64 = 7, boolean = 11, bfloat16 = 15
};

// How many values an operand has: one, one for each row, or one for each element.
enum class Level : int8_t { scalar, row, element };

struct Operand {
  Dtype dtype;
  Level level = Level::element;
  bool read = true;     // Otherwise only its shape counts.
  bool sliced = false;  // Each trip of the kernel's staged loop takes one slice of it, along `dim`.
  int dim = 0;
  bool stored = false;  // The kernel overwrites it, or each trip its slice.
};

// What becomes of the values that a kernel writes. A sum takes them in float where its dtype is narrower.
enum class Form : int8_t { plain, sum, mean, stack };

struct Result {
  Dtype dtype;
  Level level = Level::element;
  Form form = Form::plain;
  std::initializer_list<int64_t> dims = {};  // For a sum, none means all. A stack has one, with a slice for each trip.
  bool keepdim = false;
  // The inputs from which eager would take its layout, the first one first. With none, it is contiguous.
  std::initializer_list<int> like = {};
};

// The part of the work that one call of a kernel does: `rows` times `columns` elements.
struct Tile {
  // A contiguous run of an operand. The inputs come first, and then the results.
  template <class T>
  T* operand(int index) const { return static_cast<T*>(operands[index]); }
  // Room for a value that is kept from one loop to the next.
  template <class T>
  T* scratch(int index) const { return reinterpret_cast<T*>(memory + index * pitch); }
  // A trip of a staged loop lies between these two. The first moves the sliced operands, and gives the trip's numbers.
  const double* enter(int64_t trip);
  void leave();
  // Says that this many steps, each one element's trip, come next. That share of the next tile is fetched meanwhile.
  void pace(int64_t steps);

  int64_t rows, columns, trips;
  const double* numbers;
  void** operands;
  char* memory;
  int64_t pitch;
};

// In a span, it stands for a value that has one element for each row.
constexpr uint64_t kRowSpan = uint64_t{1} << 63;

struct Kernel {
  void (*run)(Tile* tile);
  std::initializer_list<Operand> inputs;
  std::initializer_list<Result> results;
  // Sets of inputs, as bits. Each set alone must broadcast to the shape of the whole loop.
  std::initializer_list<uint64_t> spans = {};
  // The dimensions that make up a row. They must be the last ones.
  std::initializer_list<int64_t> row_dims = {};
  int scratch = 0;
  int routines = 0;  // How many it applies. They make a smaller loop worth its threads.
  // ATen may raise for a finite number beyond this, which doesn't fit the dtype.
  double largest_number = __builtin_inf();
};

// The trips of a staged loop. Each has an index for every sliced input, followed by its numbers.
class Trips {
 public:
  Trips() = default;
  Trips(const Trips&) = delete;
  ~Trips();
  void add(std::initializer_list<double> trip);
  const double* operator[](int64_t trip) const { return table_ + trip * width_; }
  int64_t size() const { return size_; }
  int64_t width() const { return width_; }

 private:
  double* table_ = nullptr;
  int64_t size_ = 0, capacity_ = 0, width_ = 0;
};

// Runs `kernel` and returns true, or does nothing and returns false if the inputs aren't what it was made for.
// A result that is null isn't wanted.
bool fused(const Kernel& kernel, std::initializer_list<const Value*> inputs, std::initializer_list<double> numbers,
           std::initializer_list<Value*> results, const Trips* trips = nullptr);

// The same loop as a `Kernel`, for CUDA.
struct CudaKernel {
  const char* where;
  // It follows gradwright_cuda.h.
  const char* source;
  // For each input and then each result: whether what is written there must be ATen's, bit for bit.
  std::initializer_list<bool> exact;
  bool holds_under_autocast;
};

struct Trial;

// One call of a CUDA kernel. Where `fused` returns false, the caller runs the operators, and then calls `compare`.
class CudaAttempt {
 public:
  explicit CudaAttempt(const CudaKernel& kernel) : kernel_(kernel) {}
  CudaAttempt(const CudaAttempt&) = delete;
  ~CudaAttempt() {
    if (trial_) forget();
  }

  // As `gw::fused`. The tensors must be on each of `devices`.
  bool fused(std::initializer_list<Value> devices, const Kernel& description, std::initializer_list<const Value*> inputs,
             std::initializer_list<double> numbers, std::initializer_list<Value*> results, const Trips* trips = nullptr);
  // If the kernel has run on trial, this is where it is trusted or dropped.
  void compare() {
    if (trial_) judge();
  }

 private:
  void judge();
  void forget();

  const CudaKernel& kernel_;
  Trial* trial_ = nullptr;
};

// The widest vectors that this CPU has, as PyTorch sees it.
enum class Isa : int8_t { baseline, avx2, avx512 };
extern const Isa isa;

// What kernels leave to the runtime. `in` and `out` may be the same.
enum class Routine : int8_t {
  acos, asin, atan, cos, erf, erfc, exp, exp2, expm1, log, log10, log1p, log2, sin, tan, tanh
};
void apply(Routine routine, const float* in, float* out, int64_t count);
void apply(Routine routine, const double* in, double* out, int64_t count);

enum class Fold : int8_t { sum, max, min };
void fold_rows(Fold fold, const float* in, float* out, int64_t rows, int64_t columns);
void fold_rows(Fold fold, const double* in, double* out, int64_t rows, int64_t columns);

// Functions.

enum class Kind : int8_t { tensor, integer, real, boolean, dtype, device, ints, tensors };

struct Input {
  const char* name;
  Kind kind;
  bool tracked = false;      // Autograd knows about it.
  bool has_gradient = false; // Backward may return a gradient for it.
  bool overwritten = false;
  bool dirty = false;
};

struct Output {
  bool differentiable;
  bool gradient_is_read;
  int input = -1;  // The input that it is, if it is one.
};

// How much of a tensor is kept: all of it, or a bit for each element of a mask.
enum class Keep : int8_t { whole, bits };

struct Residual {
  Kind kind;
  bool saved;  // Its version is checked, and backward frees it.
  int input = -1;
  int output = -1;
  Keep keep = Keep::whole;
};

// Makes the masks that backward needs of a saved input, at a time that the runtime chooses.
struct Postponed {
  void (*run)(const Value* in, Value* out) = nullptr;
  int input = -1;
  // Forward returns its arguments after the residuals, that input first. Backward takes its results there.
  int arguments = 0, results = 0;
};

struct Function {
  const char* name;
  const char* operator_name;
  std::initializer_list<Input> inputs;
  std::initializer_list<Output> outputs;
  std::initializer_list<Residual> residuals;
  // From the inputs to the outputs, followed by the residuals.
  void (*forward)(const Value* in, Value* out);
  // From the residuals, followed by the outputs' gradients, to the inputs' gradients that are `needed`.
  void (*backward)(const Value* in, Value* out, const bool* needed);
  bool backward_writes;  // To its arguments.
  bool materialize_grads;
  bool takes_absent_gradients;  // Otherwise backward is left out when it would get no gradient at all.
  bool once_differentiable;
  // The error that any second derivative raises, if there is one.
  const char* no_second_derivative;
  // The same Function, keeping less for backward. Only that one may postpone anything.
  const Function* lean = nullptr;
  Postponed postponed = {};
};

// Defines the operators of `function`, unless they exist. It must stay alive for good.
bool register_function(const Function& function);
// Applies a Function that has one output.
Value call(const Function& function, Values arguments);

// Units: ordinary code and the Functions in it, with a derived backward.

struct UnitInput {
  const char* name;
  Kind kind;
  bool tracked = false;  // It is taken to require a gradient.
  bool held = false;     // Some gradient depends on its values.
};

// The sets are bits, of inputs for the first and of outputs for the others.
struct UnitOutput {
  // From the residuals, followed by this output's gradient, to the inputs' gradients. Null if it has none.
  void (*backward)(const Value* in, Value* out, const bool* needed) = nullptr;
  uint64_t reaches = 0;  // Those that get a gradient.
  uint64_t follows = 0;  // Those that it is computed from, and that the user can get at.
  uint64_t spends = 0;   // Those whose backward eager would refuse after this one's.
};

struct Unit {
  const char* name;
  const char* operator_name;
  const char* where;
  std::initializer_list<UnitInput> inputs;
  std::initializer_list<UnitOutput> outputs;
  int residuals;
  // From the inputs to the outputs, followed by the residuals.
  void (*forward)(const Value* in, Value* out);
  // The original operators, or null if no gradient can flow through them. After the inputs it takes a token for each
  // output and then the residuals, any of which may be None.
  void (*plain)(const Value* in, Value* out) = nullptr;
  bool calls_functions = false;
  // The GPU that it was derived for. Otherwise that is the CPU.
  int cuda_device = -1;
};

// `tensor`, with the history of `token` if there is one and the loop doesn't go on.
Value rejoined(const Value& tensor, const Value& token, bool goes_on);
// Gives `tensor` the values that it had in this trip, unseen by autograd, if there is a `stack` of those.
void restore_(const Value& tensor, const Value& stack, int64_t trip);
// Defines the operator of `unit`, unless it exists. It must stay alive for good.
bool register_unit(const Unit& unit);

}  // namespace gw::inline abi3

#pragma GCC visibility pop
