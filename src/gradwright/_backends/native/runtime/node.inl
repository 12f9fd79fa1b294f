// The autograd node of a Function, and the direct way to call one: as PyTorch's own Function.apply does it.

namespace gw::inline abi3 {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;
using Buffer = c10::SmallVector<Value, 8>;
using Needed = c10::SmallVector<bool, 8>;

const Value* as_values(const IValue* items) { return reinterpret_cast<const Value*>(items); }

// Tensors that stand in for others while PyTorch traces or transforms. Generated code must not be run on them directly.
bool is_traced(const IValue& item) {
  constexpr c10::DispatchKeySet kTraced({c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  return item.isTensor() && item.toTensor().defined() && item.toTensor().key_set().has_any(kTraced);
}

bool can_run_directly(c10::ArrayRef<IValue> items) {
  return !c10::impl::dispatch_mode_enabled() && std::none_of(items.begin(), items.end(), is_traced);
}

// Enough of a tensor to make zeros like it.
struct Outline {
  Outline() = default;
  explicit Outline(const Tensor& tensor)
      : sizes(tensor.sym_sizes().begin(), tensor.sym_sizes().end()), options(tensor.options()) {}
  Tensor zeros() const { return at::zeros_symint(sizes, options); }

  c10::SmallVector<c10::SymInt, 5> sizes;
  at::TensorOptions options;
};

class FunctionNode : public versions::BaseNode {
 public:
  FunctionNode(const Function& function, c10::ArrayRef<IValue> inputs) : function_(function) {
    // As in eager, only tensors have a place among the gradients that a hook on the node gets.
    autograd::edge_list edges;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (function.inputs.begin()[i].tracked) edges.push_back(autograd::impl::gradient_edge(inputs[i].toTensor()));
    }
    set_next_edges(std::move(edges));
  }

  std::string name() const override { return std::string(function_.name) + "Backward"; }

  // Called once the outputs have this node as their grad_fn.
  void keep(const Value* outputs, Value* residuals) {
    if (function_.outputs.size() > 1) {
      for (size_t i = 0; i < function_.outputs.size(); ++i) outlines_.emplace_back(tensor_of(outputs[i]));
    }
    for (const Residual& residual : function_.residuals) {
      IValue& value = boxed(*residuals++);
      Kept& kept = kept_.emplace_back();
      bool is_output = value.isTensor() && value.toTensor().defined() && is_own(value.toTensor());
      if (residual.keep == Keep::bits && MaskLayout::suits(value.toTensor())) {
        kept.mask = std::make_unique<MaskLayout>(value.toTensor());
        value = MaskLayout::pack(value.toTensor());
      }
      if (residual.saved) {
        const Tensor& tensor = value.toTensor();
        kept.saved = autograd::SavedVariable(tensor, is_output, is_output && tensor.is_view());
      } else if (is_output) {
        kept.output = std::make_unique<KeptOutput>(value.toTensor());
      } else {
        kept.value = std::move(value);
      }
    }
    if (function_.postponed.run) {
      source_ = std::make_shared<MaskSource>(function_.postponed, residuals);
      shrink_later(source_);
    }
  }

  void release_variables() override {
    std::lock_guard<std::mutex> lock(mutex_);
    for (Kept& kept : kept_) kept.saved.reset_data();
    source_.reset();
  }

  void release_resources() override {
    versions::BaseNode::release_resources();
    kept_.clear();
    source_.reset();
  }

 protected:
  virtual void run_backward(Buffer& in, Buffer& out, const Needed& needed) {
    function_.backward(in.data(), out.data(), needed.data());
  }

  variable_list apply(variable_list&& grads) override {
    // A backward that runs autograd may come back here, and would wait for itself.
    TORCH_CHECK(runner_ != std::this_thread::get_id(), "the backward of ", function_.name,
                " differentiates through its own output. Detach that output first.");
    std::lock_guard<std::mutex> lock(mutex_);
    runner_ = std::this_thread::get_id();
    auto finished = c10::make_scope_exit([this] { runner_ = std::thread::id(); });
    size_t first_grad = kept_.size() + function_.postponed.results;
    Buffer in(first_grad + function_.outputs.size()), out(function_.inputs.size());
    for (size_t i = 0; i < kept_.size(); ++i) boxed(in[i]) = unpack(i);
    if (function_.postponed.run) {
      TORCH_CHECK(source_, autograd::ERR_BACKWARD_TWICE);
      source_->unpack(in.data() + kept_.size());
    }
    bool grads_require_grad = false;
    for (size_t i = 0; i < function_.outputs.size(); ++i) {
      Tensor& grad = grads[i];
      if (!grad.defined() && function_.materialize_grads && function_.outputs.begin()[i].gradient_is_read) {
        grad = outlines_.empty() ? input_metadata(i).zeros_like() : outlines_[i].zeros();
      }
      grads_require_grad |= grad.defined() && grad.requires_grad();
      boxed(in[first_grad + i]) = std::move(grad);
    }
    variable_list results(num_outputs());
    bool needs_gradient = !function_.materialize_grads && !function_.takes_absent_gradients;
    if (needs_gradient && std::none_of(in.begin() + first_grad, in.end(), is_present)) return results;

    Needed needed(out.size());
    for (size_t i = 0, edge = 0; i < out.size(); ++i) needed[i] = is_tracked(i) && should_compute_output(edge++);
    bool create_graph = c10::GradMode::is_enabled();
    if (function_.once_differentiable) {
      NoGrad no_grad;
      run_backward(in, out, needed);
    } else {
      run_backward(in, out, needed);
    }
    for (size_t i = 0, edge = 0; i < out.size(); ++i) {
      if (needed[i] && boxed(out[i]).isTensor()) results[edge] = std::move(boxed(out[i])).toTensor();
      if (is_tracked(i)) ++edge;
    }
    if (create_graph && function_.once_differentiable && grads_require_grad) {
      forbid_derivative(results, "trying to differentiate twice a function that was marked with @once_differentiable");
    } else if (create_graph && function_.no_second_derivative) {
      forbid_derivative(results, function_.no_second_derivative, in);
    }
    return results;
  }

  const Function& function_;

 private:
  struct Kept {
    autograd::SavedVariable saved;
    IValue value;
    std::unique_ptr<MaskLayout> mask;
    std::unique_ptr<KeptOutput> output;
  };

  bool is_tracked(size_t input) const { return function_.inputs.begin()[input].tracked; }
  bool is_own(const Tensor& tensor) const { return autograd::impl::grad_fn_unsafe(tensor) == this; }

  IValue unpack(size_t index) {
    const Kept& kept = kept_[index];
    bool saved = function_.residuals.begin()[index].saved;
    if (kept.mask) return kept.mask->unpack(saved ? kept.saved.unpack() : kept.value.toTensor());
    if (saved) return kept.saved.unpack(getptr());
    return kept.output ? IValue(kept.output->unpack(function_.name, getptr())) : kept.value;
  }

  // The error stands between `results` and `sources`, so that a derivative with respect to those runs into it.
  static void forbid_derivative(variable_list& results, const char* message, const Buffer& sources = {}) {
    autograd::edge_list edges;
    for (const Value& source : sources) {
      if (boxed(source).isTensor() && is_present(source)) edges.push_back(autograd::impl::gradient_edge(tensor_of(source)));
    }
    auto error = versions::make_node<autograd::Error>(message, std::move(edges));
    for (Tensor& result : results) {
      if (!result.defined()) continue;
      result = result.variable_data();
      autograd::set_history(result, error);
    }
  }

  c10::SmallVector<Kept, 2> kept_;
  std::shared_ptr<MaskSource> source_;
  std::vector<Outline> outlines_;
  std::atomic<std::thread::id> runner_;
};

// Whether the call must be recorded for autograd.
bool needs_node(const Function& function, c10::ArrayRef<IValue> inputs) {
  bool needed = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!function.inputs.begin()[i].tracked) continue;
    const Tensor& input = inputs[i].toTensor();
    TORCH_CHECK_NOT_IMPLEMENTED(!torch::autograd::isFwGradDefined(input), function.name, " has no forward-mode derivative");
    needed |= input.requires_grad();
  }
  return needed && c10::GradMode::is_enabled();
}

