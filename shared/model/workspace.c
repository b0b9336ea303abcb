#include "model/workspace.h"

#include "base/memory.h"

void *workspace_add(Workspace *workspace, size_t count, size_t size) {
    REQUIRE((size_t)workspace->count < COUNT_OF(workspace->buffers));
    size_t bytes = MAX(count * size, 1);
    void *buffer = workspace->backend->allocate(workspace->backend, bytes);
    if (buffer)
        workspace->buffers[workspace->count++] = buffer;
    else
        workspace->missing_bytes += bytes;
    return buffer;
}

bool workspace_check(const Workspace *workspace, Error *error) {
    return workspace->missing_bytes == 0 ||
           error_set(error,
                     "the %s device has no room for %zu MiB of activations; lower --memory, "
                     "--prefill-chunk or --max-batch",
                     workspace->backend->name, CEIL_DIV(workspace->missing_bytes, 1 << 20));
}

void workspace_free(Workspace *workspace) {
    while (workspace->count > 0)
        workspace->backend->release(workspace->backend, workspace->buffers[--workspace->count]);
}
