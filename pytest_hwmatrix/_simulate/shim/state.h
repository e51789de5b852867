// What the shim's parts share with each other and with Python.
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

// Python reads and sets these through ctypes.
struct Usage {
  int64_t capacity, forbidden, bytes, peak, reserved, peak_reserved, total, blocks, touched, refusals;
};
struct State {
  int64_t count, started, bad_fork, host_bytes_left, watches_streams, sync_debug_mode;
  // Set at every use of a device. It may lie in memory that the test's process shares.
  int64_t* is_used;
};
Usage usage[MAX_DEVICES];
int64_t is_used;
State state{.is_used = &is_used};

c10::DeviceType kind;
thread_local DeviceIndex current = 0;
// Like the other globals made with `new`, it is never destroyed, since tensors outlive this library's statics.
auto& lock = *new std::recursive_mutex;

// The file of `_simulate/log.py`. It is empty in a process that belongs to no test.
auto& log_path = *new std::string;

std::string as_json(const std::string& text) {
  std::string quoted = "\"";
  for (unsigned char each : text) {
    if (each < ' ' || each == '"' || each == '\\') {
      char escape[sizeof "\\u0000"];
      std::snprintf(escape, sizeof escape, "\\u%04x", each);
      quoted += escape;
    } else {
      quoted += each;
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

[[noreturn]] void meet_limit(const char* needed) {
  add_to_log("limit", needed);
  C10_THROW_ERROR(NotImplementedError, c10::str("needs ", needed, "; the simulation lacks it"));
}

DeviceIndex checked(DeviceIndex index) {
  TORCH_CHECK(!state.bad_fork, "Cannot re-initialize ", c10::DeviceTypeName(kind),
              " in forked subprocess. To use it with multiprocessing, you must use the 'spawn' start method");
  TORCH_CHECK(index < state.count, c10::DeviceTypeName(kind), " error: invalid device ordinal");
  return index < 0 ? current : index;
}

std::string own_namespace() {
  return "hwmatrix_" + c10::DeviceTypeName(kind, true);
}

// Calls an operator that Python has defined. Never under the lock, for which the holder of the GIL may be waiting.
IValue ask_python(const char* question, torch::jit::Stack arguments = {}) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow((own_namespace() + "::" + question).c_str(), "");
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, arguments);
  return arguments.back();
}

// Where the project's own code is at the moment.
const std::string* users_line() {
  static auto& lines = *new std::set<std::string>;
  std::string line = ask_python("line").toStringRef();
  std::lock_guard held(lock);
  return &*lines.insert(std::move(line)).first;
}

// `code` is a cudaError_t.
[[noreturn]] void throw_cuda_error(int code, const std::string& message) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, "CUDA error: " + message);
}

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
