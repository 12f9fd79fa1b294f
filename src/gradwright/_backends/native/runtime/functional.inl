// A Function as two functional operators, for tracers such as torch.export, which can't see into generated code.
//
//   NAME_forward(inputs...) -> the outputs, the new values of the overwritten inputs, and the other residuals
//   NAME_backward(residuals, grads, like, needed) -> a gradient shaped like each tensor of `like`
//
// Neither writes to or returns an argument. Residuals that are numbers travel as small tensors. On meta tensors,
// forward runs its ATen path and backward reads `like`: those are the shape functions.

namespace gw::inline abi3 {
namespace {

struct Operators {
  const Function& function;
  std::optional<c10::OperatorHandle> forward, backward, shaped;
};

// A residual that is an input or an output needn't be returned a second time.
bool is_extra(const Residual& residual) { return residual.input < 0 && residual.output < 0; }

at::TensorOptions options_of(c10::ArrayRef<IValue> items) {
  for (const IValue& item : items) {
    if (item.isTensor()) return at::TensorOptions(item.toTensor().device());
  }
  return {};
}

Tensor pack(const IValue& item, Kind kind, at::TensorOptions options) {
  switch (kind) {
    case Kind::tensor:
      // An absent tensor travels as one with a shape that nothing else has.
      return item.toTensor().defined() ? item.toTensor() : at::empty({0, 0, 0, 0, 0, 0, 0}, options.dtype(at::kByte));
    case Kind::real:
      return at::scalar_tensor(item.toDouble(), options.dtype(at::kDouble));
    case Kind::device:
      return at::empty({0}, at::TensorOptions(item.toDevice()).dtype(at::kByte));
    case Kind::ints:
      if (options.device().is_meta()) return at::empty({static_cast<int64_t>(item.toListRef().size())}, options.dtype(at::kLong));
      return at::tensor(item.toIntVector(), options.dtype(at::kLong));
    case Kind::tensors:
      TORCH_CHECK_NOT_IMPLEMENTED(false, "a list of tensors that is kept for backward can't be traced");
    default:
      return at::scalar_tensor(item.toScalar(), options.dtype(at::kLong));
  }
}

IValue unpack(const Tensor& tensor, Kind kind) {
  switch (kind) {
    case Kind::tensor:
      return tensor.dim() == 7 && tensor.scalar_type() == at::kByte && tensor.sym_size(0) == 0 ? Tensor() : tensor;
    case Kind::real:
      return tensor.item<double>();
    case Kind::boolean:
      return tensor.item<bool>();
    case Kind::device:
      return tensor.device();
    case Kind::ints: {
      Tensor host = tensor.cpu().contiguous();
      return at::IntArrayRef(host.const_data_ptr<int64_t>(), host.numel());
    }
    default:
      return tensor.item<int64_t>();
  }
}

// `tensor` with memory of its own, given everything in `others`. It joins them.
Tensor unshared(Tensor tensor, std::vector<Tensor>& others) {
  auto shares = [&](const Tensor& other) { return other.defined() && other.is_alias_of(tensor); };
  if (tensor.sym_storage_offset() != 0 || std::any_of(others.begin(), others.end(), shares)) tensor = tensor.clone();
  return others.emplace_back(std::move(tensor));
}

void forward_kernel(const Operators& operators, torch::jit::Stack& stack) {
  const Function& function = operators.function;
  auto inputs = torch::jit::pop(stack, function.inputs.size());
  NoGrad no_grad;
  std::vector<Tensor> taken, returned;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].isTensor()) taken.push_back(inputs[i].toTensor());
    if (function.inputs.begin()[i].overwritten) inputs[i] = inputs[i].toTensor().clone();
  }
  size_t count = function.outputs.size();
  Buffer results(count + function.residuals.size());
  function.forward(as_values(inputs.data()), results.data());
  for (size_t i = 0; i < count; ++i) returned.push_back(unshared(tensor_of(results[i]), taken));
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (function.inputs.begin()[i].overwritten) returned.push_back(unshared(inputs[i].toTensor(), taken));
  }
  for (const Residual& residual : function.residuals) {
    const IValue& item = boxed(results[count++]);
    if (is_extra(residual)) returned.push_back(unshared(pack(item, residual.kind, options_of(inputs)), taken));
  }
  stack.emplace_back(std::move(returned));
}

