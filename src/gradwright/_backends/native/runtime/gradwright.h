// The interface between generated code and the gradwright runtime.
//
// It includes no header of PyTorch's, which is why a Function compiles in a fraction of a second.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#pragma GCC visibility push(default)

// A change to a layout or signature below needs a new number, so that two runtimes can share a process.
namespace gw::inline abi1 {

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
Value gradients(const Value& outputs, const Value& inputs, const Value& seeds, bool retain_graph, bool create_graph);

// Fused loops.

// The numbers are those of c10::ScalarType.
enum class Dtype : int8_t { uint8 = 0, int8 = 1, int16 = 2, int32 = 3, int64 = 4, float32 = 6, float64 = 7, boolean = 11 };

struct Operand {
  Dtype dtype;
  bool zero_dim = false;
};

// `loop` gets one contiguous run of each input and then each output, or the one element of a 0-d input.
struct Kernel {
  void (*loop)(void* const* data, const double* numbers, int64_t count);
  std::initializer_list<Operand> inputs;
  std::initializer_list<Dtype> outputs;
  // Sets of inputs, as bits. Each set alone must broadcast to the shape of the whole loop.
  std::initializer_list<uint32_t> spans;
};

// Runs `kernel` and returns true, or does nothing and returns false if the inputs aren't what it was made for.
bool fused(const Kernel& kernel, std::initializer_list<const Value*> inputs, std::initializer_list<double> numbers,
           std::initializer_list<Value*> outputs);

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

struct Residual {
  Kind kind;
  bool saved;  // Its version is checked, and backward frees it.
  int input = -1;
  int output = -1;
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
  bool once_differentiable;
  // The error that any second derivative raises, if there is one.
  const char* no_second_derivative;
};

// Defines the operators of `function`, unless they exist. It must stay alive for good.
bool register_function(const Function& function);

}  // namespace gw::inline abi1

#pragma GCC visibility pop
