// Runs a unit, and gives each of its outputs an autograd node.
//
// A node's own backward is the derived one. Whatever that can't serve, such as a second derivative, it gets by running
// the unit's original operators again under autograd.

namespace gw::inline abi3 {
namespace {

constexpr uint64_t bit(size_t index) { return uint64_t{1} << index; }

c10::Device device_of(const Unit& unit) {
  return unit.cuda_device < 0 ? c10::Device(at::kCPU) : c10::Device(at::kCUDA, unit.cuda_device);
}

struct Registered {
  const Unit& unit;
  // How often a backward has had to run the original operators again.
  std::atomic<int64_t> replays = 0;
};

// An input as it was in forward. Only its outline is kept if no gradient depends on its values.
struct Held {
  IValue value;
  uint32_t version = 0;
  Outline outline;
};

// What the nodes of one call share.
struct Memory {
  std::mutex mutex;
  std::vector<autograd::SavedVariable> tensors;
  // None stands for the next of `tensors`.
  std::vector<IValue> residuals;
  std::vector<Held> inputs;
  // Per output. A node that has gone leaves null.
  c10::SmallVector<autograd::Node*, 2> nodes;
  // The outputs whose backward can't run any more.
  uint64_t spent = 0;
  // Per output: the backward pass in which a later output has done its work too.
  c10::SmallVector<int64_t, 2> covered_in;
};

// Whether the user is to see the gradient that arrives at `node` in this pass.
bool is_observed(autograd::Node& node) {
  if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() || !node.pre_hooks().empty()) return true;
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (!plan) return false;
  auto found = plan->find(&node);
  return found != plan->end() && found->second.captures_;
}

// The values of `data` with the history `edge`, behind a node of its own at which a gradient can be taken.
Tensor grafted(const Tensor& data, const autograd::Edge& edge) {
  Tensor made = autograd::make_variable(data.tensor_data(), edge);
  autograd::impl::set_version_counter(made, data.unsafeGetTensorImpl()->version_counter());
  return made.alias();
}

class UnitNode : public versions::BaseNode {
 public:
  UnitNode(Registered& registered, size_t index, std::shared_ptr<Memory> memory, autograd::edge_list&& edges)
      : registered_(registered), index_(index), memory_(std::move(memory)) {
    set_next_edges(std::move(edges));
    memory_->nodes[index] = this;
  }

  ~UnitNode() override { leave(); }

  std::string name() const override { return std::string(unit().name) + "Backward"; }

  void will_release_variables() override { is_last_run_ = true; }

  // Eager would have freed what this output shares with the others. Those that are part of this pass come on their own.
  void release_variables() override {
    // It is also called when the node goes, which is nothing to the others.
    if (!is_last_run_.exchange(false)) return;
    const auto* pass = autograd::get_current_graph_task_nodes_in_graph();
    Memory freed;
    std::lock_guard<std::mutex> lock(memory_->mutex);
    for (size_t i = 0; i < memory_->nodes.size(); ++i) {
      bool comes = i != index_ && pass && pass->count(memory_->nodes[i]);
      if (output().spends & bit(i) && !comes) memory_->spent |= bit(i);
    }
    free_if_spent(freed);
  }

  void release_resources() override {
    versions::BaseNode::release_resources();
    leave();
  }

