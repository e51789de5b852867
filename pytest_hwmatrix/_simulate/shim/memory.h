// A device's memory and pinned memory, both of which are the host's.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include "streams.h"

namespace {
auto& pinned = *new std::map<const char*, size_t, std::greater<>>;
// From this size on, memory costs the host nothing until it is written.
constexpr size_t LAZY_SIZE = 64 << 20;

// A test that fills its card would otherwise have the kernel kill pytest.
void charge_host(int64_t bytes) {
  if (bytes > state.host_bytes_left) {
    meet_limit("more than half of the host's memory");
  }
  state.host_bytes_left -= bytes;
}

// Counts as a device's memory for as long as it lives. Use it under the lock.
struct Block {
  DataPtr host;
  Usage& of;
  int64_t bytes, made_at = timeline.tick();
  // The part that the host has had to supply.
  int64_t written_from = 0, written_to = 0;
  Accesses accesses;

  Block(DataPtr memory, Usage& device, int64_t size, bool is_lazy) : host(std::move(memory)), of(device), bytes(size) {
    if (!is_lazy) {
      note_write(0, bytes);
    }
    of.bytes += bytes;
    of.total += bytes;
    of.blocks++;
    of.peak = std::max(of.peak, of.bytes);
    of.reserved = std::max(of.reserved, of.bytes);
    of.peak_reserved = std::max(of.peak_reserved, of.reserved);
  }

  ~Block() {
    std::lock_guard held(lock);
    state.host_bytes_left += written_to - written_from;
    of.bytes -= bytes;
    of.blocks--;
  }

  void note_write(int64_t begin, int64_t end) {
    if (written_to) {
      begin = std::min(begin, written_from);
      end = std::max(end, written_to);
    }
    charge_host((end - begin) - (written_to - written_from));
    written_from = begin;
    written_to = end;
  }

  static void release(void* block) { delete static_cast<Block*>(block); }

  // Null for memory that came through DLPack.
  static Block* behind(const Storage& storage) {
    return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Block>(release);
  }
};

void check_room(DeviceIndex index, int64_t bytes) {
  Usage& of = usage[index];
  bool fits = bytes <= of.capacity - of.forbidden - of.bytes;
  of.refusals += !fits;
  TORCH_CHECK_WITH(OutOfMemoryError, fits, c10::DeviceTypeName(kind), " out of memory. Tried to allocate ", bytes >> 20,
                   " MiB. GPU ", int(index), " has a total capacity of ", of.capacity >> 20, " MiB, of which ",
                   of.bytes >> 20, " MiB is allocated by PyTorch",
                   of.forbidden ? c10::str("; ", (of.capacity - of.forbidden) >> 20, " MiB allowed.") : ".");
}

// Turns what `allocate` returns into memory of that device, in the caching allocator's steps of 512 bytes.
template <class Allocate>
DataPtr on_device(DeviceIndex index, size_t size, Allocate allocate, bool is_lazy = false) {
  std::lock_guard held(lock);
  state.started = true;
  usage[index].touched = true;
  *state.is_used = true;
  if (!size) {
    return {nullptr, Device(kind, index)};
  }
  int64_t bytes = (size + 511) / 512 * 512;
  check_room(index, bytes);
  auto* block = new Block(allocate(), usage[index], bytes, is_lazy);
  return {block->host.get(), block, Block::release, Device(kind, index)};
}

DataPtr unwritten_pages(size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    meet_limit("more memory than the host has");
  }
  return c10::InefficientStdFunctionContext::makeDataPtr(start, [size](void* each) { munmap(each, size); }, c10::kCPU);
}

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct DeviceAllocator final : HostBacked {
  DataPtr allocate(size_t size) override {
    bool is_lazy = size >= LAZY_SIZE;
    auto allocate = [=] { return is_lazy ? unwritten_pages(size) : c10::GetCPUAllocator()->allocate(size); };
    return on_device(checked(current), size, allocate, is_lazy);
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

void* address_of(const Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
}
}  // namespace
