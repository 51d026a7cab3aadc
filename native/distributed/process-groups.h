// libtorch's process groups: Gloo for CPU tensors, and NCCL for CUDA tensors.
#pragma once

#include <netdb.h>
#include <sys/socket.h>

#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

// libtorch contains Gloo but ships none of its headers, so the build supplies empty stubs. ProcessGroupGloo.hpp needs
// only these declarations. It holds these types by pointer, and this addon never constructs or calls them.
namespace gloo {
struct Context {
  void setTimeout(std::chrono::milliseconds);
};
namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport
namespace rendezvous {
struct Store {
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&);
  virtual std::vector<char> get(const std::string&);
  virtual void wait(const std::vector<std::string>&);
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&);
};
}  // namespace rendezvous
}  // namespace gloo

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#if defined(USE_C10D_NCCL) && __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::ProcessGroupNCCL;
#elif defined(USE_C10D_NCCL)
// PyTorch 2.16 has only this implementation.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace lissom {

using namespace std::chrono_literals;
using Group = c10::intrusive_ptr<c10d::Backend>;
using Store = c10::intrusive_ptr<c10d::Store>;

// The timeout is long because a machine may have to install libtorch and build the addons first.
constexpr auto RENDEZVOUS_TIMEOUT = 10min;
// A rank may wait for a long time while rank 0 validates. The heartbeat detects a dead rank much sooner.
constexpr auto COLLECTIVE_TIMEOUT = 24h;

// The rendezvous store is `file`, or a TCP server at rank 0's `host` and `port` if `file` is empty. `size` is the world
// size, and each rank listens only on its `address`.
struct RendezvousConfig {
  int rank, size, port;
  std::string file, host, address;
};

// Without this socket, a TCPStore would listen on every network interface.
inline int openListeningSocket(const std::string& address, int port) {
  addrinfo hints{};
  addrinfo* addressInfo;
  hints.ai_socktype = SOCK_STREAM;
  TORCH_CHECK(!getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &addressInfo), address,
              " is not a valid address");
  int listener = socket(addressInfo->ai_family, SOCK_STREAM, 0);
  int enabled = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof enabled);
  int errorCode =
      bind(listener, addressInfo->ai_addr, addressInfo->ai_addrlen) || listen(listener, SOMAXCONN) ? errno : 0;
  freeaddrinfo(addressInfo);
  TORCH_CHECK(!errorCode, "cannot listen at ", address, " on port ", port, ": ", std::strerror(errorCode));
  return listener;
}

inline Store openStore(const RendezvousConfig& config) {
  if (!config.file.empty()) return c10::make_intrusive<c10d::FileStore>(config.file, config.size);
  c10d::TCPStoreOptions options;
  options.port = config.port;
  options.timeout = RENDEZVOUS_TIMEOUT;
  options.isServer = config.rank == 0;
  options.useLibUV = false;  // libuv's symbols would resolve to Node's copy.
  if (options.isServer) options.masterListenFd = openListeningSocket(config.address, config.port);
  return c10::make_intrusive<c10d::TCPStore>(config.host, options);
}

// Returns the store once every rank has joined.
inline Store performRendezvous(const RendezvousConfig& config) {
  // At the default log level, each failed attempt to connect to a machine that is still starting logs a stack trace.
  int logLevel = std::exchange(FLAGS_caffe2_log_level, 3);
  auto store = openStore(config);
  FLAGS_caffe2_log_level = logLevel;
  TORCH_CHECK(store->add(c10::str("rank ", config.rank), 1) == 1, "two processes have the rank ", config.rank);
  std::vector<std::string> rankKeys;
  for (int rank = 0; rank < config.size; rank++) rankKeys.push_back(c10::str("rank ", rank));
  store->wait(rankKeys, RENDEZVOUS_TIMEOUT);
  return store;
}

inline Group createGlooGroup(const Store& store, const char* name, const RendezvousConfig& config,
                             std::chrono::seconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options = Gloo::Options::create(timeout);
  const char* interfaceName = std::getenv("GLOO_SOCKET_IFNAME");
  options->devices = {interfaceName ? Gloo::createDeviceForInterface(interfaceName)
                                    : Gloo::createDeviceForHostname(config.address)};
  auto prefixStore = c10::make_intrusive<c10d::PrefixStore>(name, store);
  return c10::make_intrusive<Gloo>(prefixStore, config.rank, config.size, options);
}

inline Group createNcclGroup(const Store& store, int rank, int size) {
#ifdef USE_C10D_NCCL
  auto options = NcclGroup::Options::create();
  options->timeout = COLLECTIVE_TIMEOUT;
  return c10::make_intrusive<NcclGroup>(c10::make_intrusive<c10d::PrefixStore>("nccl", store), rank, size, options);
#else
  TORCH_CHECK(false, "several GPUs need the headers of NCCL and CUDA, which were not found. ",
              "Run `pip install nvidia-cuda-crt nvidia-cuda-cccl` in PyTorch's environment, or set CUDA_HOME.");
#endif
}

inline c10::intrusive_ptr<c10d::Work> startAllReduce(const Group& group, const at::Tensor& tensor) {
  std::vector<at::Tensor> tensors{tensor};
  return group->allreduce(tensors);
}

}  // namespace lissom
