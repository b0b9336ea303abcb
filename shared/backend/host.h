/* What backends share whose device is the host. Their pools are memfds. */
#pragma once

#include "backend/backend.h"

/* Fills `is_host` and the members from `pool_kind` to `ms_between`, but for `run`. */
void host_backend_init(Backend *backend);

/* Runs an operation that needs no kernel of the backend's own: a copy, a sweep, or one of these. */
void host_run(Backend *self, const Op *op);
void host_grow(const GrowOp *op);
void host_accept(Backend *self, const AcceptOp *op);

/* The members of those names, which a GPU's host pools build on. */
bool host_pool_create(Backend *self, size_t bytes, Pool *pool, Error *error);
bool host_pool_attach(Backend *self, const PoolHandle *handle, Pool *pool, Error *error);
void host_pool_release(Backend *self, Pool *pool);

/* Whether it is a file on disk, which is only read, and not a memfd. */
bool host_pool_is_file(const PoolHandle *handle);

/* The number after `label` in a small system file, or SIZE_MAX. */
size_t host_read_figure(const char *path, const char *label);

/* A field of /proc/meminfo in bytes, or 0 if there is none. */
size_t host_meminfo(const char *field);

/* The least limit of this process's cgroup and those above it, or SIZE_MAX. */
size_t host_memory_limit(void);

/* MemAvailable, within that limit. Unlike free memory, it counts the page cache. */
size_t host_available_bytes(void);
