// Runs an operator's CPU kernel on aliases of its device tensors. Python decides which operators, and with what rules.
// This path is here because tests use tiny tensors, for which a kernel in Python costs forty times the CPU's.
#include <ATen/OpMathType.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/library.h>

#include "real_build.h"
#include "runtime.h"

struct _object;
_object* THPGenerator_Wrap(const at::Generator&);

namespace {
using at::Tensor, c10::IValue, c10::Storage;
const c10::DispatchKeySet CPU(c10::DispatchKey::CPU);
torch::Library* kernels;

// Sets of dtypes have a bit for each ScalarType, and sets of arguments one for each position.
struct Rules {
  uint64_t is_metadata_only, is_strict, waits, host_arguments, missing_dtypes, widened_dtypes;
};
bool has(uint64_t set, c10::ScalarType dtype) {
  return set >> int(dtype) & 1;
}

void check_dtype(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(kind != c10::kMPS || (dtype != c10::kDouble && dtype != c10::kComplexDouble),
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
                   "Please use float32 instead.");
}

Tensor laid_out_like(const Tensor& tensor, Storage on_host) {
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(on_host), CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  if (tensor.is_conj()) {
    alias._set_conj(true);
  }
  if (tensor.is_neg()) {
    alias._set_neg(true);
  }
  return alias;
}

// One call of an operator: its arguments go down to the host, and its results come up again.
struct Call {
  struct Shared {
    Storage device, host;
    void* data;
  };
  struct Written {
    Tensor device, alias;
  };
  const c10::OperatorHandle& op;
  const Rules& rules;
  DeviceIndex index = -1;
  c10::SmallVector<Shared, 4> storages;
  c10::SmallVector<Written, 2> written;
  std::optional<c10::ScalarType> widened;
  // A CPU tensor among the arguments, where there may be none.
  std::optional<Device> stray;
  bool has_dtype = false;

  [[noreturn]] void refuse_mix(Device other) const {
    C10_THROW_ERROR(Error, c10::str("Expected all tensors to be on the same device, but found at least two devices, ",
                                    Device(kind, std::max<DeviceIndex>(index, 0)), " and ", other, "! (in ",
                                    op.operator_name(), ")"));
  }

  void note(Device device) {
    if (device.type() != kind || (index >= 0 && checked(device.index()) != index)) {
      refuse_mix(device);
    }
    index = checked(device.index());
  }

  // Arguments that share a storage still do, so that the kernel's checks for overlap hold.
  Storage on_host(const Storage& storage) {
    for (auto& each : storages) {
      if (each.device.unsafeGetStorageImpl() == storage.unsafeGetStorageImpl()) {
        return each.host;
      }
    }
    void* data = storage.mutable_data();
    Storage host({}, storage.nbytes(), DataPtr(data, c10::kCPU), c10::GetCPUAllocator(), storage.resizable());
    storages.push_back({storage, host, data});
    return host;
  }

  Tensor alias(const Tensor& tensor) {
    TORCH_CHECK(tensor.storage().nbytes() || !tensor.numel(), c10::DeviceTypeName(kind),
                " error: an illegal memory access was encountered: the tensor's storage has been freed");
    return laid_out_like(tensor, on_host(tensor.storage()));
  }

  Tensor down(const Tensor& tensor, size_t position, bool is_written) {
    if (!tensor.defined()) {
      return tensor;
    }
    if (tensor.is_cpu()) {
      bool is_scalar =
          !tensor.dim() && !is_written && (!rules.is_strict || tensor.unsafeGetTensorImpl()->is_wrapped_number());
      if (!is_scalar && !(rules.host_arguments >> position & 1)) {
        stray = tensor.device();
      }
      return tensor;
    }
    note(tensor.device());
    auto dtype = tensor.scalar_type();
    if (!std::exchange(has_dtype, true)) {
      TORCH_CHECK_NOT_IMPLEMENTED(!has(rules.missing_dtypes, dtype), "\"", op.operator_name().name.substr(6), "_",
                                  c10::DeviceTypeName(kind, true), "\" not implemented for '", dtype, "'");
      if (has(rules.widened_dtypes, dtype) && !op.schema().is_mutable()) {
        widened = dtype;
      }
    }
    Tensor host = alias(tensor);
    if (is_written) {
      written.push_back({tensor, host});
    }
    return widened == dtype ? host.to(at::toOpMathType(dtype)) : host;
  }

