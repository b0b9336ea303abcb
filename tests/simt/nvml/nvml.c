/* Stands in for libnvidia-ml.so.1, for the emulated GPU. With SIMT_BROKEN=power, that is capped and
 * too hot. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_FOUND = 6 };

static bool started;

static bool is_broken(void) {
    const char *broken = getenv("SIMT_BROKEN");
    return broken && strstr(broken, "power");
}

static int answer(const void *device, unsigned *figure, unsigned value) {
    *figure = value;
    return device == &started ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlInit_v2(void) {
    started = true;
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned bytes) {
    snprintf(version, bytes, "580.1.2");
    return started ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, void **device) {
    *device = &started;
    return strcmp(address, "0000:01:00.0") == 0 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetEnforcedPowerLimit(void *device, unsigned *milliwatts) {
    return answer(device, milliwatts, is_broken() ? 300000 : 700000);
}

int nvmlDeviceGetPowerManagementDefaultLimit(void *device, unsigned *milliwatts) {
    return answer(device, milliwatts, 700000);
}

int nvmlDeviceGetPowerUsage(void *device, unsigned *milliwatts) {
    return answer(device, milliwatts, 123500);
}

int nvmlDeviceGetClockInfo(void *device, int clock, unsigned *megahertz) {
    return answer(device, megahertz, 1000 * clock);
}

int nvmlDeviceGetMaxClockInfo(void *device, int clock, unsigned *megahertz) {
    return answer(device, megahertz, 1000 * clock + 500);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, unsigned long long *reasons) {
    enum { IDLE = 0x01, HOT = 0x40 };
    *reasons = is_broken() ? HOT : IDLE;
    return device == &started ? SUCCESS : INVALID_ARGUMENT;
}
