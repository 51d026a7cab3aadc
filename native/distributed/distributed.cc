// The addon for distributed jobs. It is built separately from the bridge, when a job first needs it.
// src/torch/distributed.ts declares its types.
#define NAPI_CPP_EXCEPTIONS

#include <napi.h>
#include <torch/library.h>

#include "heartbeat.h"

namespace lissom {
namespace {

// These are never destroyed, because their threads run until the process exits.
HeartbeatMonitor* monitor;
Group* gpuGroup;

const Group& getGroup(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return monitor->cpuGroup;
  if (!gpuGroup) {
    gpuGroup = new Group(createNcclGroup(monitor->store, monitor->cpuGroup->getRank(), monitor->cpuGroup->getSize()));
  }
  return *gpuGroup;
}

// Replaces each of the contiguous `buckets` with its sum over all ranks. The buckets are reduced concurrently. On a
// GPU, the operations are only enqueued.
void allReduce(at::TensorList buckets) {
  TORCH_CHECK(!monitor->getStatus().ended, "the job has ended");
  std::vector<c10::intrusive_ptr<c10d::Work>> operations;
  for (const auto& bucket : buckets) operations.push_back(startAllReduce(getGroup(bucket), bucket));
  for (const auto& operation : operations) operation->wait();
}

void joinGroup(const Napi::CallbackInfo& args) {
  auto config = args[0].As<Napi::Object>();
  auto getInteger = [&](const char* key) { return config.Get(key).ToNumber().Int32Value(); };
  auto getString = [&](const char* key) { return config.Has(key) ? config.Get(key).ToString().Utf8Value() : ""; };
  monitor = new HeartbeatMonitor({getInteger("rank"), getInteger("size"), getInteger("port"), getString("file"),
                                  getString("host"), getString("address")});
}

void leaveGroup(const Napi::CallbackInfo& args) { monitor->leaveGroup(args[0].ToString()); }

Napi::Value getStatus(const Napi::CallbackInfo& args) {
  auto [connected, ended, errorMessage] = monitor->getStatus();
  auto result = Napi::Object::New(args.Env());
  result["connected"] = connected;
  result["ended"] = ended;
  result["errorMessage"] = errorMessage;
  return result;
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  exports["joinGroup"] = Napi::Function::New<joinGroup>(env);
  exports["leaveGroup"] = Napi::Function::New<leaveGroup>(env);
  exports["getStatus"] = Napi::Function::New<getStatus>(env);
  return exports;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lissom, library) { library.def("all_reduce(Tensor(a!)[] buckets) -> ()", allReduce); }

NODE_API_MODULE(lissom_distributed, initialize)

}  // namespace lissom
