// What Python can't give torch: generators, a device guard and the accelerator hooks.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <random>

#include "work.h"

namespace {
auto& generators = *new std::vector<at::Generator>;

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
  struct Event {
    DeviceIndex device;
    Clock clock;
    std::chrono::steady_clock::time_point recorded_at;
  };
  // As in c10/cuda/CUDAStream.cpp, where the streams of a pool are handed out in turn.
  static constexpr int POOL_SIZE = 32;

  static Lane lane_of(const Stream& stream) { return {checked(stream.device_index()), stream.id()}; }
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
  Stream getStream(Device device) const override { return stream(device, current_streams[checked(device.index())]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<unsigned> made;
    if (kind == c10::kMPS) {
      return getDefaultStream(device);  // it has no other
    }
    state.watches_streams = true;
    return stream(device, 1 + made++ % POOL_SIZE);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    Lane lane = lane_of(next);
    if (lane.stream) {
      std::lock_guard held(lock);
      state.watches_streams = true;
      timeline.add_lane(lane);
    }
    return stream(next.device(), std::exchange(current_streams[lane.device], lane.stream));
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    std::lock_guard held(lock);
    Lane lane = lane_of(stream);
    delete static_cast<Event*>(*event);
    *event = new Event{lane.device, timeline.end_of(lane), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto between = static_cast<Event*>(end)->recorded_at - static_cast<Event*>(start)->recorded_at;
    return std::chrono::duration<double, std::milli>(between).count();
  }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard held(lock);
    if (event) {
      timeline.wait_on(lane_of(stream), static_cast<Event*>(event)->clock);
    }
  }
  // Whoever is told that work has finished may count on it.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    wait_for(lane_of(stream));
    return true;
  }
  void synchronizeEvent(void* event) const override {
    std::lock_guard held(lock);
    if (auto* recorded = static_cast<Event*>(event)) {
      timeline.wait_on_host(recorded->clock);
      lost_context.report(recorded->device);
    }
  }
  void synchronizeStream(const Stream& stream) const override {
    allow_wait_for(lane_of(stream));
    wait_for(lane_of(stream));
  }
  void synchronizeDevice(DeviceIndex index) const override { wait_for_device(checked(index)); }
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
