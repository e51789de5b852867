// Work that is given to a stream: the memory that it uses, its capture in a graph, and the host's wait for it.
#pragma once
#include "memory.h"

namespace {
using Steps = std::vector<std::function<void()>>;

// A card only records what is captured. Here it also runs, so that its results have shapes, and is undone at the end.
struct Capture {
  Lane origin;
  int64_t began;
  Steps steps;
  bool is_invalid = false;
  struct Earlier {
    Storage storage;
    int64_t begin;
    std::string bytes;
  };
  std::vector<Earlier> earlier;

  // A stream joins by waiting for an event of the capture.
  bool includes(Lane lane) const { return timeline.follows(lane, origin, began); }

  void keep(const Storage& storage, const Block& block, const Access& access) {
    // Batch norm writes its statistics, though its schema does not say so.
    bool may_change = access.writes || access.end - access.begin <= 1 << 16;
    if (may_change && block.made_at < began) {
      auto* start = static_cast<const char*>(block.host.get());
      earlier.push_back({storage, access.begin, {start + access.begin, start + access.end}});
    }
  }

  void undo() {
    for (auto each = earlier.rbegin(); each != earlier.rend(); ++each) {
      if (each->begin + each->bytes.size() <= each->storage.nbytes()) {
        each->bytes.copy(static_cast<char*>(each->storage.mutable_data()) + each->begin, each->bytes.size());
      }
    }
  }

  [[noreturn]] void refuse_wait() {
    is_invalid = true;
    throw_cuda_error(900,
                     "operation not permitted when stream is capturing. This call makes the host wait for the device.");
  }
};
Capture* capture = nullptr;

bool is_capturing(Lane lane) {
  if (!capture) {
    return false;
  }
  std::lock_guard held(lock);
  return capture && capture->includes(lane);
}

// The same memory, whatever becomes of the tensor's shape. A kernel takes a CPU tensor's value at its launch.
IValue frozen(const IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    if (!tensor.is_cpu()) {
      return laid_out_like(tensor, tensor.storage());
    }
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t at = 0; at < list.size(); at++) {
      list.set(at, frozen(list.get(at)));
    }
    return list;
  }
  return value;
}

// One operator on a stream.
class Launch {
 public:
  explicit Launch(const char* op) : op_(op), line_(state.watches_streams ? users_line() : nullptr) {
    *state.is_used = true;
  }

  void uses(const Tensor& tensor, bool writes, bool is_indexed = false) {
    uses(tensor, writes, is_indexed, current_lane(tensor.get_device()));
  }

  void uses(const Tensor& tensor, bool writes, bool is_indexed, Lane lane) {
    Block* block = Block::behind(tensor.storage());
    if (!block || !tensor.numel()) {
      return;
    }
    bool is_dense = tensor.is_non_overlapping_and_dense();
    auto pattern = is_indexed ? Access::INDEXED : is_dense ? Access::DENSE : Access::STRIDED;
    int64_t begin = tensor.storage_offset() * tensor.itemsize();
    int64_t end = begin + (is_dense ? tensor.numel() : span_of(tensor)) * tensor.itemsize();
    std::lock_guard held(lock);
    Access access{begin, std::min<int64_t>(end, tensor.storage().nbytes()), pattern, writes, lane, timeline.tick(), op_,
                  line_};
    if (writes) {
      block->note_write(access.begin, access.end);
    }
    if (is_capturing(lane)) {
      capture->keep(tensor.storage(), *block, access);
    } else {
      timeline.note(access, block->accesses);
    }
  }

 private:
  const char* op_;
  const std::string* line_;

  static int64_t span_of(const Tensor& tensor) {
    int64_t span = 1;
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      span += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    return span;
  }
};

// As `stream_synchronize` and `memcpy_and_sync` in c10/cuda/CUDAFunctions.h begin.
void allow_wait_for(Lane lane) {
  if (is_capturing(lane)) {
    capture->refuse_wait();
  }
  TORCH_CHECK(state.sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (state.sync_debug_mode == 1) {
    TORCH_WARN("called a synchronizing CUDA operation");
  }
}

void wait_for(Lane lane) {
  std::lock_guard held(lock);
  timeline.wait_on_host(timeline.end_of(lane));
  lost_context.report(lane.device);
}

void wait_for_device(DeviceIndex device) {
  std::lock_guard held(lock);
  if (capture && capture->origin.device == device) {
    capture->refuse_wait();
  }
  timeline.wait_for_device(device);
  lost_context.report(device);
}

// By the number that Python has given each.
auto& graphs = *new std::map<int64_t, Steps>;

void begin_capture() {
  Lane lane = current_lane(checked(-1));
  // aten/src/ATen/cuda/CUDAGraph.cpp
  TORCH_CHECK(lane.stream,
              "CUDA graphs must be captured on a non-default stream. (However, after capture, it's ok to replay them "
              "on the default stream.)");
  std::lock_guard held(lock);
  if (capture) {
    meet_limit("two CUDA graphs captured at once");
  }
  state.watches_streams = true;
  capture = new Capture{lane, timeline.tick()};
}

// False if a call has spoilt it.
bool end_capture(int64_t graph) {
  std::unique_ptr<Capture> ended;  // its tensors are released outside the lock
  std::lock_guard held(lock);
  ended.reset(std::exchange(capture, nullptr));
  if (!ended) {
    return false;
  }
  ended->undo();
  if (!ended->is_invalid) {
    graphs[graph] = std::move(ended->steps);
  }
  return !ended->is_invalid;
}

void replay(int64_t graph) {
  for (auto& step : graphs.at(graph)) {
    step();
  }
}
}  // namespace