  void down(IValue& value, size_t position, bool is_written) {
    if (value.isTensor()) {
      value = down(value.toTensor(), position, is_written);
    } else if (value.isDevice() && value.toDevice().type() == kind) {
      note(value.toDevice());
      value = Device(c10::kCPU);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t at = 0; at < list.size(); at++) {
        if (list.get(at).isTensor()) {
          list.set(at, down(list.get(at).toTensor(), position, is_written));
        }
      }
      value = std::move(list);
    }
  }

  void arguments_down(IValue* values) {
    const auto& arguments = op.schema().arguments();
    for (size_t at = 0; at < arguments.size(); at++) {
      const auto* alias_info = arguments[at].alias_info();
      down(values[at], at, alias_info && alias_info->isWrite());
    }
    if (stray) {
      refuse_mix(*stray);
    }
    if (index < 0) {
      index = checked(-1);
    }
    for (size_t at = 0; at < arguments.size(); at++) {
      adapt(arguments[at].name(), values[at], values[0]);
    }
  }

  // For the device's generator, and for softmax of halves into floats and back, which only CUDA does in one step.
  void adapt(const std::string& name, IValue& value, IValue& input) {
    if (name == "generator") {
      draw_on_host(value);
    } else if (name == "half_to_float" && value.toBool()) {
      input = input.toTensor().to(c10::kFloat);
      value = false;
    } else if (name == "input_dtype" && value.toScalarType() != input.toTensor().scalar_type()) {
      widened = value.toScalarType();
      value = input.toTensor().scalar_type();
    }
  }

  void draw_on_host(IValue& value) {
    at::Generator given = value.isNone() || !value.toGenerator().defined() ? generators[index] : value.toGenerator();
    TORCH_CHECK(given.device().type() == kind, "Expected a '", kind, "' device type for generator but found '",
                given.device().type(), "'");
    value = given.get<Generator>()->on_host();
  }

  void adopt(c10::StorageImpl& host, c10::StorageImpl& device) {
    device.set_data_ptr_noswap(on_device(index, host.nbytes(), [&] { return std::move(host.mutable_data_ptr()); }));
    device.set_nbytes(host.nbytes());
    device.set_allocator(&device_allocator);
  }

  // The device's storage for one that the kernel has used or made.
  Storage up(const Storage& host) {
    for (auto& each : storages) {
      if (each.host.unsafeGetStorageImpl() == host.unsafeGetStorageImpl()) {
        return each.device;
      }
    }
    if (host.device_type() != kind) {
      adopt(*host.unsafeGetStorageImpl(), *host.unsafeGetStorageImpl());
    }
    return host;
  }

