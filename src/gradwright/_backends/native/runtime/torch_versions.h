// All that differs between the releases of PyTorch that the runtime is built against.
//
// Each difference is found from the declarations and not from a version number, which a nightly build has too early.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/custom_function.h>

#include <memory>
#include <type_traits>
#include <utility>

namespace gw::versions {

// Autograd's nodes count their own references. In older releases a std::shared_ptr holds them.
constexpr bool kIntrusiveNodes = std::is_base_of_v<c10::intrusive_ptr_target, torch::autograd::Node>;

template <class T = torch::autograd::Node>
using NodePtr = std::conditional_t<kIntrusiveNodes, c10::intrusive_ptr<T>, std::shared_ptr<T>>;

template <class T, class... Args>
NodePtr<T> make_node(Args&&... args) {
  if constexpr (kIntrusiveNodes) {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  } else {
    // A plain `delete` would recurse through the graph, and overflow the stack on a long one.
    return NodePtr<T>(new T(std::forward<Args>(args)...), [](T* node) { deleteNode(node); });
  }
}

// A shared node is destroyed with its last owner, so it has no need to release anything before that.
struct SharedNode : torch::autograd::Node {
  virtual void release_resources() {}
};
using BaseNode = std::conditional_t<kIntrusiveNodes, torch::autograd::Node, SharedNode>;

// From 2.14, `_wrap_outputs` also hands back the node that it has attached.
template <class... Args>
auto wrap_outputs(const Args&... args) {
  NodePtr<> attached;
  if constexpr (requires { torch::autograd::_wrap_outputs(args..., attached); }) {
    return torch::autograd::_wrap_outputs(args..., attached);
  } else {
    return torch::autograd::_wrap_outputs(args...);
  }
}

// The driver's handle of this thread's stream on a GPU. Before 2.11, only AOTInductor's C interface gives it without CUDA's headers.
template <class Stream = c10::Stream>
void* current_stream(c10::Device device) {
  if constexpr (requires(Stream stream) { stream.native_handle(); }) {
    return Stream(c10::impl::VirtualGuardImpl(device.type()).getStream(device)).native_handle();
  } else {
    static void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    static auto* ask = reinterpret_cast<int32_t (*)(int32_t, void**)>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
    void* stream = nullptr;
    TORCH_CHECK(ask && ask(device.index(), &stream) == 0, "gradwright can't find the current CUDA stream");
    return stream;
  }
}

}  // namespace gw::versions
