// The kernels of a simulated device, and the functions through which Python installs and steers it.
// They are in C++ because tests use tiny tensors, for which a kernel in Python costs forty times the CPU's.
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/library.h>

#include "attention.h"
#include "call.h"
#include "real_build.h"

struct _object;
_object* THPGenerator_Wrap(const at::Generator&);

namespace {
torch::Library* kernels;

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking);

void copy_result(const IValue& target, const IValue& source) {
  if (target.isTensorList()) {
    for (size_t at = 0; at < target.toListRef().size(); at++) {
      copy_result(target.toListRef()[at], source.toListRef()[at]);
    }
  } else if (target.isTensor() && target.toTensor().defined() && !target.toTensor().is_alias_of(source.toTensor())) {
    Tensor tensor = target.toTensor();
    copy(tensor, source.toTensor(), false);
  }
}

torch::jit::Stack all_frozen(c10::ArrayRef<IValue> values) {
  torch::jit::Stack result;
  std::transform(values.begin(), values.end(), std::back_inserter(result), frozen);
  return result;
}

void add_to_capture(Lane lane, std::function<void()> step) {
  std::lock_guard held(lock);
  if (is_capturing(lane)) {
    capture->steps.push_back(std::move(step));
  }
}

struct OnHost final : c10::OperatorKernel {
  Rules rules;
  explicit OnHost(Rules rules) : rules(rules) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (rules.is_metadata_only) {
      c10::OptionalDeviceGuard guard(arguments[0].isTensor() ? std::optional(arguments[0].toTensor().device())
                                                             : std::nullopt);
      op.redispatchBoxed(CPU, stack);
    } else if (capture) {
      run_and_capture(op, arguments.vec(), *stack);
    } else {
      run_operator(op, rules, *stack);
    }
  }

  void run_and_capture(const c10::OperatorHandle& op, const torch::jit::Stack& given, torch::jit::Stack& stack) {
    Lane lane = run_operator(op, rules, stack);
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto results = all_frozen(torch::jit::last(stack, op.schema().returns().size()));
    add_to_capture(lane, [op, rules = rules, arguments = all_frozen(given), results] {
      torch::jit::Stack again = arguments;
      run_operator(op, rules, again);
      for (size_t at = 0; at < results.size(); at++) {
        copy_result(results[at], again[at]);
      }
    });
  }
};

Rules with_schema(Rules rules, const c10::FunctionSchema& schema) {
  uint64_t bit = 1;
  for (const auto& argument : schema.arguments()) {
    const auto& name = argument.name();
    if (name == "generator" || name == "half_to_float" || name == "input_dtype") {
      rules.adapted_arguments |= bit;
    }
    if (argument.alias_info() && argument.alias_info()->isWrite()) {
      rules.written_arguments |= bit;
    }
    bit <<= 1;
  }
  return rules;
}

template <class Make>
Tensor allocated(std::optional<c10::ScalarType> dtype, std::optional<Device> device, std::optional<bool> pin,
                 Make make) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  check_dtype(c10::dtype_or_default(dtype));
  c10::DeviceGuard guard(Device(kind, checked(device ? device->index() : -1)));
  return make(c10::DispatchKeySet(c10::computeDispatchKey(dtype, c10::kStrided, Device(kind))),
              c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool> pin, std::optional<c10::MemoryFormat> format) {
  return allocated(dtype, device, pin, [&](auto keys, auto type) {
    return at::detail::empty_generic(size, &device_allocator, keys, type, format);
  });
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  return allocated(dtype, device, pin, [&](auto keys, auto type) {
    return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, type);
  });
}

// A host tensor that a copy is still writing may be copied on by the device, whose work is in order.
Tensor for_copy(const Tensor& tensor) {
  if (tensor.is_meta() || !tensor.numel()) {
    return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  }
  TORCH_CHECK(address_of(tensor), c10::DeviceTypeName(kind),
              " error: invalid argument: the tensor's storage has been freed");
  if (!tensor.is_cpu()) {
    checked(tensor.get_device());
  }
  Storage host({}, tensor.storage().nbytes(), DataPtr(address_of(tensor), c10::kCPU), nullptr, false);
  return laid_out_like(tensor, std::move(host));
}

// aten/src/ATen/native/cuda/Copy.cu: it runs on the source's stream, between two waits of each stream for the other.
void order_across_devices(Lane one, Lane other) {
  std::lock_guard held(lock);
  Clock both = timeline.end_of(one);
  both.merge(timeline.end_of(other));
  timeline.wait_on(one, both);
  timeline.wait_on(other, both);
}

void note_copy(const Tensor& target, const Tensor& source, Lane lane) {
  Launch launch("aten::copy_");
  bool crosses = !source.is_cpu() && !target.is_cpu() && source.device() != target.device();
  if (crosses) {
    order_across_devices(lane, current_lane(target.get_device()));
  }
  if (!source.is_cpu()) {
    launch.uses(source, /*writes=*/false);
  }
  if (!target.is_cpu()) {
    launch.uses(target, /*writes=*/true);
  }
  if (crosses) {
    order_across_devices(lane, current_lane(target.get_device()));
  }
}

