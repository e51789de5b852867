// What Python can't give torch: a device guard, allocators, generators and the accelerator hooks.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <map>
#include <mutex>
#include <random>

namespace {
using c10::DataPtr, c10::Device, c10::DeviceIndex, c10::Stream;
constexpr int MAX_DEVICES = 64;

// Python reads and resets these through ctypes.
struct Usage {
  int64_t capacity, bytes, peak, reserved, peak_reserved, total, blocks, touched, refusals;
};
struct State {
  int64_t count, started, bad_fork, host_bytes_left;
};
Usage usage[MAX_DEVICES];
State state;
const char* last_limit = nullptr;

c10::DeviceType kind;
thread_local DeviceIndex current = 0;
thread_local c10::StreamId streams[MAX_DEVICES];
// Never destroyed, since tensors outlive this library's statics.
auto& lock = *new std::recursive_mutex;
auto& pinned = *new std::map<const char*, size_t, std::greater<>>;
auto& unsynchronised = *new std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>;
auto& generators = *new std::vector<at::Generator>;

[[noreturn]] void meet_limit(const char* needed) {
  last_limit = needed;
  C10_THROW_ERROR(NotImplementedError, c10::str("needs ", needed, "; the simulation lacks it"));
}

DeviceIndex checked(DeviceIndex index) {
  TORCH_CHECK(!state.bad_fork, "Cannot re-initialize ", c10::DeviceTypeName(kind),
              " in forked subprocess. To use it with multiprocessing, you must use the 'spawn' start method");
  TORCH_CHECK(index < state.count, c10::DeviceTypeName(kind), " error: invalid device ordinal");
  return index < 0 ? current : index;
}

// All work is done when its call returns. Waiting only makes the copies to the host readable.
void synchronize() {
  std::lock_guard held(lock);
  for (auto& weak : unsynchronised) {
    if (auto storage = weak.lock()) {
      storage->clear_data_ptr_access_error_msg_();
    }
  }
  unsynchronised.clear();
}

// Counts as a device's memory for as long as it lives. Make it under the lock.
struct Block {
  DataPtr host;
  Usage& of;
  int64_t bytes;

  Block(DataPtr memory, Usage& device, int64_t size) : host(std::move(memory)), of(device), bytes(size) {
    state.host_bytes_left -= bytes;
    of.bytes += bytes;
    of.total += bytes;
    of.blocks++;
    of.peak = std::max(of.peak, of.bytes);
    of.reserved = std::max(of.reserved, of.bytes);
    of.peak_reserved = std::max(of.peak_reserved, of.reserved);
  }

