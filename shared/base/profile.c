#include "base/profile.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

/* NVIDIA's ranges are only a header of the CUDA toolkit, and need no driver. A tool names its
 * library in this variable, and NVTX loads it at the first call. */
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define nvtx_has_listener() (getenv("NVTX_INJECTION64_PATH") != NULL)
#else
#define nvtx_has_listener() false
#define nvtxRangePushA(name) ((void)0)
#define nvtxRangePop() ((void)0)
#endif

typedef struct {
    const char *run_dir, *role, *model;
    ProfileSwitch *control; /* NULL if it could not be mapped */
    bool has_nvtx;

    uint64_t recording; /* the latest that was seen */
    int fd;             /* its file, or -1 once that is over, full or broken */
    int written;        /* spans */

    ProfileDepth depth;
    int nesting;
    ProfileSpan open[PROFILE_MAX_NESTING];
    Buffer ended; /* within the outermost span */
} Profiler;

static _Thread_local Profiler *profiler;

ProfileSwitch *profile_map_switch(const char *run_dir, int *fd, Error *error) {
    FilePath path = file_path("%s/" PROFILE_SWITCH_FILE, run_dir);
    ProfileSwitch *control = file_map_shared(path.text, sizeof *control, fd);
    if (!control)
        error_format(error, "can't open %s: %s", path.text, strerror(errno));
    return control;
}

void profile_open(const char *run_dir, const char *role, const char *model) {
    profiler = xcalloc(1, sizeof *profiler);
    *profiler = (Profiler){run_dir, role, model, .has_nvtx = nvtx_has_listener(), .fd = -1};
    Error error;
    int fd;
    profiler->control = profile_map_switch(run_dir, &fd, &error);
    if (profiler->control)
        close(fd);
    else
        log_warning("`coppice profile` won't see this service: %s", error.text);
}

void profile_close(void) {
    file_close(&profiler->fd);
    if (profiler->control)
        munmap(profiler->control, sizeof *profiler->control);
    buffer_free(&profiler->ended);
    free(profiler);
    profiler = NULL;
}

static void give_up(Profiler *p) {
    log_warning("the profile ends early: can't write in %s: %s", p->run_dir, strerror(errno));
    file_close(&p->fd);
}

static void start_file(Profiler *p, uint64_t recording) {
    file_close(&p->fd);
    p->recording = recording;
    p->written = 0;
    const char *wanted = p->control->role;
    if (*wanted && strncmp(wanted, p->role, sizeof p->control->role) != 0)
        return;
    const char *model = p->control->model;
    if (*model && *p->model && strncasecmp(model, p->model, sizeof p->control->model - 1) != 0)
        return;
    FilePath path = file_path("%s/" PROFILE_SPANS_FILE "XXXXXX", p->run_dir, recording);
    p->fd = mkostemp(path.text, O_CLOEXEC);
    ProfileSpan process = {.request = (uint64_t)getpid()};
    snprintf(process.name, sizeof process.name, "%s", p->role);
    size_t length = strlen(p->model), kept = MIN(length, sizeof process.detail - 1);
    memcpy(process.detail, p->model + length - kept, kept);
    if (p->fd < 0 || write(p->fd, &process, sizeof process) != sizeof process)
        give_up(p);
}

/* The deadline holds even if `coppice profile` is killed. */
static ProfileDepth read_switch(Profiler *p) {
    uint64_t until_ms = p->control ? p->control->until_ms : 0;
    if (!until_ms || clock_ms() >= (double)until_ms) {
        file_close(&p->fd);
        return PROFILE_OFF;
    }
    if (p->recording != p->control->recording)
        start_file(p, p->control->recording);
    return p->fd >= 0 && flock(p->fd, LOCK_EX | LOCK_NB) == 0 ? p->control->depth : PROFILE_OFF;
}

static void write_ended(Profiler *p) {
    size_t count =
        MIN(p->ended.length / sizeof(ProfileSpan), (size_t)(PROFILE_MAX_SPANS - p->written));
    ssize_t bytes = (ssize_t)(count * sizeof(ProfileSpan));
    p->written += (int)count;
    errno = ENOSPC; /* the cause of a short write */
    if (write(p->fd, p->ended.data, (size_t)bytes) != bytes)
        give_up(p);
    else if (p->written == PROFILE_MAX_SPANS)
        file_close(&p->fd);
    else
        flock(p->fd, LOCK_UN);
    buffer_truncate(&p->ended, 0);
}

void profile_begin(const char *name, uint64_t request) {
    Profiler *p = profiler;
    if (!p)
        return;
    REQUIRE(p->nesting < PROFILE_MAX_NESTING);
    if (p->nesting == 0)
        p->depth = read_switch(p);
    ProfileSpan *span = &p->open[p->nesting++];
    if (p->has_nvtx)
        nvtxRangePushA(name);
    if (p->depth) {
        *span = (ProfileSpan){.start_ms = clock_ms(), .request = request};
        snprintf(span->name, sizeof span->name, "%s", name);
    }
}

void profile_describe(const char *format, ...) {
    if (!profile_depth())
        return;
    ProfileSpan *span = &profiler->open[profiler->nesting - 1];
    FORMAT_INTO(span->detail, format);
}

void profile_label(uint64_t request, const char *ids) {
    if (!profile_depth() || !*ids)
        return;
    ProfileSpan head = {.request = request, .name = PROFILE_LABEL};
    buffer_add(&profiler->ended, &head, sizeof head);
    size_t bytes = (strlen(ids) / sizeof head + 1) * sizeof head;
    strncpy(buffer_extend(&profiler->ended, bytes), ids, bytes);
}

void profile_end(void) {
    Profiler *p = profiler;
    if (!p)
        return;
    ProfileSpan *span = &p->open[--p->nesting];
    if (p->has_nvtx)
        nvtxRangePop();
    if (!p->depth)
        return;
    span->end_ms = clock_ms();
    buffer_add(&p->ended, span, sizeof *span);
    if (p->nesting == 0) {
        write_ended(p);
        p->depth = PROFILE_OFF;
    }
}

ProfileDepth profile_depth(void) {
    return profiler ? profiler->depth : PROFILE_OFF;
}

bool profile_is_watched(void) {
    return profiler && (profiler->depth || profiler->has_nvtx);
}
