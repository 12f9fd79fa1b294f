// Values, ATen calls and facts about tensors. A gw::Value is a c10::IValue under another name.

namespace gw::inline abi3 {
namespace {

using at::Tensor;
using c10::IValue;

static_assert(sizeof(Value) == sizeof(IValue) && alignof(Value) >= alignof(IValue));

IValue& boxed(Value& value) { return *std::launder(reinterpret_cast<IValue*>(&value)); }
const IValue& boxed(const Value& value) { return *std::launder(reinterpret_cast<const IValue*>(&value)); }
const Tensor& tensor_of(const Value& value) { return boxed(value).toTensor(); }

Value wrap(IValue item) {
  Value value;
  boxed(value) = std::move(item);
  return value;
}

// A symbolic size, as torch.export passes it, becomes specific to its example here.
int64_t plain(const c10::SymInt& number) { return number.guard_int(__FILE__, __LINE__); }

template <class T, class Convert>
Value list_of(Values items, Convert convert) {
  c10::List<T> list;
  list.reserve(items.size());
  for (const Value& item : items) list.push_back(convert(item));
  return wrap(std::move(list));
}

// Plain CPU tensors have these keys and no others.
constexpr c10::DispatchKeySet kPlainKeys =
    c10::DispatchKeySet(c10::DispatchKey::CPU) | c10::DispatchKeySet(c10::DispatchKey::AutogradCPU) |
    c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView) | c10::DispatchKeySet(c10::DispatchKey::AutocastCPU);

bool is_plain_cpu(const Tensor& tensor) { return (tensor.key_set() | kPlainKeys) == kPlainKeys; }

bool is_plain_cuda(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kKeys =
      c10::DispatchKeySet(c10::DispatchKey::CUDA) | c10::DispatchKeySet(c10::DispatchKey::AutogradCUDA) |
      c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView) | c10::DispatchKeySet(c10::DispatchKey::AutocastCUDA);
  return tensor.defined() && (tensor.key_set() | kKeys) == kKeys;
}

bool is_plain_on(const Tensor& tensor, c10::Device device) {
  return device.is_cpu() ? is_plain_cpu(tensor) : is_plain_cuda(tensor) && tensor.device() == device;
}

// By their addresses, since `torch.from_numpy` gives each tensor a storage of its own.
bool share_memory(const Tensor& first, const Tensor& second) {
  auto begin = [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.storage().data()); };
  return begin(first) < begin(second) + second.storage().nbytes() && begin(second) < begin(first) + first.storage().nbytes();
}

// `to.copy_(from)`, if that is no more than moving a few bytes. A loop over time does one or two in every step.
bool copy_directly(const Tensor& to, const Tensor& from) {
  constexpr size_t kFewBytes = 64 << 10;
  auto is_simple = [](const Tensor& tensor) {
    return tensor.key_set() == kPlainKeys && tensor.is_contiguous() && !torch::autograd::isFwGradDefined(tensor);
  };
  if (c10::GradMode::is_enabled() || c10::impl::dispatch_mode_enabled() || !is_simple(to) || !is_simple(from)) return false;
  if (to.dtype() != from.dtype() || to.sizes() != from.sizes() || share_memory(to, from)) return false;
  if (to.nbytes() == 0 || to.nbytes() > kFewBytes) return false;
  std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  torch::autograd::impl::bump_version(to);
  return true;
}

struct Callee {
  const char *name, *overload;
  bool is_copy;
  // Looked up at the first call. If its library isn't loaded, an error while ours loads would end the process.
  std::once_flag found;
  std::optional<c10::OperatorHandle> handle;
};

}  // namespace

Value::Value() noexcept { new (storage_) IValue(); }
Value::Value(bool value) { new (storage_) IValue(value); }
Value::Value(int64_t value) { new (storage_) IValue(value); }
Value::Value(double value) { new (storage_) IValue(value); }
Value::Value(const char* value) { new (storage_) IValue(value); }
Value::Value(const Value& other) { new (storage_) IValue(boxed(other)); }
Value::Value(Value&& other) noexcept { new (storage_) IValue(std::move(boxed(other))); }
Value::~Value() { boxed(*this).~IValue(); }

Value& Value::operator=(Value other) noexcept {
  boxed(*this).swap(boxed(other));
  return *this;
}

bool Value::to_bool() const { return boxed(*this).toBool(); }
int64_t Value::to_int() const { return plain(boxed(*this).toSymInt()); }
double Value::to_float() const { return boxed(*this).toDouble(); }