  ~Block() {
    std::lock_guard held(lock);
    state.host_bytes_left += bytes;
    of.bytes -= bytes;
    of.blocks--;
  }
};

void check_room(DeviceIndex index, int64_t bytes) {
  Usage& of = usage[index];
  bool fits = bytes <= of.capacity - of.bytes;
  of.refusals += !fits;
  TORCH_CHECK_WITH(OutOfMemoryError, fits, c10::DeviceTypeName(kind), " out of memory. Tried to allocate ", bytes >> 20,
                   " MiB. GPU ", int(index), " has a total capacity of ", of.capacity >> 20, " MiB, of which ",
                   of.bytes >> 20, " MiB is allocated by PyTorch.");
  // A test that fills its card would otherwise have the kernel kill pytest.
  if (bytes > state.host_bytes_left) {
    meet_limit("more than half of the host's memory");
  }
}

// Turns what `allocate` returns into memory of that device, in the caching allocator's steps of 512 bytes.
template <class Allocate>
DataPtr on_device(DeviceIndex index, size_t size, Allocate allocate) {
  std::lock_guard held(lock);
  state.started = true;
  usage[index].touched = true;
  if (!size) {
    return {nullptr, Device(kind, index)};
  }
  int64_t bytes = (size + 511) / 512 * 512;
  check_room(index, bytes);
  auto* block = new Block(allocate(), usage[index], bytes);
  return {block->host.get(), block, [](void* each) { delete static_cast<Block*>(each); }, Device(kind, index)};
}

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct DeviceAllocator final : HostBacked {
  DataPtr allocate(size_t size) override {
    return on_device(checked(current), size, [=] { return c10::GetCPUAllocator()->allocate(size); });
  }
} device_allocator;

struct PinnedAllocator final : HostBacked {
  DataPtr allocate(size_t size) override {
    std::lock_guard held(lock);
    auto* start = static_cast<char*>(::operator new(size + 1, std::align_val_t(64)));
    pinned[start] = size + 1;
    auto release = [](void* each) {
      std::lock_guard held(lock);
      pinned.erase(static_cast<char*>(each));
      ::operator delete(each, std::align_val_t(64));
    };
    return {start, start, release, c10::kCPU};
  }
} pinned_allocator;

bool is_pinned(const void* address) {
  std::lock_guard held(lock);
  auto found = pinned.lower_bound(static_cast<const char*>(address));
  return found != pinned.end() && address < found->first + found->second;
}

// A seed and an offset, as CUDA's Philox has: torch.distributed reads and writes those 16 bytes itself.
struct Generator final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};
  explicit Generator(DeviceIndex index)
      : GeneratorImpl(Device(kind, index), c10::DispatchKeySet(c10::DispatchKey::CPU)) {}
  void set_current_seed(uint64_t seed) override {
    words[0] = seed;
    words[1] = 0;
  }
  uint64_t current_seed() const override { return words[0]; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t seed() override {
    set_current_seed(std::random_device()());
    return words[0];
  }
  void set_state(const c10::TensorImpl& given) override {
    TORCH_CHECK_TYPE(given.is_cpu() && given.dtype() == c10::kByte, "RNG state must be a torch.ByteTensor");
    TORCH_CHECK(given.numel() == sizeof words, "RNG state is wrong size");
    std::memcpy(words, given.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof words}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), words, sizeof words);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->words, words, sizeof words);
    return copy;
  }
  // For one operator's draws.
  at::Generator on_host() {
    std::lock_guard held(mutex_);
    uint64_t draw = words[1] / 4;
    words[1] += 4;
    return at::detail::createCPUGenerator(words[0] + draw * 0x9E3779B1);
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  c10::DeviceType type() const override { return kind; }
  DeviceIndex deviceCount() const noexcept override { return state.count; }
  Device getDevice() const override { return {kind, current}; }
  void setDevice(Device device) const override { current = checked(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current = device.index();
    }
  }
  Device exchangeDevice(Device device) const override {
    return {kind, std::exchange(current, checked(device.index()))};
  }
  Stream stream(Device device, c10::StreamId id) const {
    return Stream(Stream::UNSAFE, {kind, checked(device.index())}, id);
  }
  Stream getStream(Device device) const override { return stream(device, streams[checked(device.index())]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> made;
    return stream(device, ++made);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(streams[checked(next.device_index())], next.id()));
  }
  // An event is the moment of its recording.
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(std::chrono::nanoseconds(Clock::now().time_since_epoch()).count());
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return (intptr_t(end) - intptr_t(start)) / 1e6;
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override {
    synchronize();
    return true;
  }
  bool queryStream(const Stream&) const override {
    synchronize();
    return true;
  }
  void synchronizeEvent(void*) const override { synchronize(); }
  void synchronizeStream(const Stream&) const override { synchronize(); }
  void synchronizeDevice(DeviceIndex index) const override {
    checked(index);
    synchronize();
  }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return state.count; }
  bool hasPrimaryContext(DeviceIndex index) const override { return usage[index].touched; }
  DeviceIndex deviceCount() const override { return state.count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void setCurrentDevice(DeviceIndex index) const override { current = checked(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return std::exchange(current, checked(index)); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchangeDevice(index); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return generators[checked(index)]; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
};
struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return state.count; }
  std::string showConfig() const override { return "  - simulated CUDA\n"; }
};
struct MpsHooks final : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  c10::Allocator* getMPSDeviceAllocator() const override { return &device_allocator; }
};
}  // namespace
