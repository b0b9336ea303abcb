/* NVIDIA's ranges, for its profilers. NVTX is only a header of the CUDA toolkit, and needs no
 * driver; a build without the toolkit has no listener. */
#pragma once

#include <stdbool.h>

bool nvtx_has_listener(void);
void nvtx_push(const char *name);
void nvtx_pop(void);