 protected:
  variable_list apply(variable_list&& grads) override {
    const Tensor& grad = grads[0];
    int64_t pass = autograd::get_current_graph_task_id();
    bool is_seen = false;
    Buffer in;
    {
      std::lock_guard<std::mutex> lock(memory_->mutex);
      TORCH_CHECK(!(memory_->spent & bit(index_)), autograd::ERR_BACKWARD_TWICE);
      if (!grad.defined() && memory_->covered_in[index_] == pass) return variable_list(num_outputs());
      for (size_t i = 0; i < memory_->nodes.size(); ++i) is_seen |= output().follows & bit(i) && is_observed(*memory_->nodes[i]);
    }
    // Unpacking raises if a tensor has been overwritten.
    auto tensor = memory_->tensors.begin();
    for (const IValue& residual : memory_->residuals) in.push_back(wrap(residual.isNone() ? (tensor++)->unpack() : residual));
    // A Function takes an absent gradient for zeros, and PyTorch's own operators pass it on.
    if (!grad.defined()) return unit().calls_functions ? replay(grad, in) : variable_list(num_outputs());
    if (is_seen || c10::GradMode::is_enabled() || !is_plain_on(grad, device_of(unit())) || c10::impl::dispatch_mode_enabled() ||
        autograd::isFwGradDefined(grad)) {
      ++registered_.replays;
      return replay(grad, in);
    }
    in.push_back(wrap(grad));
    Buffer out(unit().inputs.size());
    Needed needed(out.size());
    for (size_t i = 0, edge = 0; i < out.size(); ++i) needed[i] = output().reaches & bit(i) && task_should_compute_output(edge++);
    output().backward(in.data(), out.data(), needed.data());
    variable_list results(num_outputs());
    for (size_t i = 0, edge = 0; i < out.size(); ++i) {
      if (needed[i]) results[edge] = std::move(boxed(out[i])).toTensor();
      if (output().reaches & bit(i)) ++edge;
    }
    std::lock_guard<std::mutex> lock(memory_->mutex);
    for (size_t i = 0; i < memory_->nodes.size(); ++i) {
      if (output().follows & bit(i)) memory_->covered_in[i] = pass;
    }
    return results;
  }

 private:
  const Unit& unit() const { return registered_.unit; }
  const UnitOutput& output() const { return unit().outputs.begin()[index_]; }

  // Freeing a tensor may wait for Python's lock, so `freed` must outlive ours.
  void free_if_spent(Memory& freed) {
    for (size_t i = 0; i < memory_->nodes.size(); ++i) {
      if (memory_->nodes[i] && !(memory_->spent & bit(i))) return;
    }
    freed.tensors.swap(memory_->tensors);
    freed.inputs.swap(memory_->inputs);
  }

  void leave() {
    if (auto memory = memory_) {
      Memory freed;
      std::lock_guard<std::mutex> lock(memory->mutex);
      memory->nodes[index_] = nullptr;
      free_if_spent(freed);
      memory_.reset();
    }
  }

  Tensor input(size_t index) const {
    const Held& held = memory_->inputs[index];
    if (held.value.isNone()) return held.outline.zeros();
    TORCH_CHECK(held.value.toTensor()._version() == held.version, "gradwright: this backward has to run ", unit().where,
                " again, as for a second derivative, but one of its inputs has been overwritten since forward. "
                "Overwrite a copy instead, or don't compile this model.");
    return held.value.toTensor();
  }

  // The outputs that this one follows are treated as inputs, and pass their gradients on themselves.
  variable_list replay(const Tensor& grad, const Buffer& residuals) {
    bool create_graph = c10::GradMode::is_enabled();
    size_t count = unit().inputs.size();
    Buffer in(count + unit().outputs.size()), out(unit().outputs.size());
    in.append(residuals.begin(), residuals.end());
    variable_list sources;
    Tensor end;
    {
      EnableGrad enable_grad;
      for (size_t i = 0; i < count; ++i) {
        if (unit().inputs.begin()[i].kind != Kind::tensor) {
          boxed(in[i]) = memory_->inputs[i].value;
        } else if (output().reaches & bit(i)) {
          boxed(in[i]) = sources.emplace_back(grafted(input(i), next_edge(sources.size())));
        } else {
          // A Function may ask about the flag.
          boxed(in[i]) = input(i).tensor_data().set_requires_grad(unit().inputs.begin()[i].tracked);
        }
      }
      for (size_t i = 0; i < out.size(); ++i) {
        if (!(output().follows & bit(i))) continue;
        const autograd::Edge& edge = next_edge(sources.size());
        boxed(in[count + i]) = sources.emplace_back(grafted(edge.function->input_metadata(0).zeros_like(), edge));
      }
      unit().plain(in.data(), out.data());
      end = tensor_of(out[index_]);
      if (!grad.defined()) end = autograd::UndefinedGrad().apply(variable_list{end})[0];
    }
    return autograd::grad({end}, sources, {grad.defined() ? grad : at::zeros_like(end)}, /*retain_graph=*/create_graph,
                          create_graph, /*allow_unused=*/true);
  }