Operator::Operator(const char* name, const char* overload)
    : handle_(new Callee{name, overload, std::string_view(name) == "aten::copy_" && !*overload}) {}

Value Operator::operator()(Values arguments) const {
  const Value* given = arguments.begin();
  Callee& callee = *static_cast<Callee*>(const_cast<void*>(handle_));
  if (callee.is_copy && copy_directly(tensor_of(given[0]), tensor_of(given[1]))) return given[0];
  torch::jit::Stack stack;
  stack.reserve(arguments.size());
  for (const Value& argument : arguments) stack.push_back(boxed(argument));
  std::call_once(callee.found, [&] { callee.handle = c10::Dispatcher::singleton().findSchemaOrThrow(callee.name, callee.overload); });
  callee.handle->callBoxed(stack);
  if (stack.size() > 1) return wrap(c10::ivalue::Tuple::create(std::move(stack)));
  return stack.empty() ? Value() : wrap(std::move(stack[0]));
}

NoGrad::NoGrad() : before_(c10::GradMode::is_enabled()) { c10::GradMode::set_enabled(false); }
NoGrad::~NoGrad() { c10::GradMode::set_enabled(before_); }
EnableGrad::EnableGrad() : before_(c10::GradMode::is_enabled()) { c10::GradMode::set_enabled(true); }
EnableGrad::~EnableGrad() { c10::GradMode::set_enabled(before_); }

void fail(const char* message) { TORCH_CHECK(false, message); }

Value ints(Values items) {
  return list_of<int64_t>(items, [](const Value& item) { return item.to_int(); });
}
Value floats(Values items) {
  return list_of<double>(items, [](const Value& item) { return item.to_float(); });
}
Value bools(Values items) {
  return list_of<bool>(items, [](const Value& item) { return item.to_bool(); });
}
Value scalars(Values items) {
  return list_of<at::Scalar>(items, [](const Value& item) { return boxed(item).toScalar(); });
}
Value tensors(Values items) { return list_of<Tensor>(items, tensor_of); }
Value optional_tensors(Values items) {
  return list_of<std::optional<Tensor>>(items, [](const Value& item) { return boxed(item).toOptional<Tensor>(); });
}

int64_t length(const Value& list) { return static_cast<int64_t>(boxed(list).toListRef().size()); }

Value get(const Value& list, int64_t index) {
  if (boxed(list).isTuple()) return wrap(boxed(list).toTupleRef().elements()[index]);
  int64_t count = length(list);
  TORCH_CHECK_INDEX(-count <= index && index < count, "tuple index out of range");
  return wrap(boxed(list).toListRef()[index < 0 ? index + count : index]);
}

Value slice(const Value& list, int64_t start, int64_t stop) {
  auto items = boxed(list).toList();
  auto bound = [count = length(list)](int64_t at) { return std::clamp<int64_t>(at < 0 ? at + count : at, 0, count); };
  c10::impl::GenericList part(items.elementType());
  for (int64_t index = bound(start); index < bound(stop); ++index) part.push_back(items.get(index));
  return wrap(std::move(part));
}

Value concat(const Value& first, const Value& second) {
  if (!boxed(first).isTensorList()) {
    auto whole = boxed(first).toSymIntVector(), rest = boxed(second).toSymIntVector();
    whole.insert(whole.end(), rest.begin(), rest.end());
    return wrap(c10::SymIntArrayRef(whole));
  }
  auto whole = boxed(first).toList().copy();
  for (const IValue& item : boxed(second).toListRef()) whole.push_back(item);
  return wrap(std::move(whole));
}

bool same_ints(const Value& first, const Value& second) {
  return boxed(first).toSymIntVector() == boxed(second).toSymIntVector();
}

