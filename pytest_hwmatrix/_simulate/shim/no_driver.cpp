// Loaded in place of NVIDIA's driver and management libraries, so that no call reaches a card. As NVIDIA's own stubs
// do, it fails the calls with which their clients start.
namespace {
constexpr int CUDA_ERROR_STUB_LIBRARY = 34;
constexpr int NVML_ERROR_DRIVER_NOT_LOADED = 9;
}  // namespace

extern "C" {
int hwmatrix_no_driver() {
  return 1;
}
int cuInit() {
  return CUDA_ERROR_STUB_LIBRARY;
}
int cuDriverGetVersion() {
  return CUDA_ERROR_STUB_LIBRARY;
}
int nvmlInit() {
  return NVML_ERROR_DRIVER_NOT_LOADED;
}
int nvmlInit_v2() {
  return NVML_ERROR_DRIVER_NOT_LOADED;
}
int nvmlInitWithFlags() {
  return NVML_ERROR_DRIVER_NOT_LOADED;
}
}
