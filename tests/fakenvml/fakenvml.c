/* A stand-in for libnvidia-ml.so.1, for tests. All readings are invented.
 * Switches are environment variables, read on every call:
 *   FAKENVML_COUNT=8            GPUs (default 1, at most 64)
 *   FAKENVML_NAME="..."         product name
 *   FAKENVML_UTIL=87            GPU utilization, percent
 *   FAKENVML_POWER_MW=350000    power draw; energy is its integral over time
 *   FAKENVML_THROTTLE=0x4       clock event reason mask
 *   FAKENVML_PIDS=12,34         compute processes on every GPU (default none)
 *   FAKENVML_UNSUPPORTED=power,energy   fields that give NOT_SUPPORTED
 *   FAKENVML_LOST=1,3           GPUs that give GPU_IS_LOST
 *   FAKENVML_HANG=power         fields that block, for FAKENVML_HANG_MS
 *                               (default 60000) or until the switch is cleared
 *   FAKENVML_INIT_ERROR=9       nvmlInit's return code (9: driver not loaded)
 *   FAKENVML_ERROR=999          the return code of every call, nvmlInit included
 *   FAKENVML_DENIED=1           GPUs whose handle gives NO_PERMISSION
 *   FAKENVML_FALLEN=1           GPUs that give UNKNOWN for everything but their handle
 *   FAKENVML_MIG=1              GPUs with MIG enabled
 *   FAKENVML_FILE=path          KEY=value lines that override the environment,
 *                               to change a running process (replace atomically)
 * Fields: name uuid pci util memory memory_v2 power power_limit energy
 *         temperature clocks throttle processes temperature_v event_reasons, and
 *         init (which can only hang). "power@2" means GPU 2 only.
 */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef unsigned long long u64;
#ifdef USE_NVML_H /* the compiler then checks every signature against NVIDIA's */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#else
typedef int nvmlReturn_t, nvmlClockType_t, nvmlTemperatureSensors_t;
typedef struct nvmlDevice_st *nvmlDevice_t;
typedef struct { unsigned gpu, memory; } nvmlUtilization_t;
typedef struct { u64 total, free, used; } nvmlMemory_t;
typedef struct { unsigned version; u64 total, reserved, free, used; } nvmlMemory_v2_t;
typedef struct { unsigned version; int sensorType, temperature; } nvmlTemperature_t;
typedef struct { unsigned pid; u64 usedGpuMemory; unsigned gpuInstanceId, computeInstanceId; } nvmlProcessInfo_t;
typedef struct { char busIdLegacy[16]; unsigned domain, bus, device, pciDeviceId, pciSubSystemId; char busId[32]; } nvmlPciInfo_t;
#endif

enum { OK = 0, UNINITIALIZED = 1, INVALID = 2, UNSUPPORTED = 3, DENIED = 4, NOT_FOUND = 6,
       TOO_SMALL = 7, LOST = 15, BAD_VERSION = 25, UNKNOWN = 999, MAX_GPUS = 64, LEN = 512 };
#define API nvmlReturn_t
#define MIB (1ULL << 20)
#define TOTAL (81559 * MIB)
#define RESERVED (480 * MIB)
#define USED(i) ((40960 + 256ULL * (i)) * MIB)
#define UUID "GPU-fa4e0000-0000-4000-8000-%012x"

static struct { double millijoules, at; } gpus[MAX_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int inits;

static char *setting(const char *key, const char *fallback, char out[LEN]) {
    const char *value = getenv(key), *path = getenv("FAKENVML_FILE");
    snprintf(out, LEN, "%s", value ? value : fallback);
    FILE *f = path ? fopen(path, "re") : NULL;
    if (!f) return out;
    char line[LEN];
    size_t n = strlen(key);
    while (fgets(line, LEN, f)) {
        line[strcspn(line, "\r\n")] = 0;
        if (!strncmp(line, key, n) && line[n] == '=') snprintf(out, LEN, "%s", line + n + 1);
    }
    fclose(f);
    return out;
}
static u64 number(const char *key, u64 fallback) {
    char v[LEN];
    return *setting(key, "", v) ? strtoull(v, NULL, 0) : fallback;
}
static int listed(const char *key, const char *word, unsigned gpu) {
    char v[LEN], one[64], *rest;
    snprintf(one, sizeof one, "%s@%u", word, gpu);
    for (char *t = strtok_r(setting(key, "", v), ", ", &rest); t; t = strtok_r(NULL, ", ", &rest))
        if (!strcmp(t, word) || !strcmp(t, one)) return 1;
    return 0;
}
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
static unsigned count(void) {
    u64 n = number("FAKENVML_COUNT", 1);
    return n > MAX_GPUS ? MAX_GPUS : n;
}
static unsigned index_of(nvmlDevice_t d) { return ((size_t)d - (size_t)gpus) / sizeof *gpus; }
static nvmlDevice_t handle(unsigned i) { return (nvmlDevice_t)&gpus[i]; }
static unsigned power(unsigned i) { return number("FAKENVML_POWER_MW", 350000 + 1000 * i); }
static API text(char *out, unsigned size, const char *s) {
    if (!out) return INVALID;
    if (strlen(s) >= size) return TOO_SMALL;
    strcpy(out, s);
    return OK;
}
static int names_gpu(const char *key, unsigned i) {
    char id[16];
    snprintf(id, sizeof id, "%u", i);
    return listed(key, id, i);
}
static void hang(const char *field, unsigned i) {
    for (double t = now(); listed("FAKENVML_HANG", field, i) && (now() - t) * 1e3 < number("FAKENVML_HANG_MS", 60000);)
        nanosleep(&(struct timespec){0, 10000000}, NULL);
}
static API system_error(void) { return inits ? number("FAKENVML_ERROR", 0) : UNINITIALIZED; }
/* Every device call passes through here: this is where faults are injected. */
static API gate(nvmlDevice_t d, const void *out, const char *field) {
    API rc = system_error();
    if (rc) return rc;
    unsigned i = index_of(d);
    if (!out || i >= MAX_GPUS || d != handle(i)) return INVALID;
    hang(field, i);
    if (i >= count() || names_gpu("FAKENVML_LOST", i)) return LOST;
    if (names_gpu("FAKENVML_DENIED", i)) return DENIED;
    if (names_gpu("FAKENVML_FALLEN", i) && strcmp(field, "handle")) return UNKNOWN;
    return listed("FAKENVML_UNSUPPORTED", field, i) ? UNSUPPORTED : OK;
}
#define GATE(field) API rc = gate(d, out, field); if (rc) return rc; unsigned i = index_of(d); (void)i
#define GETTER(fn, type, field, value) API fn(nvmlDevice_t d, type *out) { GATE(field); *out = (value); return OK; }

API nvmlInitWithFlags(unsigned flags) {
    hang("init", 0);
    API rc = number("FAKENVML_INIT_ERROR", number("FAKENVML_ERROR", 0));
    if (!rc) inits++;
    return rc;
}
API nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
API nvmlShutdown(void) {
    if (!inits) return UNINITIALIZED;
    inits--;
    return OK;
}
const char *nvmlErrorString(nvmlReturn_t rc) { return "Error from the stand-in NVML"; }
API nvmlSystemGetDriverVersion(char *out, unsigned n) {
    API rc = system_error();
    return rc ? rc : text(out, n, "580.00.00");
}
API nvmlSystemGetNVMLVersion(char *out, unsigned n) { return text(out, n, "13.580.00.00"); }
API nvmlSystemGetCudaDriverVersion(int *out) { return out ? (*out = 13000, OK) : INVALID; }
API nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
API nvmlDeviceGetCount_v2(unsigned *out) {
    API rc = system_error();
    return rc ? rc : out ? (*out = count(), OK) : INVALID;
}

API nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    if (inits && index >= count()) return INVALID;
    nvmlDevice_t d = handle(index % MAX_GPUS);
    GATE("handle");
    *out = d;
    return OK;
}
API nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out) {
    char s[64];
    if (!inits) return UNINITIALIZED;
    for (unsigned i = 0; uuid && i < count(); i++) {
        snprintf(s, sizeof s, UUID, i);
        if (!strcmp(s, uuid)) return nvmlDeviceGetHandleByIndex_v2(i, out);
    }
    return NOT_FOUND;
}
API nvmlDeviceGetName(nvmlDevice_t d, char *out, unsigned n) {
    GATE("name");
    char v[LEN];
    return text(out, n, setting("FAKENVML_NAME", "NVIDIA H100 80GB HBM3", v));
}
API nvmlDeviceGetUUID(nvmlDevice_t d, char *out, unsigned n) {
    GATE("uuid");
    char s[64];
    snprintf(s, sizeof s, UUID, i);
    return text(out, n, s);
}
API nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *out) {
    GATE("pci");
    *out = (nvmlPciInfo_t){.bus = 0x10 + i, .pciDeviceId = 0x233010DE};
    snprintf(out->busIdLegacy, sizeof out->busIdLegacy, "0000:%02X:00.0", out->bus & 255);
    snprintf(out->busId, sizeof out->busId, "00000000:%02X:00.0", out->bus & 255);
    return OK;
}
GETTER(nvmlDeviceGetIndex, unsigned, "index", i)
GETTER(nvmlDeviceGetMinorNumber, unsigned, "index", i)
GETTER(nvmlDeviceIsMigDeviceHandle, unsigned, "mig", 0)
API nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned *out, unsigned *pending) {
    GATE("mig");
    *out = *pending = names_gpu("FAKENVML_MIG", i);
    return OK;
}
GETTER(nvmlDeviceGetUtilizationRates, nvmlUtilization_t, "util", ((nvmlUtilization_t){number("FAKENVML_UTIL", 87 - i), 42}))
GETTER(nvmlDeviceGetPowerUsage, unsigned, "power", power(i))
GETTER(nvmlDeviceGetPowerManagementLimit, unsigned, "power_limit", 700000)
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "power_limit", 700000)
API nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t d, u64 *out) {
    GATE("throttle");
    if ((rc = gate(d, out, "event_reasons"))) return rc;
    *out = number("FAKENVML_THROTTLE", 0);
    return OK;
}
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, "throttle", number("FAKENVML_THROTTLE", 0))
/* v1 counts the driver's reserved memory as used; v2 reports it apart. */
GETTER(nvmlDeviceGetMemoryInfo, nvmlMemory_t, "memory", ((nvmlMemory_t){TOTAL, TOTAL - RESERVED - USED(i), RESERVED + USED(i)}))
API nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *out) {
    GATE("memory");
    if ((rc = gate(d, out, "memory_v2"))) return rc;
    if (out->version != (sizeof *out | 2 << 24)) return BAD_VERSION;
    *out = (nvmlMemory_v2_t){out->version, TOTAL, RESERVED, TOTAL - RESERVED - USED(i), USED(i)};
    return OK;
}
API nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t d, u64 *out) {
    GATE("energy");
    pthread_mutex_lock(&lock);
    double t = now(); /* starts as if the driver was loaded at boot */
    gpus[i].millijoules += (t - gpus[i].at) * power(i);
    gpus[i].at = t;
    *out = gpus[i].millijoules;
    pthread_mutex_unlock(&lock);
    return OK;
}
API nvmlDeviceGetTemperature(nvmlDevice_t d, nvmlTemperatureSensors_t sensor, unsigned *out) {
    GATE("temperature");
    return sensor ? INVALID : (*out = 60 + i % 16, OK);
}
API nvmlDeviceGetTemperatureV(nvmlDevice_t d, nvmlTemperature_t *out) {
    GATE("temperature");
    if ((rc = gate(d, out, "temperature_v"))) return rc;
    if (out->version != (sizeof *out | 1 << 24)) return BAD_VERSION;
    return out->sensorType ? INVALID : (out->temperature = 60 + i % 16, OK);
}
static const unsigned max_mhz[] = {1980, 1980, 2619, 1545}; /* graphics, SM, memory, video */
API nvmlDeviceGetMaxClockInfo(nvmlDevice_t d, nvmlClockType_t type, unsigned *out) {
    GATE("clocks");
    return (unsigned)type > 3 ? INVALID : (*out = max_mhz[type], OK);
}
API nvmlDeviceGetClockInfo(nvmlDevice_t d, nvmlClockType_t type, unsigned *out) {
    API rc = nvmlDeviceGetMaxClockInfo(d, type, out);
    if (!rc && type < 2 && number("FAKENVML_THROTTLE", 0)) *out = 1410;
    return rc;
}
API nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t d, unsigned *out, nvmlProcessInfo_t *infos) {
    GATE("processes");
    char v[LEN], *rest;
    unsigned pids[LEN / 2], n = 0, room = *out;
    for (char *t = strtok_r(setting("FAKENVML_PIDS", "", v), ", ", &rest); t; t = strtok_r(NULL, ", ", &rest))
        pids[n++] = atoi(t);
    *out = n;
    if (n > room) return TOO_SMALL;
    if (n && !infos) return INVALID;
    for (unsigned k = 0; k < n; k++) infos[k] = (nvmlProcessInfo_t){pids[k], USED(i) / n, ~0u, ~0u};
    return OK;
}
API nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t d, unsigned *out, nvmlProcessInfo_t *infos) {
    GATE("processes");
    *out = 0;
    return OK;
}
