// What the emulated driver offers to the emulated kernels and to NCCL.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

namespace emu {

struct Cost {
  long flops = 0;
  long bytes = 0;            // read and written in the device's memory
  long exchanged_bytes = 0;  // with other ranks
  bool is_launch = true;     // false for the emulator's own bookkeeping
  bool is_compiled = false;  // a kernel of a loaded module, as Triton's are
};
using Work = std::function<Cost()>;

// Outside a capture the work runs at once. Inside one, it becomes a node of the graph.
cudaError_t enqueue(cudaStream_t stream, Work work);
// The emulator's own work, which is not counted. It runs at once, and again in each replay if it is captured.
void prepare(cudaStream_t stream, std::function<void()> work);
bool is_capturing(cudaStream_t stream);

// A captured kernel runs once to learn its outputs' shapes. These take its writes back when the capture ends.
void restore_after_capture(cudaStream_t stream, void* start, size_t bytes);
void poison_after_capture(cudaStream_t stream, void* start, size_t bytes);

// Whether large floating-point work is skipped.
bool is_counting();

// The result of skipped work is blank: it reads as zeros, and takes no memory. A large one starts with a mark, which
// is a denormal in every floating-point type, so that work on it can be skipped in turn.
constexpr size_t SMALLEST_MARKED_BYTES = 16384;
void blank(void* start, size_t bytes);
bool is_marked_blank(const void* start);

}  // namespace emu