// On CUDA, only a copy to pinned memory returns early. A Mac's always does
// (aten/src/ATen/native/mps/operations/Copy.mm).
void finish_download(const Tensor& target, Lane lane) {
  if (kind == c10::kCUDA && !is_pinned(address_of(target))) {
    wait_for(lane);
  } else if (target.nbytes() == target.storage().nbytes()) {  // a part of a larger buffer is not watched
    std::lock_guard held(lock);
    timeline.refuse_reads_until_waited_for(target.storage(), lane);
  }
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (source._is_zerotensor()) {
    return target.zero_();
  }
  Tensor to = for_copy(target), from = for_copy(source);
  if (!target.numel() || target.is_meta()) {
    to.copy_(from);  // which checks the shapes
    return target;
  }
  Lane lane = current_lane((source.is_cpu() ? target : source).get_device());
  bool waits = !non_blocking && (target.is_cpu() || source.is_cpu());
  lost_context.repeat(lane.device);
  if (waits) {
    allow_wait_for(lane);
  }
  note_copy(target, source, lane);
  to.copy_(from);
  if (is_capturing(lane)) {
    add_to_capture(lane, [to = laid_out_like(target, target.storage()),
                          from = laid_out_like(source, source.storage())]() mutable { copy(to, from, true); });
  } else if (waits) {
    wait_for(lane);
  } else if (target.is_cpu()) {
    finish_download(target, lane);
  }
  return target;
}

bool tensor_is_pinned(const Tensor& tensor, std::optional<Device>) {
  return is_pinned(address_of(tensor));
}

void register_runtime() {
  for (int index = 0; index < state.count; index++) {
    generators.push_back(at::make_generator<Generator>(index));
  }
  c10::impl::registerDeviceGuard(kind, new Guard);
  c10::SetAllocator(kind, &device_allocator, 1);
  if (kind == c10::kCUDA) {
    replace<CudaHooks>(at::detail::getCUDAHooks());
  } else {
    replace<MpsHooks>(at::detail::getMPSHooks());
  }
  auto in_child = [] {
    new (&lock) std::recursive_mutex;
    state.bad_fork = state.started;
  };
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, in_child);
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// For work that Python does on the current stream.
void note_use(const Tensor& tensor, bool writes, std::string op) {
  static auto& names = *new std::set<std::string>;
  std::unique_lock held(lock);
  const char* name = names.insert(std::move(op)).first->c_str();
  held.unlock();
  Launch(name).uses(tensor, writes);
}

// The event that a `c10d::Work` leaves in a profile.
void show_in_profile(std::string title, at::TensorList inputs) {
  at::RecordFunction event(at::RecordScope::USER_SCOPE);
  if (event.isActive()) {
    std::vector<IValue> values(inputs.begin(), inputs.end());
    event._setAsync();
    event.before(title.c_str(), c10::ArrayRef<const IValue>(values.data(), values.size()));
  }
}

// As operators, since they take tensors or throw.
void register_own_operators() {
  auto* own = new torch::Library(torch::Library::FRAGMENT, own_namespace(), std::nullopt, __FILE__, __LINE__);
  own->def("note_use", note_use)
      .def("show_in_profile", show_in_profile)
      .def("begin_capture", begin_capture)
      .def("end_capture", end_capture)
      .def("replay", replay);
}

void register_kernels() {
  auto key = c10::computeDispatchKey(c10::kFloat, c10::kStrided, Device(kind));
  kernels = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  kernels->impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("copy_", copy);
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard about_overriding(&silence);
  auto* on_cpu = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  on_cpu->impl("is_pinned", tensor_is_pinned);
  if (kind == c10::kCUDA) {
    on_cpu->impl("_scaled_dot_product_efficient_attention", efficient_attention);
  }
}
}  // namespace

extern "C" {
void install(const char* device_type, int count) {
  kind = Device(device_type).type();
  state.count = count;
  remove_real_accelerators(kind);
  register_runtime();
  register_kernels();
  register_own_operators();
  if (kind == c10::kCUDA) {
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  }
}

void run_on_host(const char* name, const Rules* rules) {
  auto op = c10::Dispatcher::singleton().findOp(torch::jit::parseName(std::string("aten::") + name));
  if (rules->is_view) {
    kernels->impl(name, cpu_kernel_of(*op));
    return;
  }
  auto kernel = std::make_unique<OnHost>(with_schema(*rules, op->schema()));
  kernels->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

// Whatever is queued has finished, with no error. Why the context was lost, if it was.
const char* settle() {
  static std::string cause;
  std::lock_guard held(lock);
  for (int device = 0; device < state.count; device++) {
    timeline.wait_for_device(device);
  }
  delete std::exchange(capture, nullptr);
  cause = lost_context.recover();
  return cause.c_str();
}

// cudaFree may wait for the whole device.
void note_free(int device) {
  std::lock_guard held(lock);
  timeline.wait_for_device(device);
}

bool is_current_stream_capturing() {
  return is_capturing(current_lane(current));
}
void forget_graph(int64_t graph) {
  graphs.erase(graph);
}

State* get_state() {
  return &state;
}
Usage* get_usage() {
  return usage;
}
void log_to(const char* path) {
  std::lock_guard held(lock);
  log_path = path;
}
_object* default_generator(int index) {
  return THPGenerator_Wrap(generators[index]);
}
}