bool carries_gradient(const Output& output, const Tensor& tensor) {
  return output.differentiable && (tensor.is_floating_point() || tensor.is_complex());
}

// Gives `outputs`, which nothing else refers to, their grad_fn.
void attach_fresh(const Function& function, const versions::NodePtr<FunctionNode>& node, const Value* outputs) {
  for (const Output& output : function.outputs) {
    const Tensor& tensor = tensor_of(*outputs++);
    if (carries_gradient(output, tensor)) {
      autograd::impl::set_gradient_edge(tensor, {node, node->add_input_metadata(tensor)});
    } else {
      node->add_input_metadata(autograd::Node::undefined_input());
    }
  }
}

// The general case, where an output is an input or a view, goes through the code that Function.apply uses.
void attach_any(const Function& function, const versions::NodePtr<FunctionNode>& node, c10::ArrayRef<IValue> inputs,
                Value* outputs) {
  variable_list tracked;
  using TensorSet = std::unordered_set<at::TensorImpl*>;
  TensorSet dirty, non_differentiable;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = function.inputs.begin()[i];
    if (input.tracked) tracked.push_back(inputs[i].toTensor());
    if (input.dirty) {
      dirty.insert(inputs[i].unsafeToTensorImpl());
      autograd::impl::bump_version(inputs[i].toTensor());
    }
  }
  std::vector<std::optional<Tensor>> raw;
  for (const Output& output : function.outputs) {
    raw.emplace_back(tensor_of(outputs[raw.size()]));
    if (!output.differentiable) non_differentiable.insert(raw.back()->unsafeGetTensorImpl());
  }
  auto no_jvp = [](variable_list, variable_list) { return variable_list(); };
  auto view = [](Tensor tensor) { return tensor.view_as(tensor); };
  auto wrapped = versions::wrap_outputs(tracked, non_differentiable, dirty, raw, node, no_jvp, /*to_save=*/TensorSet(), view, false);
  for (auto& tensor : wrapped) boxed(*outputs++) = std::move(*tensor);
}

