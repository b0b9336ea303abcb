#include "base/nvtx.h"

#include <stdlib.h>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

/* A tool names its library there, and NVTX loads it at the first call. */
bool nvtx_has_listener(void) {
    return getenv("NVTX_INJECTION64_PATH");
}

void nvtx_push(const char *name) {
    nvtxRangePushA(name);
}

void nvtx_pop(void) {
    nvtxRangePop();
}

#else

bool nvtx_has_listener(void) {
    return false;
}

void nvtx_push(const char *name) {
    (void)name;
}

void nvtx_pop(void) {}

#endif
