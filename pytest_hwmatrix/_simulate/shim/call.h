// Runs an operator's CPU kernel on aliases of its device tensors, under the rules that Python has given for it.
#pragma once
#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>

#include "runtime.h"

namespace {
// Sets of dtypes have a bit for each ScalarType, and sets of arguments one for each position.
struct Rules {
  enum Occasion { NEVER, IN_DETERMINISTIC_MODE, ALWAYS };
  uint64_t is_view, is_metadata_only, is_strict, host_arguments, missing_dtypes, widened_dtypes;
  // It may make the host wait. Where that matters, Python is asked whether this call does.
  uint64_t waits;
  // The occasion on which Python is asked whether the device objects to a call.
  uint64_t is_inspected;
  // An index decides which parts of its first argument it uses.
  uint64_t is_indexed;
  // A card checks their values only inside the kernel. With `harmless_value` everywhere, they would pass.
  uint64_t asserted_arguments, harmless_value;
  // Those that `adapt` has to see, and those that are written. Worked out from the schema.
  uint64_t adapted_arguments, written_arguments;
};

bool has(uint64_t set, size_t position) {
  return position < 64 && set >> position & 1;
}
bool has(uint64_t set, c10::ScalarType dtype) {
  return has(set, size_t(dtype));
}

void check_dtype(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(kind != c10::kMPS || (dtype != c10::kDouble && dtype != c10::kComplexDouble),
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
                   "Please use float32 instead.");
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
  Launch launch;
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
      if (!is_scalar && !has(rules.host_arguments, position)) {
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
    launch.uses(tensor, is_written, rules.is_indexed && !position);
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
      down(values[at], at, has(rules.written_arguments, at));
    }
    if (stray) {
      refuse_mix(*stray);
    }
    if (index < 0) {
      index = checked(-1);
    }
    for (size_t at = 0; at < arguments.size(); at++) {
      if (has(rules.adapted_arguments, at)) {
        adapt(arguments[at].name(), values[at], values[0]);
      }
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
    launch.uses(tensor, /*writes=*/true);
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

// Puts `value` into the numbers of these arguments, but for masks.
void make_harmless(IValue& argument, double value) {
  if (argument.isTensor() && argument.toTensor().defined()) {
    const Tensor& tensor = argument.toTensor();
    if (value || (tensor.scalar_type() != c10::kBool && tensor.scalar_type() != c10::kByte)) {
      argument = tensor.new_full(tensor.sizes(), value);
    }
  } else if (argument.isOptionalTensorList()) {
    auto list = argument.toList().copy();
    for (size_t at = 0; at < list.size(); at++) {
      IValue each = list.get(at);
      make_harmless(each, value);
      list.set(at, each);
    }
    argument = list;
  }
}

// The CPU has refused. If that was only for the values of indices or labels, a card goes on and loses its context.
bool asserts_on_device(const Call& call, const c10::Error& error, torch::jit::Stack& arguments) {
  for (size_t at = 0; at < arguments.size(); at++) {
    if (has(call.rules.asserted_arguments, at)) {
      make_harmless(arguments[at], call.rules.harmless_value);
    }
  }
  try {
    call.op.redispatchBoxed(CPU, &arguments);
  } catch (const c10::Error&) {
    return false;
  }
  if (is_capturing(current_lane(call.index))) {
    return true;  // a card would not have looked at the values yet
  }
  std::string cause = c10::str(call.op.operator_name().name, " at ", *users_line(), " was at fault: ", error.msg());
  std::lock_guard held(lock);
  lost_context.lose(call.index, std::move(cause));
  return true;
}

void run_cpu_kernel(const Call& call, torch::jit::Stack& stack) {
  size_t start = stack.size() - call.op.schema().arguments().size();
  torch::jit::Stack spare;
  if (call.rules.asserted_arguments) {
    spare.assign(stack.begin() + start, stack.end());
  }
  try {
    call.op.redispatchBoxed(CPU, &stack);
  } catch (const c10::Error& error) {
    call.explain(error.msg());
    if (spare.empty() || !asserts_on_device(call, error, spare)) {
      lost_context.report(call.index);  // what follows a bad index may well be refused too
      throw;
    }
    stack.resize(start);
    std::move(spare.begin(), spare.end(), std::back_inserter(stack));
  }
}

IValue ask_about(const char* question, const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const IValue& each : arguments) {
    list.push_back(each);
  }
  return ask_python(question, {c10::toString(op.operator_name()).substr(sizeof "aten:"), list});
}

void inspect(const c10::OperatorHandle& op, const Rules& rules, c10::ArrayRef<IValue> arguments) {
  if (rules.is_inspected == Rules::ALWAYS || (rules.is_inspected && at::globalContext().deterministicAlgorithms())) {
    if (IValue kernel = ask_about("objection", op, arguments); !kernel.isNone()) {
      at::globalContext().alertNotDeterministic(kernel.toStringRef());
    }
  }
}

bool makes_host_wait(const c10::OperatorHandle& op, const Rules& rules, c10::ArrayRef<IValue> arguments) {
  bool matters = state.sync_debug_mode || state.watches_streams;
  return rules.waits && (!matters || ask_about("waits", op, arguments).toBool());
}

// Returns the stream on which it ran.
Lane run_operator(const c10::OperatorHandle& op, const Rules& rules, torch::jit::Stack& stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  inspect(op, rules, arguments);
  bool waits = makes_host_wait(op, rules, arguments);
  Call call{op, rules, Launch(op.operator_name().name.c_str())};
  call.arguments_down(const_cast<IValue*>(arguments.data()));
  Lane lane = current_lane(call.index);
  lost_context.repeat(call.index);
  if (waits) {
    allow_wait_for(lane);
  }
  auto put_back = c10::make_scope_exit([earlier = std::exchange(current, call.index)] { current = earlier; });
  run_cpu_kernel(call, stack);
  call.write_back();
  for (auto result = stack.end() - op.schema().returns().size(); result != stack.end(); ++result) {
    call.result_up(*result);
  }
  if (waits) {
    wait_for(lane);
  }
  return lane;
}
}  // namespace
