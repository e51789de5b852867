// What the shim's parts share, and their ways of reaching Python and the log.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fcntl.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

namespace {
using at::Tensor, c10::DataPtr, c10::Device, c10::DeviceIndex, c10::IValue, c10::Storage, c10::Stream;
constexpr int MAX_DEVICES = 64;
const c10::DispatchKeySet CPU(c10::DispatchKey::CPU);

// Whether the runtime has started in this process, and whether it had in the process from which this one was forked.
bool has_started = false;
bool is_bad_fork = false;
// As `torch.cuda.set_sync_debug_mode` numbers them.
enum SyncDebugMode { ALLOW_SYNCS, WARN_OF_SYNCS, REJECT_SYNCS };
int sync_debug_mode = ALLOW_SYNCS;
// A flag that is set at every use of a device. In a test's child it lies in memory that the test's process shares.
int64_t* is_used = new int64_t(0);

int device_count = 0;
c10::DeviceType simulated_type;
thread_local DeviceIndex current_device = 0;
// Like the other globals made with `new`, it is never destroyed, since tensors outlive this library's statics.
auto& lock = *new std::recursive_mutex;

// The file of `_simulate/log.py`. It is empty in a process that belongs to no test.
auto& log_path = *new std::string;

std::string as_json(const std::string& text) {
  std::string quoted = "\"";
  for (unsigned char byte : text) {
    if (byte < ' ' || byte == '"' || byte == '\\') {
      char escape[sizeof "\\u0000"];
      std::snprintf(escape, sizeof escape, "\\u%04x", byte);
      quoted += escape;
    } else {
      quoted += byte;
    }
  }
  return quoted + '"';
}

// Appends an entry at once, since the exception that follows may be caught, and the process may be killed. Python
// can't be asked to do it, because the caller may hold the lock.
void add_to_log(const char* entry_kind, const std::string& text) {
  std::string line = c10::str("[", as_json(entry_kind), ", ", std::to_string(getpid()), ", ", as_json(text), "]\n");
  std::lock_guard held(lock);
  int file = open(log_path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file >= 0) {  // a child may outlive the run
    write(file, line.data(), line.size());
    close(file);
  }
}

// Logs a limit of the simulation, and throws the error that skips the test.
[[noreturn]] void throw_limit(const char* needed) {
  add_to_log("limit", needed);
  C10_THROW_ERROR(NotImplementedError, c10::str("needs ", needed, "; the simulation lacks it"));
}

// Returns the index, or the current device's for -1. Throws if this process can't use that device.
DeviceIndex checked(DeviceIndex index) {
  TORCH_CHECK(!is_bad_fork, "Cannot re-initialize ", c10::DeviceTypeName(simulated_type),
              " in forked subprocess. To use it with multiprocessing, you must use the 'spawn' start method");
  TORCH_CHECK(index < device_count, c10::DeviceTypeName(simulated_type), " error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

// The namespace of the operators through which the shim and Python call each other.
std::string own_namespace() {
  return "hwmatrix_" + c10::DeviceTypeName(simulated_type, true);
}

// Calls an operator that Python has defined. Never under the lock, for which the holder of the GIL may be waiting.
IValue ask_python(const char* question, torch::jit::Stack arguments = {}) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow((own_namespace() + "::" + question).c_str(), "");
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, arguments);
  return arguments.back();
}

// Returns the line of the project's own code that is running. Each is stored once, and stays valid.
const std::string* users_line() {
  static auto& lines = *new std::set<std::string>;
  std::string line = ask_python("line").toStringRef();
  std::lock_guard held(lock);
  return &*lines.insert(std::move(line)).first;
}

// Throws as a failed call of the CUDA runtime does. `code` is a cudaError_t.
[[noreturn]] void throw_cuda_error(int code, const std::string& message) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, "CUDA error: " + message);
}

// Returns a tensor over `storage` that has the dtype, shape and strides of `tensor`.
Tensor laid_out_like(const Tensor& tensor, Storage storage) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(c10::kFloat, c10::kStrided, storage.device()));
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  if (tensor.is_conj()) {
    alias._set_conj(true);
  }
  if (tensor.is_neg()) {
    alias._set_neg(true);
  }
  return alias;
}

}  // namespace
