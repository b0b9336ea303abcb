/* NVML, the management library that comes with NVIDIA's driver, loaded at run time. Its header
 * comes only with the toolkit, so callers name the functions that they want. A device may lack any
 * of the figures, and a call may take many milliseconds. */
#pragma once

#include <stdbool.h>

typedef struct {
    void *library;
    void *device; /* NULL if none is at that address */
} Nvml;

/* False, with nothing to close, where there is no working library. The device goes by its address,
 * since NVML's numbering ignores CUDA_VISIBLE_DEVICES. */
bool nvml_open(Nvml *nvml, const char *pci_address);
void nvml_close(Nvml *nvml);

/* NULL if this version lacks it. All of them return 0 on success. */
void *nvml_function(const Nvml *nvml, const char *name);

/* From one of the functions that give the device's milliwatts. NaN if it is unknown. */
double nvml_watts(const Nvml *nvml, const char *name);