void backward_kernel(const Operators& operators, torch::jit::Stack& stack) {
  const Function& function = operators.function;
  auto arguments = torch::jit::pop(stack, 4);
  auto like = arguments[2].toTensorVector();
  std::vector<Tensor> taken = arguments[0].toTensorVector(), returned;
  if (!like.empty() && like[0].is_meta()) {
    for (const Tensor& model : like) returned.push_back(at::empty_symint(model.sym_sizes(), model.options()));
    stack.emplace_back(std::move(returned));
    return;
  }
  // Backward is free to overwrite what it is given.
  auto own = [&](const Tensor& tensor) { return function.backward_writes && tensor.defined() ? tensor.clone() : tensor; };
  Buffer in, out(function.inputs.size());
  for (const Residual& residual : function.residuals) in.push_back(wrap(unpack(own(taken[in.size()]), residual.kind)));
  for (const IValue& grad : arguments[1].toListRef()) {
    in.push_back(wrap(own(taken.emplace_back(grad.isNone() ? Tensor() : grad.toTensor()))));
  }
  Needed needed;
  for (const IValue& flag : arguments[3].toListRef()) needed.push_back(flag.toBool());
  function.backward(in.data(), out.data(), needed.data());
  for (size_t i = 0; i < out.size(); ++i) {
    if (!needed[i]) continue;
    const Tensor& model = like[returned.size()];
    TORCH_CHECK(boxed(out[i]).isTensor() && is_present(out[i]), "gradwright: this was traced assuming that ", function.name,
                " has a gradient for each input that it ever has one for, and its backward returned None");
    Tensor grad = tensor_of(out[i]).sum_to_size(model.sizes()).to(model.options());
    returned.push_back(unshared(grad.contiguous(), taken));
  }
  stack.emplace_back(std::move(returned));
}

class FunctionalNode : public FunctionNode {
 public:
  FunctionalNode(const Operators& operators, c10::ArrayRef<IValue> inputs)
      : FunctionNode(operators.function, inputs), operators_(operators) {
    for (const IValue& input : inputs) inputs_.push_back(input.isTensor() ? Outline(input.toTensor()) : Outline());
  }

 protected:
  // Here every residual is a tensor, as `pack` made it.
  void run_backward(Buffer& in, Buffer& out, const Needed& wanted) override {
    size_t count = function_.residuals.size();
    if (c10::GradMode::is_enabled()) {
      // Only the ATen path has a derivative of its own.
      for (size_t i = 0; i < count; ++i) boxed(in[i]) = gw::unpack(tensor_of(in[i]), function_.residuals.begin()[i].kind);
      return FunctionNode::run_backward(in, out, wanted);
    }
    c10::List<Tensor> residuals, like;
    c10::List<std::optional<Tensor>> grads;
    c10::List<bool> needed;
    for (size_t i = 0; i < count; ++i) residuals.push_back(tensor_of(in[i]));
    for (size_t i = count; i < in.size(); ++i) {
      grads.push_back(is_present(in[i]) ? std::optional(tensor_of(in[i])) : std::nullopt);
    }
    for (size_t i = 0; i < out.size(); ++i) {
      needed.push_back(wanted[i] && function_.inputs.begin()[i].has_gradient);
      if (needed[i]) like.push_back(at::zeros({}, inputs_[i].options).expand_symint(inputs_[i].sizes));
    }
    if (like.empty()) return;
    torch::jit::Stack stack{residuals, grads, like, needed};
    operators_.backward->callBoxed(stack);
    const IValue* grad = stack[0].toListRef().data();
    for (size_t i = 0; i < out.size(); ++i) {
      if (needed[i]) boxed(out[i]) = *grad++;
    }
  }

 private:
  const Operators& operators_;
  std::vector<Outline> inputs_;
};

void forward_with_autograd(const Operators& operators, torch::jit::Stack& stack) {
  const Function& function = operators.function;
  std::vector<IValue> inputs = torch::jit::last(stack, function.inputs.size()).vec();
  versions::NodePtr<FunctionNode> node;
  if (needs_node(function, inputs)) node = versions::make_node<FunctionalNode>(operators, inputs);
  {
    at::AutoDispatchBelowADInplaceOrView below;
    operators.forward->callBoxed(stack);
  }
  if (!node) return;
  const Value* returned = as_values(stack.back().toListRef().data());
  const Value* extra = returned + function.outputs.size();
  Buffer residuals;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (function.inputs.begin()[i].overwritten) inputs[i] = boxed(*extra++);
  }
  for (const Residual& residual : function.residuals) {
    if (residual.output >= 0) {
      residuals.push_back(returned[residual.output]);
    } else {
      residuals.push_back(is_extra(residual) ? *extra++ : wrap(pack(inputs[residual.input], residual.kind, options_of(inputs))));
    }
  }
  attach_fresh(function, node, returned);
  node->keep(returned, residuals.data());
}

// Calls the functional forward, then does to the inputs what the Function would have done.
void call_functionally(const Operators& operators, torch::jit::Stack& stack) {
  const Function& function = operators.function;
  std::vector<IValue> inputs = torch::jit::last(stack, function.inputs.size()).vec();
  operators.forward->callBoxed(stack);
  std::vector<Tensor> returned = torch::jit::pop(stack).toTensorVector();
  const Tensor* updated = returned.data() + function.outputs.size();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = function.inputs.begin()[i];
    if (!input.overwritten) continue;
    const Tensor& value = *updated++;
    if (input.dirty) continue;
    NoGrad no_grad;
    inputs[i].toTensor().copy_(value);
  }
  for (size_t i = 0; i < function.outputs.size(); ++i) {
    int input = function.outputs.begin()[i].input;
    bool dirty = input >= 0 && function.inputs.begin()[input].dirty;
    // Not copy_, whose functional form has no derivative. Adding to minus zero changes no value.
    stack.emplace_back(dirty ? inputs[input].toTensor().fill_(-0.0).add_(returned[i]) : returned[i]);
  }
}

}  // namespace
}  // namespace gw::inline abi3
