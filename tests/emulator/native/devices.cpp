// One process's view of the machine: its visible devices, their properties and contexts, and its last error.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <sstream>
#include <utility>
#include <vector>

#include "driver.h"

namespace emu {
namespace {

constexpr size_t CONTEXT_BYTES = 300 * MiB;

struct Devices {
  std::recursive_mutex lock;
  pid_t owner = 0;
  std::vector<int> cards;
  bool has_context[MOST_CARDS] = {};
};
Devices& devices = *new Devices;  // never destroyed, since torch calls CUDA from its own destructors
thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;

// As CUDA does, this stops at the first entry that names no card.
std::vector<int> visible_cards() {
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream entries(chosen ? chosen : "0,1,2,3,4,5,6,7");
  std::vector<int> cards;
  for (std::string entry; getline(entries, entry, ',');) {
    size_t known = cards.size();
    for (int card = 0; card < number("COUNT"); card++) {
      bool is_uuid = entry.size() >= 8 && uuid_of(card).starts_with(entry);
      if (is_uuid || entry == std::to_string(card)) cards.push_back(card);
    }
    if (cards.size() == known) break;
  }
  return cards;
}

bool exists(int device) { return size_t(device) < devices.cards.size(); }

int attribute_of(cudaDeviceAttr attribute) {
  int capability = number("CAPABILITY");
  int shared_kib = capability == 70 ? 96 : capability == 75 ? 64 : capability == 80 ? 163 : capability == 90 ? 227 : 99;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return capability / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return capability % 10;
    case cudaDevAttrMultiProcessorCount:
      return number("MULTIPROCESSORS");
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxRegistersPerBlock:
      return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return shared_kib * 1024;
    case cudaDevAttrClockRate:
      return 1'700'000;  // kHz
    case cudaDevAttrGlobalMemoryBusWidth:
      return 4000;  // so that the memory's clock, in MHz, is its bandwidth in GB/s
    case cudaDevAttrMemoryClockRate:
      return number("GB_PER_SECOND") * 1000;
    default:
      return 0;
  }
}

CUresult not_emulated() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t find_entry_point(const char* name, void** function, cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(not_emulated);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // namespace

std::recursive_mutex& driver_lock() { return devices.lock; }

int current_device() { return device_of_thread; }

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

cudaError_t initialize() {
  static const bool is_driver_too_old = number("DRIVER_CUDA") / 1000 < CUDART_VERSION / 1000;
  if (is_driver_too_old) return cudaErrorInsufficientDriver;
  if (!devices.owner) {
    devices.owner = getpid();
    devices.cards = visible_cards();
    pthread_atfork(nullptr, nullptr, [] { new (&devices.lock) std::recursive_mutex; });
  }
  if (devices.owner != getpid()) return cudaErrorInitializationError;  // CUDA does not survive a fork
  return devices.cards.empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t charge(int device, long bytes) {
  if (!devices.has_context[device]) bytes += CONTEXT_BYTES;
  if (!try_to_use(devices.cards[device], bytes)) return cudaErrorMemoryAllocation;
  devices.has_context[device] = true;
  return cudaSuccess;
}

cudaError_t open_context() { return devices.has_context[device_of_thread] ? cudaSuccess : charge(device_of_thread, 0); }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = number("DRIVER_CUDA");
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  NEEDS_DRIVER();
  *count = devices.cards.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  NEEDS_DRIVER();
  *device = device_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  NEEDS_DRIVER();
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  device_of_thread = device;
  RETURN_IF_ERROR(open_context());
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  NEEDS_DRIVER();
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  *found = {};
  snprintf(found->name, sizeof found->name, "%s", setting("NAME").c_str());
  found->uuid.bytes[0] = char(0xe0);
  found->uuid.bytes[1] = 0x10 + devices.cards[device];
  found->pciBusID = 1 + devices.cards[device];
  found->major = attribute_of(cudaDevAttrComputeCapabilityMajor);
  found->minor = attribute_of(cudaDevAttrComputeCapabilityMinor);
  found->totalGlobalMem = card_bytes();
  found->multiProcessorCount = attribute_of(cudaDevAttrMultiProcessorCount);
  found->warpSize = attribute_of(cudaDevAttrWarpSize);
  found->maxThreadsPerBlock = attribute_of(cudaDevAttrMaxThreadsPerBlock);
  found->maxThreadsPerMultiProcessor = 1536;
  found->regsPerBlock = found->regsPerMultiprocessor = attribute_of(cudaDevAttrMaxRegistersPerBlock);
  found->l2CacheSize = 6 * MiB;
  found->unifiedAddressing = 1;
  found->sharedMemPerBlock = 48 * 1024;
  found->sharedMemPerBlockOptin = attribute_of(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  found->sharedMemPerMultiprocessor = attribute_of(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    found->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    found->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_of(attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = false;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  NEEDS_CONTEXT();
  *total = card_bytes();
  *free = *total - used_on(devices.cards[device_of_thread]);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return find_entry_point(name, function, status);
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult* status) {
  return find_entry_point(name, function, status);
}

// The driver API has the runtime's error numbers.

CUresult cuInit(unsigned) {
  int count;
  return cuDeviceGetCount(&count);
}

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED ? "operation not supported" : "emulated driver error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* handle, int device) {
  *handle = device;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute_of(cudaDeviceAttr(attribute));
  return CUDA_SUCCESS;
}

// A context's handle is the address of its flag.

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = devices.has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  std::lock_guard held(devices.lock);
  *context = reinterpret_cast<CUcontext>(&devices.has_context[device]);
  cudaError_t error = initialize();
  return CUresult(error ? error : charge(device, 0));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  bool& is_open = devices.has_context[device_of_thread];
  *context = is_open ? reinterpret_cast<CUcontext>(&is_open) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) device_of_thread = reinterpret_cast<bool*>(context) - devices.has_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, device_of_thread); }

}  // extern "C"
}  // namespace emu