  Registered& registered_;
  size_t index_;
  std::atomic<bool> is_last_run_ = false;
  std::shared_ptr<Memory> memory_;
};

// Whether the derived code is right for this call, in which gradients are on.
bool is_as_derived(const Unit& unit, c10::ArrayRef<IValue> inputs) {
  if (at::SavedTensorDefaultHooks::get_hooks()) return false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].isTensor()) continue;
    const Tensor& tensor = inputs[i].toTensor();
    if (tensor.requires_grad() != unit.inputs.begin()[i].tracked || tensor.is_inference()) return false;
  }
  return true;
}

std::shared_ptr<Memory> remember(const Unit& unit, c10::ArrayRef<IValue> inputs, Value* results) {
  auto memory = std::make_shared<Memory>();
  memory->nodes.resize(unit.outputs.size());
  memory->covered_in.resize(unit.outputs.size(), -1);
  memory->tensors.reserve(unit.residuals);
  memory->residuals.reserve(unit.residuals);
  for (int i = 0; i < unit.residuals; ++i) {
    IValue& residual = boxed(results[unit.outputs.size() + i]);
    if (residual.isTensor()) {
      const Tensor& tensor = residual.toTensor();
      // An output will hold the nodes, so they must not hold it.
      bool is_output = std::any_of(results, results + unit.outputs.size(), [&](const Value& v) { return tensor_of(v).is_same(tensor); });
      memory->tensors.emplace_back(is_output || tensor.is_view() ? tensor.tensor_data() : tensor, /*is_output=*/false);
    }
    memory->residuals.push_back(residual.isTensor() ? IValue() : residual);
  }
  memory->inputs.resize(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Held& held = memory->inputs[i];
    if (!inputs[i].isTensor()) {
      held.value = inputs[i];
    } else if (unit.inputs.begin()[i].held) {
      held.value = inputs[i].toTensor().tensor_data(), held.version = inputs[i].toTensor()._version();
    } else {
      held.outline = Outline(inputs[i].toTensor());
    }
  }
  return memory;
}

void attach(Registered& registered, c10::ArrayRef<IValue> inputs, Value* results) {
  const Unit& unit = registered.unit;
  auto memory = remember(unit, inputs, results);
  // An output gets its node after those that it follows.
  for (uint64_t done = 0, before = 1; std::exchange(before, done) != done;) {
    for (size_t index = 0; index < unit.outputs.size(); ++index) {
      const UnitOutput& output = unit.outputs.begin()[index];
      if (!output.backward || done & bit(index) || output.follows & ~done) continue;
      autograd::edge_list edges;
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (output.reaches & bit(i)) edges.push_back(autograd::impl::gradient_edge(inputs[i].toTensor()));
      }
      for (size_t i = 0; i < unit.outputs.size(); ++i) {
        if (output.follows & bit(i)) edges.push_back(autograd::impl::gradient_edge(tensor_of(results[i])));
      }
      auto node = versions::make_node<UnitNode>(registered, index, memory, std::move(edges));
      const Tensor& tensor = tensor_of(results[index]);
      autograd::impl::set_gradient_edge(tensor, {node, node->add_input_metadata(tensor)});
      done |= bit(index);
    }
  }
}

