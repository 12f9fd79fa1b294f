// Registers a Function's operators with PyTorch's dispatcher.

namespace gw::inline abi3 {
namespace {

using Implementation = void (*)(const Operators&, torch::jit::Stack&);

class BoxedKernel : public c10::OperatorKernel {
 public:
  BoxedKernel(const Operators& operators, Implementation run) : operators_(operators), run_(run) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) { run_(operators_, *stack); }

 private:
  const Operators& operators_;
  Implementation run_;
};

void call(const Operators& operators, torch::jit::Stack& stack) {
  if (const auto& functorch = at::functorch::functorchTLSAccessor()) functorch->checkSupportsCppAutogradFunction();
  if (can_run_directly(torch::jit::last(stack, operators.function.inputs.size()))) {
    call_directly(operators.function, stack);
  } else {
    call_functionally(operators, stack);
  }
}

const char* type_name(Kind kind) {
  constexpr const char* kTypes[] = {"Tensor", "int", "float", "bool", "ScalarType", "Device", "SymInt[]", "Tensor[]"};
  return kTypes[static_cast<int>(kind)];
}

// With `shaped`, those of NAME_shaped.
std::string parameters(const Function& function, bool shaped = false) {
  std::string text = shaped ? "Tensor[] like" : "";
  for (const Input& input : function.inputs) {
    Kind kind = shaped && is_number(input.kind) ? Kind::tensor : input.kind;
    text += std::string(text.empty() ? "" : ", ") + type_name(kind) + " " + input.name;
  }
  return "(" + text + ")";
}

}  // namespace

bool register_function(const Function& function) {
  static std::mutex mutex;
  std::lock_guard<std::mutex> lock(mutex);
  auto& dispatcher = c10::Dispatcher::singleton();
  std::string name = function.operator_name, forward = name + "_forward", backward = name + "_backward";
  // The name holds a hash of the code, so an operator of this name is this operator.
  if (dispatcher.findSchema({"gradwright::" + name, ""})) return false;

  // Never freed: graphs may refer to them until the process ends.
  auto& operators = *new Operators{function, {}, {}, {}};
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "gradwright", std::nullopt, __FILE__, __LINE__);
  auto implement = [&](const std::string& op, c10::DispatchKey key, Implementation run) {
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(operators, run));
    library.impl(op.c_str(), torch::dispatch(key, std::move(kernel)));
  };
  // Conservative, or TorchScript would merge two calls with the same inputs. That changes random numbers, and the
  // result of a backward that isn't linear.
  auto define = [&](const std::string& schema) {
    library.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::CONSERVATIVE));
  };

  define(forward + parameters(function) + " -> Tensor[]");
  implement(forward, c10::DispatchKey::CompositeExplicitAutograd, forward_kernel);
  implement(forward, c10::DispatchKey::Autograd, forward_with_autograd);
  define(backward + "(Tensor[] residuals, Tensor?[] grads, Tensor[] like, bool[] needed) -> Tensor[]");
  implement(backward, c10::DispatchKey::CompositeExplicitAutograd, backward_kernel);
  operators.forward = dispatcher.findSchemaOrThrow(("gradwright::" + forward).c_str(), "");
  operators.backward = dispatcher.findSchemaOrThrow(("gradwright::" + backward).c_str(), "");

  std::string shaped = name + "_shaped";
  define(shaped + parameters(function, true) + " -> Tensor[]");
  implement(shaped, c10::DispatchKey::CompositeExplicitAutograd, shaped_kernel);
  implement(shaped, c10::DispatchKey::Autograd, shaped_with_autograd);
  operators.shaped = dispatcher.findSchemaOrThrow(("gradwright::" + shaped).c_str(), "");

  std::string results;
  for (size_t i = 0; i < function.outputs.size(); ++i) results += i ? ", Tensor" : "Tensor";
  define(name + parameters(function) + " -> (" + results + ")");
  implement(name, c10::DispatchKey::CompositeImplicitAutograd, call);
  return true;
}

}  // namespace gw::inline abi3
