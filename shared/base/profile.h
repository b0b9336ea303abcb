/* Spans of what a service does. They are recorded while `coppice profile` asks for them, and are
 * NVTX ranges while a tool such as Nsight Systems listens. Otherwise a span costs a few loads.
 *
 * Only the thread that called profile_open() has spans; elsewhere these calls do nothing. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/file.h"

/* `model` is empty unless the process serves one of several. */
void profile_open(const char *run_dir, const char *role, const char *model);
void profile_close(void);

/* Spans nest. Whether they are recorded is settled when the outermost begins. `request` is 0 for
 * work that is no one request's. */
void profile_begin(const char *name, uint64_t request);
void profile_end(void);

/* Of the innermost span. */
void profile_describe(const char *format, ...) PRINTF_LIKE(1, 2);

/* In a span: gives the ids by which clients know a request, between spaces, for all its spans. */
void profile_label(uint64_t request, const char *ids);

typedef enum { PROFILE_OFF, PROFILE_PHASES, PROFILE_KERNELS } ProfileDepth;

/* What is being recorded in the span that is open. */
ProfileDepth profile_depth(void);

/* Whether anyone sees spans at all, an NVTX tool included. */
bool profile_is_watched(void);

/* What `coppice profile` and the services share, in the run folder: */

#define PROFILE_SWITCH_FILE "profile.switch"

/* Every service maps it. The other fields are written before `until_ms`. */
typedef struct {
    _Atomic uint64_t until_ms; /* by clock_ms(); 0 for off */
    _Atomic uint64_t recording;
    ProfileDepth depth;
    char role[16];  /* the one that is wanted; empty for all */
    char model[96]; /* likewise; the gateway serves them all */
} ProfileSwitch;

/* Makes it if need be. Unless the result is NULL, the caller unmaps it and closes *fd. */
ProfileSwitch *profile_map_switch(const char *run_dir, int *fd, Error *error);

/* A process writes its spans, as they end, to a file whose name begins with this pattern of the
 * recording. The first record stands for the process: its role, its pid as the request, and the end
 * of its model's name as the detail. The file is locked while a span is open. */
#define PROFILE_SPANS_FILE "profile-%016" PRIx64 "-"

/* Of any recording. A run folder that was chosen may hold a user's profile-1.json too. */
#define PROFILE_SPANS_GLOB "profile-" GLOB_HEX16 "-*"

enum { PROFILE_MAX_SPANS = 1 << 19 /* in a file */, PROFILE_MAX_NESTING = 8 };

typedef struct {
    double start_ms, end_ms;
    uint64_t request;
    char name[32], detail[40];
} ProfileSpan;

/* A record of this name is a label. Its text follows it, in as many records as that fills with its
 * NUL. */
#define PROFILE_LABEL "label"
