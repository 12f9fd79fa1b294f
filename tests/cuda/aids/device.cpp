// Gives a PyTorch that was built without CUDA the devices cuda:0 and cuda:1, in host memory.
//
// Their operators are the CPU's, except that a number is taken as ATen's CUDA sources take it.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

extern "C" {
// How often the host has read a device's memory, which would wait for a real one.
long waits;
}

namespace {

using at::Tensor;
using c10::Device;
using c10::Stream;

thread_local c10::DeviceIndex current_device;
thread_local c10::StreamId current_streams[2];

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kCUDA; }
  Device getDevice() const override { return {at::kCUDA, current_device}; }
  Device exchangeDevice(Device device) const override { return {at::kCUDA, std::exchange(current_device, device.index())}; }
  void setDevice(Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  Stream getStream(Device device) const override { return Stream(Stream::UNSAFE, device, current_streams[device.index()]); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::UNSAFE, device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void recordDataPtrOnStream(const c10::DataPtr&, const Stream&) const override {}
  // Older releases lack these two.
  virtual void* getStreamNativeHandle(const Stream stream) const { return reinterpret_cast<void*>(stream.id()); }
  virtual bool isStreamCapturing(const Stream&) const { return false; }
};

// New memory holds rubbish, and has a margin on each side that nothing may write to.
struct Allocator : c10::Allocator {
  static constexpr size_t kMargin = 512, kMostFilled = 1 << 26;
  static constexpr char kRubbish = 0x7b;

  c10::DataPtr allocate(size_t bytes) override {
    auto* block = static_cast<char*>(aligned_alloc(kMargin, (bytes / kMargin + 3) * kMargin));
    TORCH_CHECK(block, "out of memory");
    memset(block, kRubbish, kMargin + std::min(bytes, kMostFilled));
    memset(block + kMargin + bytes, kRubbish, kMargin);
    memcpy(block, &bytes, sizeof(bytes));
    return {block + kMargin, block, release, {at::kCUDA, current_device}};
  }

  static void release(void* start) {
    auto* block = static_cast<char*>(start);
    auto is_intact = [](char* from, size_t count) { return *from == kRubbish && !memcmp(from, from + 1, count - 1); };
    size_t bytes = *static_cast<size_t*>(start);
    if (!is_intact(block + sizeof(bytes), kMargin - sizeof(bytes)) || !is_intact(block + kMargin + bytes, kMargin)) abort();
    free(block);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

Allocator& allocator = *new Allocator;

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(type));
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(type), format);
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  return tensor.numel() ? at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options) : at::empty(tensor.sizes(), options);
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  waits += from.is_cpu() != to.is_cpu();
  on_host(to).copy_(on_host(from));
  return to;
}

// The arguments are those of add.out, sub.out, mul.out or div.out. False if it is no different from the CPU's.
bool compute_as_on_cuda(const std::string& name, torch::jit::Stack& args) {
  Tensor a = args[0].toTensor(), b = args[1].toTensor(), out = on_host(args.back().toTensor());
  at::ScalarType type = out.scalar_type(), wide = type == at::kDouble ? type : at::kFloat;
  if (!out.is_floating_point() || (a.dim() && b.dim() && a.is_cuda() && b.is_cuda())) return false;
  if (args.size() == 4 && args[2].toScalar().toDouble() != 1) return false;
  // What is on the device is rounded to the result's type, and a number is not.
  auto taken = [&](const Tensor& tensor) { return (tensor.is_cuda() ? on_host(tensor).to(type) : tensor).to(wide); };
  Tensor x = taken(a), y = taken(b);
  if (name == "div") {
    out.copy_(b.is_cpu() ? x.mul(1 / b.item<double>()) : x.div(y));
  } else {
    out.copy_(name == "add" ? x.add(y) : name == "sub" ? x.sub(y) : x.mul(y));
  }
  return true;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // A profile is to show only the operator that was called.
  at::DisableRecordFunctionGuard unrecorded;
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = schema.name().substr(strlen("aten::"));
  const c10::AliasInfo* aliasing = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((aliasing && !aliasing->isWrite()) || name == "set_" || name == "resize_") {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  waits += name == "_local_scalar_dense" || name == "equal" || name == "nonzero";
  torch::jit::Stack given = torch::jit::pop(*stack, schema.arguments().size()), args;
  std::optional<Device> device;
  bool has_host_tensor = false;
  auto moved = [&](const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    has_host_tensor |= tensor.is_cpu() && tensor.dim();
    TORCH_CHECK(tensor.is_cpu() || device.value_or(tensor.device()) == tensor.device(), "Expected all tensors to be on the same device");
    if (tensor.is_cuda()) device = tensor.device();
    return on_host(tensor);
  };
  for (const c10::IValue& arg : given) {
    if (arg.isList()) {
      c10::impl::GenericList items(arg.toList().elementType());
      for (const c10::IValue& item : arg.toListRef()) items.push_back(item.isTensor() ? moved(item.toTensor()) : item);
      args.push_back(items);
    } else if (arg.isDevice()) {
      device = arg.toDevice(), args.push_back(Device(at::kCPU));
    } else {
      args.push_back(arg.isTensor() ? moved(arg.toTensor()) : arg);
    }
  }
  TORCH_CHECK(!has_host_tensor || name.find("index") != std::string::npos, "Expected all tensors to be on the same device");
  bool is_arithmetic = schema.overload_name() == "out" && (name == "add" || name == "sub" || name == "mul" || name == "div");
  if (is_arithmetic && compute_as_on_cuda(name, given)) return stack->push_back(given.back());
  // The CPU's root isn't always the nearest one, and CUDA's is.
  if (name == "sqrt" && args.size() == 2) {
    Tensor roots = args[0].toTensor().to(at::kDouble).clone(at::MemoryFormat::Contiguous);
    std::for_each_n(static_cast<double*>(roots.data_ptr()), roots.numel(), [](double& each) { each = std::sqrt(each); });
    args[1].toTensor().copy_(roots);
    return stack->push_back(given.back());
  }
  op.callBoxed(args);
  for (size_t i = 0; i < args.size(); ++i) {
    c10::IValue& result = stack->emplace_back(args[i]);
    if (!result.isTensor() || !result.toTensor().defined()) continue;
    Tensor made = result.toTensor();
    if (const c10::AliasInfo* own = schema.returns()[i].alias_info()) {
      auto is_own = [&](const c10::Argument& formal) { return formal.alias_info() && *formal.alias_info() == *own; };
      result = given[std::find_if(schema.arguments().begin(), schema.arguments().end(), is_own) - schema.arguments().begin()];
      if (result.toTensor().sizes() == made.sizes()) continue;
      result.toTensor().resize_(made.sizes());
    } else {
      result = empty_strided(made.sizes(), made.strides(), made.scalar_type(), {}, device, {});
    }
    on_host(result.toTensor()).copy_(made);
  }
}

}  // namespace

namespace at {

struct StandInHooks : CUDAHooksInterface {
  explicit StandInHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 2; }
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, StandInHooks)

}  // namespace at

extern "C" void set_stream(int device, long stream) { current_streams[device] = stream; }
// Where the runtime finds the stream on torch 2.10.
extern "C" int aoti_torch_get_current_cuda_stream(int device, void** stream) {
  return *stream = reinterpret_cast<void*>(current_streams[device]), 0;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(at::kCUDA, &allocator);
  c10::impl::DeviceGuardImplRegistrar(at::kCUDA, new Guard);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("copy_", [](Tensor& to, const Tensor& from, bool) -> Tensor& { return copy_from(from, to, false), to; });
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }
