/* A stand-in for NVIDIA's libnvidia-ml.so.1, with the calls and layouts that the real binding uses.
 * It describes the machine in the NVML_STUB_* variables, which __init__.py writes. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { MAX_CARDS = 16, MAX_SLICES = 7 };

typedef struct {
    char name[96], uuid[96];
    int major, minor, error, slices; /* slices is -1 unless MIG is on */
    unsigned long long total, free, process_bytes;
    unsigned pid;
    int utilization, temperature, milliwatts; /* -1 for one that the card does not tell */
} card_t;
typedef struct { unsigned long long total, free, used; } memory_t;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } process_t;

static card_t cards[MAX_CARDS], slices[MAX_CARDS][MAX_SLICES];
static unsigned card_count;

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

static int copy(char *to, unsigned size, const char *from) {
    return snprintf(to, size, "%s", from) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

static int read_card(unsigned index) {
    char variable[32];
    card_t *c = &cards[index];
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
    for (card_count = 0; card_count < MAX_CARDS && read_card(card_count); card_count++) continue;
    return atoi(setting("NVML_STUB_INIT_ERROR"));
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "an error of the stub"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return copy(text, size, setting("NVML_STUB_DRIVER")); }
int nvmlDeviceGetName(card_t *card, char *text, unsigned size) { return copy(text, size, card->name); }
int nvmlDeviceGetUUID(card_t *card, char *text, unsigned size) { return copy(text, size, card->uuid); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = card_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card_t **card) {
    if (index >= card_count) return INVALID_ARGUMENT;
    *card = &cards[index];
    return cards[index].error;
}

int nvmlDeviceGetCudaComputeCapability(card_t *card, int *major, int *minor) {
    *major = card->major;
    *minor = card->minor;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(card_t *card, memory_t *memory) {
    *memory = (memory_t){card->total, card->free, card->total - card->free};
    return card->total ? SUCCESS : NOT_SUPPORTED;
}

static int gauge(unsigned *to, int value) {
    *to = value;
    return value < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetUtilizationRates(card_t *card, unsigned *rates) { return gauge(rates, card->utilization); }
int nvmlDeviceGetTemperature(card_t *card, int sensor, unsigned *degrees) { return gauge(degrees, card->temperature); }
int nvmlDeviceGetPowerUsage(card_t *card, unsigned *milliwatts) { return gauge(milliwatts, card->milliwatts); }

int nvmlDeviceGetComputeRunningProcesses_v3(card_t *card, unsigned *count, process_t *processes) {
    unsigned room = *count;
    *count = card->pid != 0;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (*count) processes[0] = (process_t){card->pid, card->process_bytes, ~0u, ~0u};
    return SUCCESS;
}

int nvmlDeviceGetMigMode(card_t *card, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return card->slices < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(card_t *card, unsigned *count) {
    *count = MAX_SLICES;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(card_t *card, unsigned index, card_t **handle) {
    if ((int)index >= card->slices || index >= MAX_SLICES) return NOT_FOUND;
    card_t *slice = *handle = &slices[card - cards][index];
    *slice = *card;
    slice->total = slice->free = card->total / MAX_SLICES;
    snprintf(slice->uuid, sizeof slice->uuid, "MIG-%u-%u", (unsigned)(card - cards), index);
    return SUCCESS;
}
