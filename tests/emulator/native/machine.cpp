// The emulated machine: its cards, the memory that all of its processes hold on them, and NVML's view of both.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <span>
#include <utility>

#include "driver.h"

namespace emu {
namespace {

constexpr size_t MOST_PROCESSES = 256;

struct Process {
  std::atomic<int> pid;
  std::atomic<size_t> bytes[MOST_CARDS];

  bool is_alive() const { return pid && kill(pid, 0) == 0; }
};

// In a file that the machine's processes share.
std::span<Process> processes() {
  static void* table = [] {
    int file = open((setting("STATE") + "/processes").c_str(), O_RDWR | O_CREAT, 0600);
    size_t size = sizeof(Process) * MOST_PROCESSES;
    bool is_shared = file >= 0 && ftruncate(file, size) == 0;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANON, file, 0);
    close(file);
    return start;
  }();
  return {static_cast<Process*>(table), MOST_PROCESSES};
}

Process& claim_entry() {
  for (Process& process : processes()) {
    int pid = process.pid;
    if ((pid == getpid() || !process.is_alive()) && process.pid.compare_exchange_strong(pid, getpid())) {
      for (auto& bytes : process.bytes) {
        bytes = 0;
      }
      return process;
    }
  }
  fprintf(stderr, "cuda emulator: more than %zu processes use the GPUs\n", MOST_PROCESSES);
  abort();
}

// Children get the Python half even if their parent replaced PYTHONPATH.
__attribute__((constructor)) void extend_python_path() {
  std::string startup = setting("STARTUP");
  std::string path = getenv("PYTHONPATH") ? getenv("PYTHONPATH") : "";
  if (path.find(startup) == std::string::npos) {
    setenv("PYTHONPATH", (path.empty() ? startup : path + ":" + startup).c_str(), 1);
  }
}

}  // namespace

std::string setting(const char* name) {
  const char* value = getenv((std::string("CUDA_EMU_") + name).c_str());
  return value ? value : "";
}

long number(const char* name) { return atol(setting(name).c_str()); }

size_t card_bytes() { return number("MIB") * MiB; }

std::string uuid_of(int card) { return "GPU-e0" + std::to_string(10 + card) + "0000-0000-0000-0000-000000000000"; }

size_t used_on(int card) {
  size_t sum = 0;
  for (const Process& process : processes()) {
    if (process.is_alive()) sum += process.bytes[card];
  }
  return std::min(sum, card_bytes());
}

bool try_to_use(int card, long bytes) {
  static Process& own = claim_entry();
  if (bytes > 0 && used_on(card) + bytes > card_bytes()) return false;
  own.bytes[card] += bytes;
  return true;
}

// No wheel has NVML's header. A handle is the card's index plus one.
enum NvmlResult { NVML_OK = 0, NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3, NVML_INSUFFICIENT_SIZE = 7 };
struct NvmlMemory {
  size_t total, free, used;
};
struct NvmlUtilization {
  unsigned gpu, memory;
};
struct NvmlProcess {
  unsigned pid;
  size_t bytes;
  unsigned gpu_instance, compute_instance;
};

template <class Value>
static NvmlResult answer(Value* result, Value value) {
  *result = value;
  return NVML_OK;
}

static NvmlResult answer_text(char* result, unsigned size, const std::string& text) {
  snprintf(result, size, "%s", text.c_str());
  return NVML_OK;
}

extern "C" {

// Programs look for this file to tell whether the machine has a driver.
int stat64(const char* path, struct stat64* found) noexcept {
  return fstatat64(AT_FDCWD, strcmp(path, "/dev/nvidiactl") ? path : "/dev/null", found, 0);
}

NvmlResult nvmlInit() { return NVML_OK; }
NvmlResult nvmlInit_v2() { return NVML_OK; }
NvmlResult nvmlInitWithFlags(unsigned) { return NVML_OK; }
NvmlResult nvmlShutdown() { return NVML_OK; }
const char* nvmlErrorString(NvmlResult) { return "emulated NVML error"; }

NvmlResult nvmlSystemGetDriverVersion(char* text, unsigned size) { return answer_text(text, size, setting("DRIVER")); }
NvmlResult nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer<int>(version, number("DRIVER_CUDA")); }
NvmlResult nvmlDeviceGetCount_v2(unsigned* count) { return answer<unsigned>(count, number("COUNT")); }

NvmlResult nvmlDeviceGetHandleByIndex_v2(int card, long* handle) {
  return card < number("COUNT") ? answer<long>(handle, card + 1) : NVML_INVALID_ARGUMENT;
}

NvmlResult nvmlDeviceGetHandleByPciBusId_v2(const char* id, long* handle) {
  return answer(handle, strtol(strchr(id, ':') + 1, nullptr, 16));
}

NvmlResult nvmlDeviceGetName(long, char* text, unsigned size) { return answer_text(text, size, setting("NAME")); }

NvmlResult nvmlDeviceGetUUID(long handle, char* text, unsigned size) {
  return answer_text(text, size, uuid_of(handle - 1));
}

NvmlResult nvmlDeviceGetCudaComputeCapability(long, int* major, int* minor) {
  *major = number("CAPABILITY") / 10;
  *minor = number("CAPABILITY") % 10;
  return NVML_OK;
}

NvmlResult nvmlDeviceGetMemoryInfo(long handle, NvmlMemory* memory) {
  size_t used = used_on(handle - 1);
  return answer(memory, {card_bytes(), card_bytes() - used, used});
}

NvmlResult nvmlDeviceGetUtilizationRates(long handle, NvmlUtilization* rates) {
  unsigned percent = used_on(handle - 1) ? number("UTILIZATION") : 0;
  return answer(rates, {percent, percent});
}

NvmlResult nvmlDeviceGetTemperature(long, int, unsigned* celsius) { return answer(celsius, 50u); }
NvmlResult nvmlDeviceGetPowerUsage(long, unsigned* milliwatts) { return answer(milliwatts, 100'000u); }

NvmlResult nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned* count, NvmlProcess* found) {
  unsigned room = std::exchange(*count, 0);
  for (const Process& process : processes()) {
    size_t bytes = process.is_alive() ? process.bytes[handle - 1].load() : 0;
    if (!bytes) continue;
    if (*count < room) found[*count] = {unsigned(process.pid), bytes, ~0u, ~0u};
    ++*count;
  }
  return *count > room ? NVML_INSUFFICIENT_SIZE : NVML_OK;
}

// torch only looks these up, or uses them to word an error.
NvmlResult nvmlDeviceGetComputeRunningProcesses(long, unsigned* count, void*) { return answer(count, 0u); }
NvmlResult nvmlDeviceGetMigMode() { return NVML_NOT_SUPPORTED; }
NvmlResult nvmlDeviceGetNvLinkRemoteDeviceType() { return NVML_NOT_SUPPORTED; }
NvmlResult nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NVML_NOT_SUPPORTED; }
NvmlResult nvmlDeviceGetGpuFabricInfoV() { return NVML_OK; }

}  // extern "C"
}  // namespace emu
