// Hardware capabilities, device selection and CUDA graphs.
#pragma once

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <dlfcn.h>

#include "tensors.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
#endif

#ifdef LISSOM_CUDA_GRAPHS
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace lissom {

// oneDNN's bfloat16 check is not used, because it also passes where bfloat16 is emulated and slower than float32.
inline bool hasCpuBfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Without VNNI, oneDNN accumulates int8 products in 16 bits, which can saturate.
inline bool hasCpuInt8() {
#ifdef __x86_64__
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  constexpr unsigned AVX_VNNI = 1 << 4;
  return __builtin_cpu_supports("avx512vnni") || features & AVX_VNNI;
#else
  return false;
#endif
}

inline Napi::Value getCapabilities(const Napi::CallbackInfo& args) {
  const auto& cuda = at::detail::getCUDAHooks();
  auto result = Napi::Object::New(args.Env());
  result["threads"] = at::get_num_threads();
  result["oneDnn"] = at::hasMKLDNN();
  result["cpuBfloat16"] = at::hasMKLDNN() && hasCpuBfloat16();
  result["cpuInt8"] = at::hasMKLDNN() && hasCpuInt8();
  result["gpus"] = cuda.hasCUDA() ? static_cast<int>(cuda.deviceCount()) : 0;
  result["gpuBfloat16"] = cuda.hasCUDA() && cuda.supportsBFloat16ConvolutionWithCuDNNv8();
  result["mps"] = at::hasMPS();
  return result;
}

inline void selectAccelerator(const Napi::CallbackInfo& args) {
  c10::Device device(args[0].ToString().Utf8Value());
  at::globalContext().lazyInitDevice(device.type());
  at::accelerator::setDeviceIndex(device.index());
  at::globalContext().setAllowTF32CuDNN(false);  // TF32 would reduce the precision of float32.
}

// (enabled): sets whether cuDNN benchmarks its algorithms for each new shape, which helps only if shapes repeat.
inline void tuneConvolutions(const Napi::CallbackInfo& args) {
  at::globalContext().setBenchmarkCuDNN(args[0].ToBoolean());
}

inline void synchronize(const Napi::CallbackInfo&) {
  at::accelerator::synchronizeDevice(at::accelerator::getDeviceIndex());
}

inline Napi::Value getPeakAcceleratorBytes(const Napi::CallbackInfo& args) {
  auto statistics = at::accelerator::getDeviceStats(at::accelerator::getDeviceIndex());
  return Napi::Number::New(args.Env(), statistics.reserved_bytes[0].peak);
}

// Returns free heap pages to the operating system. src/platform/install/environment.ts configures tcmalloc and glibc
// never to do so automatically.
inline void releaseFreeMemory(const Napi::CallbackInfo&) {
  if (auto release = dlsym(RTLD_DEFAULT, "MallocExtension_ReleaseFreeMemory")) reinterpret_cast<void (*)()>(release)();
#ifdef __GLIBC__
  else malloc_trim(0);
#endif
}

// (milliseconds): sets how long an idle OpenMP thread spins before it sleeps. Only LLVM's and Intel's runtimes can.
inline void setThreadSpinTime(const Napi::CallbackInfo& args) {
  if (auto setBlockTime = dlsym(RTLD_DEFAULT, "kmp_set_blocktime")) {
    reinterpret_cast<void (*)(int)>(setBlockTime)(args[0].As<Napi::Number>().Int32Value());
  }
}

#ifdef LISSOM_CUDA_GRAPHS
// (callback) → { replay, release }. `callback` runs once, and its kernels are captured instead of launched.
inline Napi::Value captureGraph(const Napi::CallbackInfo& args) {
  auto graph = std::make_shared<at::cuda::CUDAGraph>();
  synchronize(args);
  at::accelerator::emptyCache();  // The graph allocates from a private memory pool.
  c10::cuda::CUDAStreamGuard sideStream(c10::cuda::getStreamFromPool());
  graph->capture_begin();
  try {
    args[0].As<Napi::Function>().Call({});
  } catch (...) {
    // The stream is unusable until the capture ends. The first exception is the one that is reported.
    try {
      graph->capture_end();
    } catch (...) {
    }
    throw;
  }
  graph->capture_end();
  auto result = Napi::Object::New(args.Env());
  result["replay"] = Napi::Function::New(args.Env(), [graph](const Napi::CallbackInfo&) { graph->replay(); });
  result["release"] = Napi::Function::New(args.Env(), [graph](const Napi::CallbackInfo&) { graph->reset(); });
  return result;
}
#endif

}  // namespace lissom
