/* A stand-in for NVIDIA's libnvidia-ml.so.1, with the calls and layouts that the real binding uses.
 * It describes the machine in the NVML_STUB_* variables, which __init__.py writes. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { MAX_GPUS = 16, MAX_SLICES = 7 };

typedef struct {
    char name[96], uuid[96];
    int major, minor, error, slices; /* slices is -1 unless MIG is on */
    unsigned long long total, free, process_bytes;
    unsigned pid;
    int utilization, temperature, milliwatts; /* -1 for one that the GPU does not report */
} gpu_t;
typedef struct { unsigned long long total, free, used; } memory_t;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } process_t;

static gpu_t gpus[MAX_GPUS], slices[MAX_GPUS][MAX_SLICES];
static unsigned gpu_count;

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

static int copy(char *to, unsigned size, const char *from) {
    return snprintf(to, size, "%s", from) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

static int read_gpu(unsigned index) {
    char variable[32];
    gpu_t *c = &gpus[index];
    snprintf(variable, sizeof variable, "NVML_STUB_CARD_%u", index);
    return 13 == sscanf(setting(variable), "%95[^|]|%95[^|]|%d|%d|%llu|%llu|%u|%llu|%d|%d|%d|%d|%d", c->name, c->uuid,
                        &c->major, &c->minor, &c->total, &c->free, &c->pid, &c->process_bytes, &c->error, &c->slices,
                        &c->utilization, &c->temperature, &c->milliwatts);
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *log = fopen(setting("NVML_STUB_LOG"), "a");
    if (log) {
        fprintf(log, "%d\n", getpid());
        fclose(log);
    }
    if (*setting("NVML_STUB_HANG")) sleep(600);
    if (*setting("NVML_STUB_CRASH")) raise(SIGBUS);
    for (gpu_count = 0; gpu_count < MAX_GPUS && read_gpu(gpu_count); gpu_count++) continue;
    return atoi(setting("NVML_STUB_INIT_ERROR"));
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "an error of the stub"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return copy(text, size, setting("NVML_STUB_DRIVER")); }
int nvmlDeviceGetName(gpu_t *gpu, char *text, unsigned size) { return copy(text, size, gpu->name); }
int nvmlDeviceGetUUID(gpu_t *gpu, char *text, unsigned size) { return copy(text, size, gpu->uuid); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, gpu_t **gpu) {
    if (index >= gpu_count) return INVALID_ARGUMENT;
    *gpu = &gpus[index];
    return gpus[index].error;
}

int nvmlDeviceGetCudaComputeCapability(gpu_t *gpu, int *major, int *minor) {
    *major = gpu->major;
    *minor = gpu->minor;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(gpu_t *gpu, memory_t *memory) {
    *memory = (memory_t){gpu->total, gpu->free, gpu->total - gpu->free};
    return gpu->total ? SUCCESS : NOT_SUPPORTED;
}

static int gauge(unsigned *to, int value) {
    *to = value;
    return value < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetUtilizationRates(gpu_t *gpu, unsigned *rates) { return gauge(rates, gpu->utilization); }
int nvmlDeviceGetTemperature(gpu_t *gpu, int sensor, unsigned *degrees) { return gauge(degrees, gpu->temperature); }
int nvmlDeviceGetPowerUsage(gpu_t *gpu, unsigned *milliwatts) { return gauge(milliwatts, gpu->milliwatts); }

int nvmlDeviceGetComputeRunningProcesses_v3(gpu_t *gpu, unsigned *count, process_t *processes) {
    unsigned room = *count;
    *count = gpu->pid != 0;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (*count) processes[0] = (process_t){gpu->pid, gpu->process_bytes, ~0u, ~0u};
    return SUCCESS;
}

int nvmlDeviceGetMigMode(gpu_t *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return gpu->slices < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(gpu_t *gpu, unsigned *count) {
    *count = MAX_SLICES;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(gpu_t *gpu, unsigned index, gpu_t **handle) {
    if ((int)index >= gpu->slices || index >= MAX_SLICES) return NOT_FOUND;
    gpu_t *slice = *handle = &slices[gpu - gpus][index];
    *slice = *gpu;
    slice->total = slice->free = gpu->total / MAX_SLICES;
    snprintf(slice->uuid, sizeof slice->uuid, "MIG-%u-%u", (unsigned)(gpu - gpus), index);
    return SUCCESS;
}
