// Takes the accelerator that torch was built for out of its C++ side, so that every build starts as a CPU build does.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace {
// Rebuilds one of torch's hooks objects in place as ours, since torch keeps the first one that it makes.
template <class Ours, class Theirs>
void replace(const Theirs& hooks) {
  static_assert(sizeof(Ours) == sizeof(Theirs));
  new (const_cast<Theirs*>(&hooks)) Ours;
}

// The real kernels, taken out of the dispatcher until the process exits.
// Only the library that registered a kernel can take it back, so this reaches into the dispatcher. Registering over a
// kernel would not do: the mere presence of one keeps autograd from an operator's composite.
class SetAside {
 public:
  void take_kernels(c10::DispatchKey key) {
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getRegistrationsForDispatchKey(key)) {
      auto& entry = dispatcher.findOp(name)->operatorDef_->op;
      auto registered = entry.kernels_.find(key);
      if (registered == entry.kernels_.end()) {
        continue;
      }
      Kernels compiled = take_compiled(registered->second);
      if (registered->second.empty()) {
        entry.kernels_.erase(registered);
      }
      entry.updateFallback(dispatcher, key);
      taken_.push_back({&entry, key, std::move(compiled)});
    }
  }

  // torch's libraries deregister their kernels at exit, and abort if one is missing.
  ~SetAside() {
    for (auto& [entry, key, kernels] : taken_) {
      if (kernels.empty()) {
        continue;
      }
      Kernels& registered = entry->kernels_[key];
      registered.splice(registered.end(), kernels);
    }
  }

 private:
  using Kernels = std::list<c10::impl::AnnotatedKernel>;
  struct Taken {
    c10::impl::OperatorEntry* entry;
    c10::DispatchKey key;
    Kernels kernels;
  };
  std::list<Taken> taken_;

  // Removes and returns the kernels that are compiled. Those of Python stay, since it may take them back at any time.
  static Kernels take_compiled(Kernels& registered) {
    Kernels compiled;
    for (auto next = registered.begin(); next != registered.end();) {
      auto kernel = next++;
      bool is_python =
          kernel->debug.find(".py:") != std::string::npos || kernel->debug.find("/dev/null") != std::string::npos;
      if (!is_python) {
        compiled.splice(compiled.end(), registered, kernel);
      }
    }
    return compiled;
  }
} set_aside;

// Returns an operator's CPU kernel, unboxed. A view's serves any device, since it only makes a new tensor over the
// same storage.
torch::CppFunction cpu_kernel_of(const c10::OperatorHandle& op) {
  return torch::CppFunction(op.operatorDef_->op.lookup(c10::DispatchKeySet(c10::DispatchKey::CPU)), std::nullopt,
                            nullptr);
}

// DDP's timer, by the host's clock.
struct HostTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    auto from = getTimestamp(start);
    auto to = getTimestamp(end);
    if (!from || !to || *to < *from) {
      return std::nullopt;
    }
    return *to - *from;
  }
};

void remove_real_accelerators(c10::DeviceType simulated) {
  using c10::BackendComponent, c10::DispatchKey;
  for (auto backend :
       {BackendComponent::CUDABit, BackendComponent::HIPBit, BackendComponent::MPSBit, BackendComponent::XPUBit}) {
    for (auto layout : {DispatchKey::Dense, DispatchKey::Sparse, DispatchKey::SparseCsr, DispatchKey::Quantized,
                        DispatchKey::NestedTensor}) {
      set_aside.take_kernels(c10::toRuntimePerBackendFunctionalityKey(layout, backend));
    }
  }
  for (auto type : {c10::kCUDA, c10::kMPS, c10::kXPU}) {
    c10::impl::device_guard_impl_registry[size_t(type)].store(nullptr);
  }
  replace<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
  replace<at::MPSHooksInterface>(at::detail::getMPSHooks());
  replace<at::XPUHooksInterface>(at::detail::getXPUHooks());
  // These two bypass the dispatcher: attention's choice of a kernel, and DDP's timer.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(nullptr);
  at::native::_fused_sdp_choice_stub.set_hip_dispatch_ptr(nullptr);
  auto on_host = [](c10::Device) { return std::unique_ptr<c10d::Timer>(new HostTimer); };
  c10d::TimerRegistry()->Register(simulated, on_host, c10::REGISTRY_PREFERRED);
}
}  // namespace
