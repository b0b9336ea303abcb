/* Brings the files that a model needs into the Hugging Face cache. */
#pragma once

#include "base/error.h"

/* After this, checkpoint_locate() succeeds. A file, a folder or a cached model takes no network. */
bool download_if_missing(const char *model, const char *revision, Error *error);

/* A hub model's settings and the headers of its weights, outside the cache. */
typedef struct {
    char *folder; /* temporary */
    char *path;   /* in that, for checkpoint_open_hollow() */
} Preview;

/* Give it zeros, and close it either way. */
bool preview_fetch(Preview *preview, const char *model, const char *revision, Error *error);
void preview_close(Preview *preview);