int64_t dim(const Value& tensor) { return tensor_of(tensor).dim(); }
int64_t dtype(const Value& tensor) { return static_cast<int64_t>(tensor_of(tensor).scalar_type()); }
int64_t numel(const Value& tensor) { return plain(tensor_of(tensor).sym_numel()); }
int64_t size(const Value& tensor, int64_t dim) { return plain(tensor_of(tensor).sym_size(dim)); }
int64_t stride(const Value& tensor, int64_t dim) { return plain(tensor_of(tensor).sym_stride(dim)); }
Value sizes(const Value& tensor) { return wrap(tensor_of(tensor).sym_sizes()); }
Value device(const Value& tensor) { return wrap(tensor_of(tensor).device()); }
Value device_named(const char* name) { return wrap(c10::Device(name)); }
bool device_is(const Value& device, const char* type) {
  return c10::DeviceTypeName(boxed(device).toDevice().type(), /*lower_case=*/true) == type;
}
bool is_complex(const Value& tensor) { return tensor_of(tensor).is_complex(); }
bool is_contiguous(const Value& tensor) { return tensor_of(tensor).is_contiguous(); }
bool is_floating_point(const Value& tensor) { return tensor_of(tensor).is_floating_point(); }
bool is_present(const Value& tensor) { return tensor_of(tensor).defined(); }
bool is_same(const Value& tensor, const Value& other) { return tensor_of(tensor).is_same(tensor_of(other)); }
bool requires_grad(const Value& tensor) { return tensor_of(tensor).requires_grad(); }
bool item_bool(const Value& tensor) { return tensor_of(tensor).is_nonzero(); }
int64_t item_int(const Value& tensor) { return tensor_of(tensor).item().toLong(); }
double item_float(const Value& tensor) { return tensor_of(tensor).item().toDouble(); }
bool grad_enabled() { return c10::GradMode::is_enabled(); }
bool autocast_enabled() {
  return at::autocast::is_autocast_enabled(at::kCPU) || at::autocast::is_autocast_enabled(at::kCUDA);
}

Value absent() { return wrap(Tensor()); }
Value data(const Value& tensor) { return wrap(tensor_of(tensor).variable_data()); }
Value from_floats(const Value& list) { return wrap(at::tensor(boxed(list).toDoubleVector(), at::kDouble)); }
Value from_ints(const Value& list) { return wrap(at::tensor(boxed(list).toIntVector(), at::kLong)); }

void mask_fill_(const Value& tensor, const Value& mask, const Value& number) {
  const Tensor& target = tensor_of(tensor);
  Tensor chosen = tensor_of(mask);
  at::Scalar value = boxed(number).toScalar();
  if (chosen.scalar_type() == at::kBool && (chosen.dim() == 0 || chosen.sym_sizes() == target.sym_sizes())) {
    target.masked_fill_(chosen, value);
  } else {
    target.index_put_(c10::List<std::optional<Tensor>>({chosen}), target.new_full({}, value));
  }
}

// An output may have no seed or no graph, and an input may get no gradient.
Value pulled_back(const Value& outputs, const Value& inputs, const Value& seeds) {
  std::vector<Tensor> all = boxed(outputs).toTensorVector(), sources = boxed(inputs).toTensorVector(), ends, given;
  const auto listed = boxed(seeds).toListRef();
  for (size_t i = 0; i < all.size(); ++i) {
    if (listed[i].isNone() || !listed[i].toTensor().defined() || !all[i].requires_grad()) continue;
    ends.push_back(all[i]);
    given.push_back(listed[i].toTensor());
  }
  if (ends.empty()) return wrap(std::vector<Tensor>(sources.size()));
  return wrap(torch::autograd::grad(ends, sources, given, /*retain_graph=*/false, /*create_graph=*/false,
                                    /*allow_unused=*/true));
}

Value gradients(const Value& outputs, const Value& inputs, const Value& seeds, bool retain_graph, bool create_graph) {
  std::vector<Tensor> given;
  for (const IValue& seed : boxed(seeds).toListRef()) given.push_back(seed.isNone() ? Tensor() : seed.toTensor());
  return wrap(torch::autograd::grad(boxed(outputs).toTensorVector(), boxed(inputs).toTensorVector(), given, retain_graph,
                                    create_graph));
}

// For each dummy gradient, a tensor that passes its gradient to `inputs` as a backward passed the dummy to `grads`.
Value transposed(const Value& inputs, const Value& grads, const Value& dummies) {
  std::vector<Tensor> sources = boxed(inputs).toTensorVector(), found = boxed(grads).toTensorVector();
  std::vector<Tensor> leaves = boxed(dummies).toTensorVector(), ends = leaves, seeds;
  // Each dummy is among the ends too, in case backward ignores it.
  for (const Tensor& leaf : leaves) seeds.push_back(at::zeros_like(leaf));
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!found[i].defined() || !found[i].requires_grad()) continue;
    ends.push_back(found[i]);
    seeds.push_back(sources[i].type_as(found[i]).expand_as(found[i]));
  }
  return wrap(torch::autograd::grad(ends, leaves, seeds, /*retain_graph=*/true, /*create_graph=*/true));
}

}  // namespace gw::inline abi3
