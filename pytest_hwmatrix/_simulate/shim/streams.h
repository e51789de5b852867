// The order that a card would give to work, which here is done when its call returns: streams, events and the host's
// waits. It is kept in vector clocks, by the rules of torch/cuda/_sanitizer.py.
#pragma once
#include "state.h"

namespace {
thread_local c10::StreamId current_streams[MAX_DEVICES];

struct Lane {
  DeviceIndex device = 0;
  c10::StreamId stream = 0;
  auto operator<=>(const Lane&) const = default;
};

Lane current_lane(DeviceIndex device) {
  return {device, current_streams[device]};
}

// The work of each stream up to this time is known to have finished.
struct Clock {
  std::map<Lane, int64_t> times;

  bool has_seen(Lane lane, int64_t time) const {
    auto found = times.find(lane);
    return time <= (found == times.end() ? 0 : found->second);
  }

  void merge(const Clock& other) {
    for (auto [lane, time] : other.times) {
      times[lane] = std::max(times[lane], time);
    }
  }
};

// One operator's use of one tensor's bytes.
struct Access {
  // All from `begin` to `end`; the first and some others; or any, as an index decides.
  enum Pattern : char { DENSE, STRIDED, INDEXED };
  int64_t begin = 0, end = 0;
  Pattern pattern = DENSE;
  bool writes = false;
  Lane lane;
  int64_t time = 0;
  const char* op = "";
  const std::string* line = nullptr;

  bool covers(const Access& other) const { return pattern == DENSE && begin <= other.begin && other.end <= end; }

  bool surely_meets(const Access& other) const {
    if (pattern == DENSE && other.pattern == DENSE) {
      return begin < other.end && other.begin < end;
    }
    return covers(other) || other.covers(*this) ||
           (begin == other.begin && pattern != INDEXED && other.pattern != INDEXED);
  }

  std::string describe() const {
    std::string stream = lane.stream ? c10::str("stream ", lane.stream) : "the default stream";
    return c10::str(op, writes ? " writes it on " : " reads it on ", stream, ", ",
                    line ? "at " + *line : "before any other stream was used");
  }
};
using Accesses = c10::SmallVector<Access, 2>;

// Use it under the lock.
class Timeline {
 public:
  int64_t tick() { return ++now_; }

  // What an event that is recorded now stands for.
  Clock end_of(Lane lane) {
    Clock clock = lanes_[lane];
    clock.times[lane] = now_;
    return clock;
  }

  void wait_on(Lane lane, const Clock& event) { lanes_[lane].merge(event); }

  bool follows(Lane lane, Lane other, int64_t time) { return lane == other || lanes_[lane].has_seen(other, time); }

  void wait_on_host(const Clock& event) {
    host_.merge(event);
    std::erase_if(downloads_, [&](const Download& each) {
      bool is_done = host_.has_seen(each.lane, each.time);
      if (auto storage = each.target.lock(); storage && is_done) {
        storage->clear_data_ptr_access_error_msg_();
      }
      return is_done;
    });
  }

  void wait_for_device(DeviceIndex device) {
    lanes_.try_emplace({device, 0});
    for (auto& [lane, _] : lanes_) {
      if (lane.device == device) {
        wait_on_host(end_of(lane));
      }
    }
  }

  void add_lane(Lane lane) { lanes_.try_emplace(lane); }

  void refuse_reads_until_waited_for(const Storage& target, Lane lane) {
    target.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "This tensor is read before its non_blocking copy from the device is known to have finished, so on real "
        "hardware it may hold anything. Synchronize the device, its stream or an event first, or drop "
        "non_blocking=True.");
    downloads_.push_back({target.getWeakStorageImpl(), lane, tick()});
  }

  // `earlier` is the history of the tensor's storage.
  void note(const Access& access, Accesses& earlier) {
    if (!state.watches_streams) {
      earlier.resize(2);  // the last read and the last write, in case another stream comes to be used
      earlier[access.writes] = access;
      return;
    }
    for (const Access& each : earlier) {
      if ((each.writes || access.writes) && each.surely_meets(access) && !is_before(each, access.lane)) {
        refuse_race(each, access);
      }
    }
    auto is_superseded = [&](const Access& each) {
      bool is_repeated = each.lane == access.lane && each.writes == access.writes && each.begin == access.begin &&
                         each.end == access.end && each.pattern == access.pattern;
      return is_repeated || (access.writes && access.covers(each)) || host_.has_seen(each.lane, each.time);
    };
    earlier.erase(std::remove_if(earlier.begin(), earlier.end(), is_superseded), earlier.end());
    if (earlier.size() == MAX_HISTORY) {
      earlier.erase(earlier.begin());
    }
    earlier.push_back(access);
  }

 private:
  static constexpr size_t MAX_HISTORY = 64;
  struct Download {
    c10::weak_intrusive_ptr<c10::StorageImpl> target;
    Lane lane;
    int64_t time;
  };
  int64_t now_ = 0;
  Clock host_;
  std::map<Lane, Clock> lanes_;
  std::vector<Download> downloads_;

  bool is_before(const Access& access, Lane lane) {
    return host_.has_seen(access.lane, access.time) || follows(lane, access.lane, access.time);
  }

  [[noreturn]] static void refuse_race(const Access& first, const Access& second) {
    auto is_collective = [](const Access& each) { return std::string_view(each.op).starts_with("dist."); };
    const char* remedy = is_collective(first)
                             ? "Call wait() on the work that it returned before the tensor is used again."
                             : "Have the second stream wait for the first, with wait_stream or an event.";
    std::string message =
        c10::str("Data race on a tensor on ", Device(kind, first.lane.device), ": ", first.describe(), ", and ",
                 second.describe(), ". Nothing orders the two, so on a card either may come first. ", remedy);
    add_to_log("race", message);
    C10_THROW_ERROR(Error, message);
  }
};
auto& timeline = *new Timeline;

// A device-side assert shows when the host next waits for the device, and from then on at every call.
class LostContext {
 public:
  void lose(DeviceIndex device, std::string cause) {
    if (cause_.empty()) {
      device_ = device;
      cause_ = std::move(cause);
      add_to_log("assert", cause_);
    }
    const char* blocks = std::getenv("CUDA_LAUNCH_BLOCKING");
    if (blocks && std::string(blocks) == "1") {
      report(device);
    }
  }

  void report(DeviceIndex device) {
    if (device == device_) {
      if (!is_reported_) {
        add_to_log("assert raised", cause_);
      }
      is_reported_ = true;
      throw_cuda_error(710, "device-side assert triggered. " + cause_);
    }
  }

  void repeat(DeviceIndex device) {
    if (is_reported_) {
      report(device);
    }
  }

  // Gives the device a new context, as a new process would have. Returns the cause, if it was lost.
  std::string recover() {
    device_ = -1;
    is_reported_ = false;
    return std::exchange(cause_, "");
  }

 private:
  DeviceIndex device_ = -1;
  bool is_reported_ = false;
  std::string cause_;
};
auto& lost_context = *new LostContext;
}  // namespace
