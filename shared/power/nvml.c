#include "power/nvml.h"

#include <dlfcn.h>
#include <math.h>
#include <stddef.h>

void *nvml_function(const Nvml *nvml, const char *name) {
    return dlsym(nvml->library, name);
}

static bool call(const Nvml *nvml, const char *name) {
    int (*function)(void) = nvml_function(nvml, name);
    return function && function() == 0;
}

bool nvml_open(Nvml *nvml, const char *pci_address) {
    /* Never unloaded. */
    *nvml = (Nvml){.library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)};
    if (!nvml->library || !call(nvml, "nvmlInit_v2"))
        return false;
    int (*find)(const char *, void **) = nvml_function(nvml, "nvmlDeviceGetHandleByPciBusId_v2");
    if (!find || find(pci_address, &nvml->device) != 0)
        nvml->device = NULL;
    return true;
}

void nvml_close(Nvml *nvml) {
    call(nvml, "nvmlShutdown");
}

double nvml_watts(const Nvml *nvml, const char *name) {
    int (*get)(void *, unsigned *) = nvml_function(nvml, name);
    unsigned milliwatts;
    return get && nvml->device && get(nvml->device, &milliwatts) == 0 ? milliwatts / 1e3 : NAN;
}
