// Exchanges heartbeats between ranks on a dedicated thread, because a healthy rank's main thread may be busy for hours.
// It distinguishes a slow rank from a dead one, and propagates one rank's error to all the others.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "process-groups.h"

namespace lissom {

constexpr auto HEARTBEAT_INTERVAL = 250ms;
constexpr auto HEARTBEAT_TIMEOUT = 30s;
constexpr auto EXIT_GRACE_PERIOD = 10s;
constexpr int64_t MAX_MESSAGE_BYTES = 4096;

inline std::string formatException(const std::exception& error) {
  auto* torchError = dynamic_cast<const c10::Error*>(&error);
  return torchError ? torchError->what_without_backtrace() : error.what();
}

class HeartbeatMonitor {
 public:
  struct Status {
    bool connected = false, ended = false;
    std::string errorMessage;  // Empty on success.
  };

  // `store` and `cpuGroup` are valid once the status is `connected`.
  Store store;
  Group cpuGroup;

  explicit HeartbeatMonitor(const RendezvousConfig& config) {
    std::thread([this, config] { runMonitor(config); }).detach();
  }

  Status getStatus() {
    std::lock_guard lock(mutex);
    return status;
  }

  // The job ends when every rank has left, or when one has left with a non-empty `errorMessage`.
  void leaveGroup(std::string errorMessage) {
    updateState([&] { exitMessage = std::move(errorMessage); });
  }

 private:
  enum State : uint8_t { RUNNING, FINISHED, FAILED };

  std::mutex mutex;
  std::condition_variable stateChanged;
  Status status;
  std::optional<std::string> exitMessage;
  Group heartbeatGroup;

  void updateState(auto applyChange) {
    std::lock_guard lock(mutex);
    applyChange();
    stateChanged.notify_all();
  }

  std::optional<std::string> waitForExitMessage() {
    std::unique_lock lock(mutex);
    stateChanged.wait_for(lock, HEARTBEAT_INTERVAL, [&] { return exitMessage.has_value(); });
    return exitMessage;
  }

  // Returns the error message of the lowest failed rank, or an empty string once every rank has finished.
  std::string runHeartbeatLoop(int rank, int worldSize) {
    for (;;) {
      auto localMessage = waitForExitMessage();
      auto states = at::zeros({worldSize}, at::kByte);
      uint8_t *begin = states.data_ptr<uint8_t>(), *end = begin + worldSize;
      begin[rank] = !localMessage ? RUNNING : localMessage->empty() ? FINISHED : FAILED;
      startAllReduce(heartbeatGroup, states)->wait();
      if (std::count(begin, end, FINISHED) == worldSize) return "";
      auto* firstFailed = std::find(begin, end, FAILED);
      if (firstFailed == end) continue;
      auto messageBuffer = at::zeros({MAX_MESSAGE_BYTES}, at::kByte);
      if (firstFailed == begin + rank) {
        localMessage->copy(static_cast<char*>(messageBuffer.data_ptr()), MAX_MESSAGE_BYTES - 1);
      }
      startAllReduce(heartbeatGroup, messageBuffer)->wait();
      return static_cast<char*>(messageBuffer.data_ptr());
    }
  }

  void runMonitor(const RendezvousConfig& config) {
    std::string errorMessage;
    try {
      store = performRendezvous(config);
      heartbeatGroup = createGlooGroup(store, "heartbeat", config, HEARTBEAT_TIMEOUT);
      cpuGroup = createGlooGroup(store, "cpu", config, COLLECTIVE_TIMEOUT);
      updateState([&] { status.connected = true; });
      errorMessage = runHeartbeatLoop(config.rank, config.size);
    } catch (const std::exception& error) {
      errorMessage = (status.connected ? "Another process of this job has died or cannot be reached: " : "") +
                     formatException(error);
    }
    updateState([&] { status = {status.connected, true, errorMessage}; });
    if (errorMessage.empty()) return;
    // The main thread may be blocked in an all-reduce that will never complete.
    std::this_thread::sleep_for(EXIT_GRACE_PERIOD);
    std::fprintf(stderr, "%s\n", errorMessage.c_str());
    _exit(1);
  }
};

}  // namespace lissom
