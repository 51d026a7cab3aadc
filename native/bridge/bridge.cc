// The Node-API bridge to libtorch. It contains no model or task code. src/torch/bridge.ts declares its types.
#define NAPI_CPP_EXCEPTIONS
#define NODE_ADDON_API_CPP_EXCEPTIONS_ALL

#include <sys/file.h>

#include <cerrno>

#include "autograd.h"
#include "devices.h"
#include "operators.h"
#include "tensors.h"

namespace lissom {

// Converts libtorch's exceptions to JavaScript errors, without the C++ stack trace.
template <auto function>
auto translateErrors(const Napi::CallbackInfo& args) {
  try {
    return function(args);
  } catch (const c10::Error& error) {
    throw Napi::Error::New(args.Env(), error.what_without_backtrace());
  }
}

// (fileDescriptor) → false if another process holds the lock. Node has no flock, and only kernel locks are released
// when a process is killed.
Napi::Value tryLock(const Napi::CallbackInfo& args) {
  const bool isLockedElsewhere =
      flock(args[0].As<Napi::Number>().Int32Value(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  return Napi::Boolean::New(args.Env(), !isLockedElsewhere);
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
#define EXPORT(name) exports[#name] = Napi::Function::New<translateErrors<name>>(env, #name)
  EXPORT(setTensorFactory);
  EXPORT(freeTensor);
  EXPORT(countTensors);
  EXPORT(getMetadata);
  EXPORT(copyBytes);
  EXPORT(findOperator);
  EXPORT(callOperator);
  EXPORT(setGradientMode);
  EXPORT(computeGradients);
  EXPORT(attachBackward);
  EXPORT(setInputGradients);
  EXPORT(getCapabilities);
  EXPORT(selectAccelerator);
  EXPORT(tuneConvolutions);
  EXPORT(synchronize);
  EXPORT(getPeakAcceleratorBytes);
  EXPORT(releaseFreeMemory);
  EXPORT(setThreadSpinTime);
  EXPORT(tryLock);
#ifdef LISSOM_CUDA_GRAPHS
  EXPORT(captureGraph);
#endif
  at::init_num_threads();
  return exports;
}

NODE_API_MODULE(lissom, initialize)

}  // namespace lissom