  Tensor up(Tensor tensor) {
    for (auto& each : written) {
      if (each.alias.is_same(tensor)) {
        return each.device;
      }
    }
    if (!tensor.defined() || !tensor.is_cpu()) {
      return tensor;
    }
    if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized()) {
      meet_limit("sparse, nested or quantized tensors");
    }
    if (widened && tensor.scalar_type() == at::toOpMathType(*widened)) {
      tensor = tensor.to(*widened);
    }
    check_dtype(tensor.scalar_type());
    if (tensor.use_count() > 1 || tensor.storage().use_count() > 1) {
      tensor = tensor.clone();  // someone else has it
    }
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(up(tensor.storage()));
    impl->_change_backend_component_keys(Device(kind, index));
    return tensor;
  }

  void result_up(IValue& result) {
    if (result.isTensor()) {
      result = up(std::move(result).toTensor());
    } else if (result.isTensorList()) {
      auto list = result.toTensorList();
      for (size_t at = 0; at < list.size(); at++) {
        list.set(at, up(list.extract(at)));
      }
    }
  }

  // Throws another error, where the CPU's kernel has failed for a reason that the device would not have.
  void explain(const std::string& said) const {
    auto says = [&](const char* words) { return said.find(words) != std::string::npos; };
    if (says("FFT doesn't support tensors") || says("not implemented for 'ComplexHalf'")) {
      meet_limit("a half-precision kernel that the CPU lacks");
    }
    const std::string before_size = "you tried to allocate ";
    if (says("DefaultCPUAllocator") && says(before_size.c_str())) {
      size_t size = std::stoull(said.substr(said.find(before_size) + before_size.size()));
      on_device(index, size, []() -> DataPtr { meet_limit("more memory than the host has"); });
    }
  }

  void write_back() {
    for (auto& each : storages) {
      if (each.host.data() != each.data) {
        adopt(*each.host.unsafeGetStorageImpl(), *each.device.unsafeGetStorageImpl());
      }
    }
    for (auto& [device, host] : written) {
      auto* impl = device.unsafeGetTensorImpl();
      if (Storage now = up(host.storage()); now.unsafeGetStorageImpl() != device.storage().unsafeGetStorageImpl()) {
        impl->set_storage_keep_dtype(now);
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }
};

struct OnHost final : c10::OperatorKernel {
  Rules rules;
  explicit OnHost(Rules rules) : rules(rules) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    IValue* values = &*(stack->end() - op.schema().arguments().size());
    if (rules.is_metadata_only) {
      c10::OptionalDeviceGuard guard(values[0].isTensor() ? std::optional(values[0].toTensor().device())
                                                          : std::nullopt);
      return op.redispatchBoxed(CPU, stack);
    }
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Call call{op, rules};
    call.arguments_down(values);
    try {
      op.redispatchBoxed(CPU, stack);
    } catch (const c10::Error& error) {
      call.explain(error.msg());
      throw;
    }
    call.write_back();
    for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result) {
      call.result_up(*result);
    }
    if (rules.waits) {
      synchronize();
    }
  }
};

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

void* address_of(const Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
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

void refuse_reads_until_synchronized(const Storage& storage) {
  std::lock_guard held(lock);
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "This tensor is read before its non_blocking copy from the device is known to have finished, so on real "
      "hardware it may hold anything. Synchronize the device, its stream or an event first, or drop "
      "non_blocking=True.");
  unsynchronised.push_back(storage.getWeakStorageImpl());
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  for_copy(target).copy_(source._is_zerotensor() ? for_copy(source.new_zeros(source.sizes())) : for_copy(source));
  if (!target.is_cpu() && !source.is_cpu()) {
    return target;
  }
  // Only a copy to pinned memory returns early. A part of a larger buffer is not watched.
  if (!non_blocking || (target.is_cpu() && !is_pinned(address_of(target)))) {
    synchronize();
  } else if (target.is_cpu() && target.nbytes() == target.storage().nbytes()) {
    refuse_reads_until_synchronized(target.storage());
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

void register_kernels() {
  auto key = c10::computeDispatchKey(c10::kFloat, c10::kStrided, Device(kind));
  kernels = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  kernels->impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("copy_", copy);
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard about_overriding(&silence);
  auto* on_cpu = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  on_cpu->impl("is_pinned", tensor_is_pinned);
}
}  // namespace

extern "C" {
void install(const char* device_type, int count) {
  kind = Device(device_type).type();
  state.count = count;
  remove_real_accelerators(kind);
  register_runtime();
  register_kernels();
}

void run_on_host(const char* name, const Rules* rules) {
  kernels->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(*rules)));
}

State* get_state() {
  return &state;
}
Usage* get_usage() {
  return usage;
}
const char* take_limit() {
  return std::exchange(last_limit, nullptr);
}
_object* default_generator(int index) {
  return THPGenerator_Wrap(generators[index]);
}
}
