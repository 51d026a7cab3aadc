// Compiles CUDA source with NVRTC, and launches its kernels on libtorch's current stream. The libraries are opened at
// run time and their few functions are declared here, so building this file needs no CUDA toolkit.
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <bit>

namespace {

constexpr unsigned BLOCK_SIZE = 256;
enum DeviceAttribute { MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };

class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path) : handle(dlopen(path.c_str(), RTLD_LAZY)) {
    TORCH_CHECK(handle, dlerror());
  }

  // Returns the function's status, which is 0 for success. Each argument must have exactly its parameter's type.
  template <typename... Arguments>
  int tryCall(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(handle, name));
    TORCH_CHECK(function, dlerror());
    return function(arguments...);
  }

  void call(const char* name, auto... arguments) const {
    const int status = tryCall(name, arguments...);
    TORCH_CHECK(status == 0, name, " failed with status ", status);
  }

 private:
  void* handle;
};

const SharedLibrary& getDriver() {
  static const SharedLibrary driver("libcuda.so.1");
  return driver;
}

// A process uses one GPU, whose context is current once a tensor has been allocated on it.
int getDeviceAttribute(DeviceAttribute attribute) {
  int device, value;
  getDriver().call("cuCtxGetDevice", &device);
  getDriver().call("cuDeviceGetAttribute", &value, int(attribute), device);
  return value;
}

void* loadedModule;

// `libraryPaths` ends with NVRTC, which finds the libraries before it by name once they are loaded. Returns the GPU's
// multiprocessor count.
int64_t loadKernels(std::string source, std::vector<std::string> libraryPaths) {
  const std::vector<SharedLibrary> libraries(libraryPaths.begin(), libraryPaths.end());
  const SharedLibrary& nvrtc = libraries.at(libraries.size() - 1);
  const std::string architecture = c10::str("--gpu-architecture=sm_", getDeviceAttribute(COMPUTE_CAPABILITY_MAJOR),
                                            getDeviceAttribute(COMPUTE_CAPABILITY_MINOR));
  const char* options[] = {architecture.c_str(), "--std=c++17"};
  void* program;
  nvrtc.call("nvrtcCreateProgram", &program, source.c_str(), "kernels.cu", 0, nullptr, nullptr);
  const bool isCompiled = nvrtc.tryCall("nvrtcCompileProgram", program, 2, options) == 0;
  size_t size;
  nvrtc.call(isCompiled ? "nvrtcGetCUBINSize" : "nvrtcGetProgramLogSize", program, &size);
  std::string result(size, 0);
  nvrtc.call(isCompiled ? "nvrtcGetCUBIN" : "nvrtcGetProgramLog", program, result.data());
  nvrtc.call("nvrtcDestroyProgram", &program);
  TORCH_CHECK(isCompiled, result.c_str());
  getDriver().call("cuModuleLoadData", &loadedModule, result.data());
  return getDeviceAttribute(MULTIPROCESSOR_COUNT);
}

// The kernel's parameters are a pointer for each of `tensors`, an int for each of `integers`, and then `floats`.
void launchKernel(std::string name, int64_t blockCount, const c10::List<std::optional<at::Tensor>>& tensors,
                  at::IntArrayRef integers, at::ArrayRef<double> floats) {
  static const SharedLibrary torch("libtorch_cuda.so");
  // The driver reads each parameter's size from the start of its slot, which on a little-endian host is the low bytes.
  std::vector<uint64_t> slots;
  for (const std::optional<at::Tensor> tensor : tensors) {
    TORCH_CHECK(!tensor || (tensor->is_cuda() && tensor->is_contiguous()), "expected contiguous CUDA tensors");
    slots.push_back(tensor ? reinterpret_cast<uintptr_t>(tensor->data_ptr()) : 0);
  }
  slots.insert(slots.end(), integers.begin(), integers.end());
  for (const float value : floats) slots.push_back(std::bit_cast<uint32_t>(value));
  std::vector<void*> parameters;
  for (uint64_t& slot : slots) parameters.push_back(&slot);

  void *function, *stream;
  getDriver().call("cuModuleGetFunction", &function, loadedModule, name.c_str());
  torch.call("aoti_torch_get_current_cuda_stream", int32_t(tensors.get(0).value().get_device()), &stream);
  getDriver().call("cuLaunchKernel", function, unsigned(blockCount), 1u, 1u, BLOCK_SIZE, 1u, 1u, 0u, stream,
                   parameters.data(), nullptr);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lissom, library) {
  library.def("cuda_load", loadKernels);
  library.def("cuda_launch", launchKernel);
}