// Replaces the inputs on `stack` with the outputs.
void call_unit(Registered& registered, torch::jit::Stack& stack) {
  const Unit& unit = registered.unit;
  auto inputs = torch::jit::last(stack, unit.inputs.size());
  auto is_usual = [&](const IValue& input) {
    return !input.isTensor() || (is_plain_on(input.toTensor(), device_of(unit)) && !autograd::isFwGradDefined(input.toTensor()));
  };
  bool is_quick = can_run_directly(inputs) && std::all_of(inputs.begin(), inputs.end(), is_usual) && !autocast_enabled();
  bool is_recorded = c10::GradMode::is_enabled();
  Buffer results(unit.outputs.size() + unit.residuals);
  if (unit.plain && !(is_quick && (!is_recorded || is_as_derived(unit, inputs)))) {
    Buffer in(inputs.size() + unit.outputs.size() + unit.residuals);
    std::copy_n(as_values(inputs.data()), inputs.size(), in.begin());
    unit.plain(in.data(), results.data());
  } else {
    {
      NoGrad no_grad;
      unit.forward(as_values(inputs.data()), results.data());
    }
    bool has_gradient = false;
    for (size_t i = 0; i < unit.outputs.size(); ++i) {
      // It may be a view of a tensor that nobody else has.
      if (tensor_of(results[i]).is_view()) boxed(results[i]) = tensor_of(results[i]).tensor_data();
      has_gradient |= unit.outputs.begin()[i].backward != nullptr;
    }
    if (is_recorded && has_gradient) attach(registered, inputs, results.data());
  }
  torch::jit::drop(stack, inputs.size());
  for (size_t i = 0; i < unit.outputs.size(); ++i) stack.push_back(std::move(boxed(results[i])));
}

class UnitKernel : public c10::OperatorKernel {
 public:
  explicit UnitKernel(Registered& registered) : registered_(registered) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) { call_unit(registered_, *stack); }

 private:
  Registered& registered_;
};

class ReplaysKernel : public c10::OperatorKernel {
 public:
  explicit ReplaysKernel(const Registered& registered) : registered_(registered) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    stack->emplace_back(registered_.replays.load());
  }

 private:
  const Registered& registered_;
};

}  // namespace

Value call(const Function& function, Values arguments) {
  torch::jit::Stack stack;
  for (const Value& argument : arguments) stack.push_back(boxed(argument));
  call_directly(function, stack);
  return wrap(std::move(stack[0]));
}

Value rejoined(const Value& tensor, const Value& token, bool goes_on) {
  if (goes_on || boxed(token).isNone()) return tensor;
  return wrap(autograd::make_variable(tensor_of(tensor).tensor_data(), autograd::impl::gradient_edge(tensor_of(token))));
}

void restore_(const Value& tensor, const Value& stack, int64_t trip) {
  if (!boxed(stack).isNone()) tensor_of(tensor).variable_data().copy_(tensor_of(stack).variable_data().select(0, trip));
}

bool register_unit(const Unit& unit) {
  static std::mutex mutex;
  std::lock_guard<std::mutex> lock(mutex);
  std::string name = unit.operator_name, inputs, outputs;
  if (c10::Dispatcher::singleton().findSchema({"gradwright::" + name, ""})) return false;
  for (const UnitInput& input : unit.inputs) inputs += c10::str(inputs.empty() ? "" : ", ", type_name(input.kind), " ", input.name);
  for (size_t i = 0; i < unit.outputs.size(); ++i) outputs += i ? ", Tensor" : "Tensor";
  // Never freed: graphs may refer to them until the process ends.
  auto& registered = *new Registered{unit};
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "gradwright", std::nullopt, __FILE__, __LINE__);
  auto define = [&](const std::string& op, const std::string& signature, auto kernel) {
    library.def(torch::schema((op + signature).c_str(), c10::AliasAnalysisKind::CONSERVATIVE));
    auto function = torch::CppFunction::makeFromBoxedFunctor(std::move(kernel));
    library.impl(op.c_str(), torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, std::move(function)));
  };
  define(name, "(" + inputs + ") -> (" + outputs + ")", std::make_unique<UnitKernel>(registered));
  define(name + "_replays", "() -> int", std::make_unique<ReplaysKernel>(registered));
  return true;
}

}  // namespace gw::inline abi3
