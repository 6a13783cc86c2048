// What the parts of the emulated driver share. It is preloaded in place of libcudart, libcuda, NVML and NCCL.
// Device memory is host memory, and all work is done when it is queued.
#pragma once
#include <cuda.h>

#include <mutex>
#include <string>

#include "emulator.h"

namespace emu {

constexpr size_t MiB = 1 << 20;
constexpr int MOST_CARDS = 8;

// machine.cpp: the cards, as machine.py describes them. `card` counts all of them, and `device` the visible ones.
std::string setting(const char* name);
long number(const char* name);
size_t card_bytes();
std::string uuid_of(int card);
size_t used_on(int card);
bool try_to_use(int card, long bytes);

// devices.cpp
std::recursive_mutex& driver_lock();
cudaError_t fail(cudaError_t error);
cudaError_t initialize();
cudaError_t open_context();
int current_device();
cudaError_t charge(int device, long bytes);

// memory.cpp
void finish_downloads();

// streams.cpp
cudaError_t refuse_in_capture(cudaStream_t stream);
cudaError_t refuse_unsafe_call();

// meter.cpp. In the order of `Counts` in cuda_emulator/__init__.py.
enum Counter {
  LAUNCHES,
  REPLAYS,
  REPLAYED_LAUNCHES,
  COMPILED_LAUNCHES,
  CAPTURES,
  SYNCS,
  UPLOADS,
  DOWNLOADS,
  FLOPS,
  EXCHANGED_BYTES,
  COUNTERS
};
void count(Counter counter);
void count_work(const Cost& cost, bool is_replayed);
double device_seconds();
void wait_until(double seconds);

}  // namespace emu

#define RETURN_IF_ERROR(call) \
  if (cudaError_t error = (call)) return emu::fail(error)

// An entry point starts with one of these, and then holds the driver's lock.
#define NEEDS_DRIVER()                      \
  std::lock_guard held(emu::driver_lock()); \
  RETURN_IF_ERROR(emu::initialize())
#define NEEDS_CONTEXT() \
  NEEDS_DRIVER();       \
  RETURN_IF_ERROR(emu::open_context())
