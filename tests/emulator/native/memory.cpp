// Device memory, pinned memory, copies, and the virtual memory behind expandable segments.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "driver.h"

namespace emu {
namespace {

constexpr int PINNED = -1;
constexpr size_t PAGE_BYTES = 4096;
constexpr uint64_t BLANK_MARK = 1;

struct Block {
  size_t bytes;
  int device;  // or PINNED
};
struct Download {
  void* to;
  std::string content;
};
auto& blocks = *new std::map<const char*, Block>;
auto& downloads = *new std::vector<Download>;  // asynchronous ones, which arrive only when waited for

const Block* block_of(const void* address) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return address < start + block.bytes ? &block : nullptr;
}

// Pages take the host's memory only when they are written.
void* map_block(size_t bytes, int device, int protection = PROT_READ | PROT_WRITE) {
  if (!bytes) return nullptr;
  void* address = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    perror("cuda emulator: the host refuses address space for the device's memory");
    abort();
  }
  if (device != PINNED) madvise(address, bytes, MADV_DONTFORK);
  if (is_counting()) madvise(address, bytes, MADV_NOHUGEPAGE);
  blocks[static_cast<char*>(address)] = {bytes, device};
  return address;
}

cudaError_t unmap_block(void* address) {
  auto found = blocks.find(static_cast<char*>(address));
  if (found == blocks.end()) return address ? fail(cudaErrorInvalidValue) : cudaSuccess;
  finish_downloads();
  munmap(address, found->second.bytes);
  blocks.erase(found);
  return cudaSuccess;
}

CUresult protect(CUdeviceptr address, size_t bytes, int protection) {
  return mprotect(reinterpret_cast<void*>(address), bytes, protection) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

void finish_downloads() {
  for (const Download& download : downloads) {
    memcpy(download.to, download.content.data(), download.content.size());
  }
  downloads.clear();
}

void blank(void* start, size_t bytes) {
  if (bytes < SMALLEST_MARKED_BYTES) {
    memset(start, 0, bytes);
    return;
  }
  char* first = static_cast<char*>(start);
  size_t head = PAGE_BYTES - reinterpret_cast<uintptr_t>(first) % PAGE_BYTES;
  size_t tail = (bytes - head) % PAGE_BYTES;
  memset(first, 0, head);
  madvise(first + head, bytes - head - tail, MADV_DONTNEED);
  memset(first + bytes - tail, 0, tail);
  memcpy(first, &BLANK_MARK, sizeof BLANK_MARK);
}

bool is_marked_blank(const void* start) { return memcmp(start, &BLANK_MARK, sizeof BLANK_MARK) == 0; }

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  NEEDS_CONTEXT();
  RETURN_IF_ERROR(refuse_unsafe_call());
  RETURN_IF_ERROR(charge(current_device(), bytes));
  *address = map_block(bytes, current_device());
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  NEEDS_CONTEXT();
  RETURN_IF_ERROR(refuse_unsafe_call());
  if (const Block* block = block_of(address)) charge(block->device, -block->bytes);
  return unmap_block(address);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  NEEDS_CONTEXT();
  RETURN_IF_ERROR(refuse_unsafe_call());
  *address = map_block(bytes, PINNED);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  NEEDS_CONTEXT();
  RETURN_IF_ERROR(refuse_unsafe_call());
  return unmap_block(address);
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  NEEDS_CONTEXT();
  blocks[static_cast<char*>(address)] = {bytes, PINNED};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  NEEDS_CONTEXT();
  blocks.erase(static_cast<char*>(address));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  NEEDS_DRIVER();
  *found = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
  if (const Block* block = block_of(address)) {
    found->type = block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found->device = std::max(block->device, 0);
  }
  return cudaSuccess;
}

// Triton's launcher asks this of each tensor, and so refuses one on the CPU.
CUresult cuPointerGetAttribute(void* found, CUpointer_attribute attribute, CUdeviceptr address) {
  std::lock_guard held(driver_lock());
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<CUdeviceptr*>(found) = address;
  return block_of(reinterpret_cast<void*>(address)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  NEEDS_CONTEXT();
  bool is_captured = is_capturing(stream);
  if (is_captured) {
    if (!block_of(to) || !block_of(from)) return fail(refuse_in_capture(stream));
    restore_after_capture(stream, to, bytes);
    memmove(to, from, bytes);
  }
  if (is_captured || kind == cudaMemcpyDeviceToDevice) {
    return enqueue(stream, [=] {
      memmove(to, from, bytes);
      return Cost{.bytes = long(2 * bytes)};
    });
  }
  count(kind == cudaMemcpyDeviceToHost ? DOWNLOADS : UPLOADS);
  if (kind == cudaMemcpyDeviceToHost && block_of(to)) {
    downloads.push_back({to, std::string(static_cast<const char*>(from), bytes)});
    memset(to, 0xff, bytes);
    return cudaSuccess;
  }
  if (std::ranges::count(downloads, from, &Download::to)) finish_downloads();
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  RETURN_IF_ERROR(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] {
    memset(to, value, bytes);
    return Cost{.bytes = long(bytes)};
  });
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *bytes = 2 * MiB;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  std::lock_guard held(driver_lock());
  *address = reinterpret_cast<CUdeviceptr>(map_block(bytes, current_device(), PROT_NONE));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  std::lock_guard held(driver_lock());
  return CUresult(unmap_block(reinterpret_cast<void*>(address)));
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* where,
                     unsigned long long) {
  std::lock_guard held(driver_lock());
  if (charge(where->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Block{bytes, where->location.id});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  std::lock_guard held(driver_lock());
  std::unique_ptr<Block> block(reinterpret_cast<Block*>(handle));
  return CUresult(charge(block->device, -block->bytes));
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return protect(address, bytes, PROT_READ | PROT_WRITE);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  madvise(reinterpret_cast<void*>(address), bytes, MADV_DONTNEED);
  return protect(address, bytes, PROT_NONE);
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

}  // extern "C"
}  // namespace emu
