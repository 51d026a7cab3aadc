// A Node-API addon that runs native/kernels/cuda/kernels.cu on the CPU. Each thread of a block is a fiber, and a barrier
// switches to the next one. This covers everything in that file except its one inline instruction.
#include <math.h>
#include <node_api.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

static ucontext_t scheduler, fibers[256];
static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

#include "../../native/kernels/cuda/kernels.cu"

static_assert(sizeof fibers / sizeof *fibers == BLOCK_SIZE);

// Reads the JavaScript arguments in order. A pointer is a Uint8Array or undefined.
struct ArgumentReader {
  napi_env env;
  napi_value values[32];
  size_t count = 32, next = 0;

  template <typename T>
  T read(T*) {
    double number = 0;
    napi_get_value_double(env, values[next++], &number);
    return number;
  }

  template <typename T>
  T* read(T**) {
    void* data = nullptr;
    napi_get_typedarray_info(env, values[next++], nullptr, nullptr, &data, nullptr, nullptr);
    return static_cast<T*>(data);
  }
};

template <typename Body>
void runGrid(unsigned blockCount, const Body& body) {
  static char stacks[BLOCK_SIZE][1 << 14];
  static const Body* currentBody;
  static bool isFinished[BLOCK_SIZE];
  currentBody = &body;
  gridDim.x = blockCount;
  for (blockIdx.x = 0; blockIdx.x < blockCount; blockIdx.x++) {
    for (int thread = 0; thread < BLOCK_SIZE; thread++) {
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack.ss_sp = stacks[thread];
      fibers[thread].uc_stack.ss_size = sizeof stacks[thread];
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { (*currentBody)(), isFinished[threadIdx.x] = true; }, 0);
      isFinished[thread] = false;
    }
    while (memchr(isFinished, false, BLOCK_SIZE)) {
      for (threadIdx.x = 0; threadIdx.x < BLOCK_SIZE; threadIdx.x++) {
        if (!isFinished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
      }
    }
  }
}

// Unlike those of a function call, the arguments of a braced constructor call are evaluated in order.
struct Launch {
  template <typename... Parameters>
  Launch(void (*kernel)(Parameters...), unsigned blockCount, Parameters... parameters) {
    runGrid(blockCount, [&] { kernel(parameters...); });
  }
};

// (blockCount, ...parameters).
template <typename... Parameters>
napi_value launch(void (*kernel)(Parameters...), napi_env env, napi_callback_info info) {
  ArgumentReader reader{env};
  napi_get_cb_info(env, info, &reader.count, reader.values, nullptr, nullptr);
  if (reader.count != 1 + sizeof...(Parameters)) napi_throw_error(env, nullptr, "wrong number of kernel parameters");
  else Launch{kernel, reader.read((unsigned*)nullptr), reader.read((Parameters*)nullptr)...};
  return nullptr;
}

NAPI_MODULE_INIT() {
#define EXPORT(kernel) \
  {#kernel, nullptr, [](napi_env env, napi_callback_info info) { return launch(kernel, env, info); }}
  const napi_property_descriptor kernels[] = {
      EXPORT(applyAffine),          EXPORT(sumMoments),     EXPORT(computeStatistics), EXPORT(sumGradients),
      EXPORT(computeInputGradient), EXPORT(maxPoolForward), EXPORT(maxPoolBackward),   EXPORT(computeParameterGradients)};
  napi_define_properties(env, exports, sizeof kernels / sizeof *kernels, kernels);
  return exports;
}
