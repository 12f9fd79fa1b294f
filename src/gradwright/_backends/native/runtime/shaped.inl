// A Function as one operator of an exported graph, whose branches and loops no tracer has to follow.
//
//   NAME_shaped(like, inputs...) -> the outputs, and the new values of the overwritten inputs
//
// Each result has the shape and dtype of a tensor in `like`: that is the shape function, and each call checks it.
// Numbers travel as tensors, which a tracer can't make specific to its example.

namespace gw::inline abi3 {
namespace {

bool is_number(Kind kind) { return kind == Kind::integer || kind == Kind::real || kind == Kind::boolean; }

void call_shaped(const Operators& operators, torch::jit::Stack& stack, bool directly) {
  const Function& function = operators.function;
  std::vector<IValue> inputs = torch::jit::pop(stack, function.inputs.size());
  std::vector<Tensor> like = torch::jit::pop(stack).toTensorVector(), taken, returned;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = function.inputs.begin()[i];
    if (inputs[i].isTensor()) taken.push_back(inputs[i].toTensor());
    if (is_number(input.kind)) inputs[i] = unpack(inputs[i].toTensor(), input.kind);
    if (input.overwritten) inputs[i] = inputs[i].toTensor().clone();
  }
  torch::jit::Stack results = inputs;
  directly ? call_directly(function, results) : call_functionally(operators, results);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (function.inputs.begin()[i].overwritten) results.push_back(inputs[i]);
  }
  TORCH_CHECK(results.size() == like.size(), function.name, " has ", results.size(), " results, not ", like.size());
  for (const Tensor& model : like) {
    const Tensor& result = results[returned.size()].toTensor();
    TORCH_CHECK(result.sym_sizes() == model.sym_sizes() && result.dtype() == model.dtype(),
                "gradwright: this was converted assuming that a result of ", function.name, " is ", model.dtype(), " ",
                model.sym_sizes(), ", and it is ", result.dtype(), " ", result.sym_sizes());
    returned.push_back(unshared(result.contiguous(), taken));
  }
  stack.emplace_back(std::move(returned));
}

void shaped_kernel(const Operators& operators, torch::jit::Stack& stack) {
  size_t count = operators.function.inputs.size() + 1;
  std::vector<Tensor> like = torch::jit::peek(stack, 0, count).toTensorVector();
  if (like.empty() || !like[0].is_meta()) {
    NoGrad no_grad;
    return call_shaped(operators, stack, true);
  }
  for (Tensor& model : like) model = at::empty_symint(model.sym_sizes(), model.options());
  torch::jit::drop(stack, count);
  stack.emplace_back(std::move(like));
}

void shaped_with_autograd(const Operators& operators, torch::jit::Stack& stack) {
  if (const auto& functorch = at::functorch::functorchTLSAccessor()) functorch->checkSupportsCppAutogradFunction();
  auto inputs = torch::jit::last(stack, operators.function.inputs.size());
  if (can_run_directly(inputs)) return call_shaped(operators, stack, true);
  // A tracer that wants the backward too, as torch.compile does, needs the residuals.
  if (needs_node(operators.function, inputs)) return call_shaped(operators, stack, false);
  at::AutoDispatchBelowADInplaceOrView below;
  operators.shaped->callBoxed(stack);
}

}  // namespace
}  // namespace gw::inline abi3