// Replaces the inputs on `stack` with the outputs.
void call_directly(const Function& given, torch::jit::Stack& stack) {
  size_t count = given.outputs.size();
  auto inputs = torch::jit::last(stack, given.inputs.size());
  bool recorded = needs_node(given, inputs);
  if (recorded) shrink_waiting();
  const Function& function = recorded && can_keep_less(given, inputs) ? *given.lean : given;
  auto node = recorded ? versions::make_node<FunctionNode>(function, inputs) : versions::NodePtr<FunctionNode>();
  Buffer results(count + function.residuals.size() + function.postponed.arguments);
  {
    NoGrad no_grad;
    function.forward(as_values(inputs.data()), results.data());
  }
  bool fresh = std::none_of(function.inputs.begin(), function.inputs.end(), [](const Input& i) { return i.dirty; });
  for (size_t i = 0; i < count; ++i) {
    const Tensor& output = tensor_of(results[i]);
    auto same = [&](const IValue& other) { return other.isTensor() && other.toTensor().is_same(output); };
    fresh &= !output.is_view() && !output.requires_grad() && std::none_of(inputs.begin(), inputs.end(), same);
    for (size_t j = 0; j < i; ++j) fresh &= !same(boxed(results[j]));
  }
  if (!fresh) {
    attach_any(function, node, inputs, results.data());
  } else if (node) {
    attach_fresh(function, node, results.data());
  }
  if (node) node->keep(results.data(), results.data() + count);
  torch::jit::drop(stack, inputs.size());
  for (size_t i = 0; i < count; ++i) stack.push_back(std::move(boxed(results[i])));
}

}  // namespace
}  // namespace gw::inline abi3
