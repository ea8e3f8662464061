// Lets torch hold tensors that are labelled "cuda" and live in host memory, or in none.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

DeviceIndex device_count = 1;
DeviceIndex chosen_device = 0;

Device current() { return Device(c10::kCUDA, chosen_device); }

// Work is done as it is asked for, so there is one stream and every event is over.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device getDevice() const override { return current(); }
  Device exchangeDevice(Device) const override { return current(); }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return chosen_device; }
  DeviceIndex current_device() const override { return chosen_device; }
  int getNumGPUs() const override { return device_count; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

struct Labelled : c10::TensorImpl {
  static void label(c10::TensorImpl* tensor, Device device) {
    tensor->_change_backend_component_keys(device);
    tensor->*(&Labelled::device_opt_) = device;
  }
};

}  // namespace

extern "C" {

// torch keeps the hooks that it finds first, so those that a CUDA build registers later are never used.
void register_hooks() {
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", at::RegistererCUDAHooksRegistry::DefaultCreator<Hooks>, c10::REGISTRY_FALLBACK);
  at::detail::getCUDAHooks();
}

void register_guard(int count) {
  device_count = count;
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard());
}

void choose_device(int index) { chosen_device = index; }

void label_as_cuda(c10::TensorImpl* tensor, int index) { Labelled::label(tensor, Device(c10::kCUDA, index)); }

// The storage keeps its true device throughout.
void remove_label(c10::TensorImpl* tensor) { Labelled::label(tensor, tensor->unsafe_storage().device()); }
}
